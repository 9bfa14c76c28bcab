"""llama.cpp through its C interface: the `Llama` class would add Python's time to each token."""

import os
import weakref
from collections.abc import Iterator
from pathlib import Path

import llama_cpp
import numpy as np
from llama_cpp._logger import set_verbose

from wootz.backends.cpu import threads
from wootz.bench.models.runners import Arrival, Prompts
from wootz.core.arrays import HostArray
from wootz.core.sizes import round_up

_BATCH = 512


def build() -> str:
    """The instruction sets that this build uses. One without the processor's own is no fair peer."""
    text = llama_cpp.llama_print_system_info().decode().removeprefix("CPU :")
    return " ".join(part.partition("=")[0].strip() for part in text.split("|") if "= 1" in part)


class File:
    def __init__(self, path: Path) -> None:
        set_verbose(False)
        llama_cpp.llama_backend_init()
        parameters = llama_cpp.llama_model_default_params()
        parameters.n_gpu_layers = 0
        self.model = llama_cpp.llama_model_load_from_file(os.fsencode(path), parameters)
        if not self.model:
            raise ValueError(f"llama.cpp could not load {path}")
        weakref.finalize(self, llama_cpp.llama_model_free, self.model)
        self.vocabulary = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(self.model))


class Context:
    """A runner with room for so many sequences of `length` tokens."""

    def __init__(self, file: File, flash: bool, sequences: int, length: int, is_unified: bool = False) -> None:
        parameters = llama_cpp.llama_context_default_params()
        parameters.n_seq_max, parameters.n_ctx = sequences, sequences * round_up(length, 256)
        parameters.kv_unified = is_unified
        parameters.n_batch = parameters.n_ubatch = _BATCH
        parameters.n_threads = parameters.n_threads_batch = threads.count()
        parameters.flash_attn_type = (
            llama_cpp.LLAMA_FLASH_ATTN_TYPE_ENABLED if flash else llama_cpp.LLAMA_FLASH_ATTN_TYPE_DISABLED
        )
        self._file, self._context = file, llama_cpp.llama_init_from_model(file.model, parameters)
        if not self._context:
            raise ValueError(f"llama.cpp could not make a context for {sequences} × {length} tokens")
        self._batch = llama_cpp.llama_batch_init(_BATCH, 0, 1)
        weakref.finalize(self, llama_cpp.llama_batch_free, self._batch)
        weakref.finalize(self, lambda context, _: llama_cpp.llama_free(context), self._context, file)

    def logits(self, ids: list[int]) -> HostArray:
        self._feed([ids[:-1]], 0)
        return self._feed([ids[-1:]], len(ids) - 1)[0].copy()

    def generate(self, prompts: Prompts, tokens: int) -> Iterator[list[int]]:
        position = 0
        for _ in range(tokens):
            drawn = [int(logits.argmax()) for logits in self._feed(prompts, position)]
            position, prompts = position + len(prompts[0]), [[token] for token in drawn]
            yield drawn

    def serve(self, arrivals: list[Arrival]) -> Iterator[list[list[int]]]:
        """As llama.cpp's server does, it puts new prompts into the batch of those that decode."""
        memory, batch = llama_cpp.llama_get_memory(self._context), self._batch
        llama_cpp.llama_memory_clear(memory, False)
        drawn: list[list[int]] = [[] for _ in arrivals]
        for step in range(max(arrival.step + arrival.new_tokens for arrival in arrivals)):
            lasts, batch.n_tokens = {}, 0
            for row, (first_step, prompt, count) in enumerate(arrivals):
                if step == first_step + count:
                    llama_cpp.llama_memory_seq_rm(memory, row, -1, -1)
                if first_step <= step < first_step + count:
                    ids = prompt + drawn[row]
                    for position in range(len(ids) - 1 if drawn[row] else 0, len(ids)):
                        lasts[row] = batch.n_tokens
                        self._put(batch.n_tokens, ids[position], position, row, position == len(ids) - 1)
                        batch.n_tokens += 1
            self._decode()
            for row, index in lasts.items():
                drawn[row].append(int(self._logits_at(index).argmax()))
            yield drawn

    def _put(self, index: int, token: int, position: int, row: int, gives_logits: bool) -> None:
        batch = self._batch
        batch.token[index], batch.pos[index], batch.logits[index] = token, position, gives_logits
        batch.n_seq_id[index], batch.seq_id[index][0] = 1, row

    def _decode(self) -> None:
        if status := llama_cpp.llama_decode(self._context, self._batch):
            raise ValueError(f"llama.cpp failed to decode, with status {status}")

    def _logits_at(self, index: int) -> HostArray:
        return np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(self._context, index), (self._file.vocabulary,))

    def _feed(self, prompts: Prompts, start: int) -> list[HostArray]:
        """The logits of each sequence's last token, and of no other. They last until the next call."""
        if start == 0:
            llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self._context), False)
        batch, length, step = self._batch, len(prompts[0]), _BATCH // len(prompts)
        for first in range(0, length, step):
            offsets = range(first, min(first + step, length))
            batch.n_tokens = len(prompts) * len(offsets)
            for i, (row, at) in enumerate((row, at) for row in range(len(prompts)) for at in offsets):
                self._put(i, prompts[row][at], start + at, row, at == length - 1)
            self._decode()
        return [self._logits_at(i) for i in range(len(offsets) - 1, batch.n_tokens, len(offsets))]
