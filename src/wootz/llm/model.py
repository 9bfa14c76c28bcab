"""A loaded model: what users call, and the checks of what they pass."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Unpack, overload

import wootz as wz
from wootz.core.arrays import HostArray
from wootz.core.dtypes import STORAGE, DType, as_dtype, bfloat16, float16, float32, int8
from wootz.core.errors import UnsupportedError, prefixed
from wootz.llm.blocks.architecture import Architecture
from wootz.llm.blocks.decoder import Decoder, ModelWeights
from wootz.llm.blocks.latent_attention import LatentAttention
from wootz.llm.blocks.tensors import Projection
from wootz.llm.engine.generation import Generation
from wootz.llm.engine.passes import Engine, require_fit
from wootz.llm.engine.sampler import Sampling, per_prompt
from wootz.llm.loading.checkpoint import open_checkpoint
from wootz.llm.loading.weights import load_weights
from wootz.llm.models.sizes import longest_context
from wootz.llm.sequence import Sequence, as_ids, require_room
from wootz.llm.stream import Stream, pieces
from wootz.llm.text.messages import Tools, Variables, as_variables
from wootz.llm.text.tokenizer import Prompt, Tokenizer
from wootz.llm.text.transcript import Transcript
from wootz.ops import require

MAX_BATCH = 64  # more prompts wait their turn: they would take memory, and gain no speed
Stop = str | list[str] | tuple[str, ...] | None


def load(
    source: str | os.PathLike[str],
    *,
    device: str = "cpu",
    quantize: str | None = None,
    dtype: Any = None,
    kv_dtype: Any = None,
    max_context: int | None = None,
) -> "Model":
    """A model from a folder, a `.gguf` file, or the hub: `owner/repo`, `owner/repo/file.gguf` or `owner/repo:Q4_K_M`.

    Weights keep their stored type, unless `quantize` names a format of `wootz.quantize`; the embedding and
    the head then get 8 bits. Activations have `dtype` and the KV cache `kv_dtype`: by default float32 and
    float16, but on CUDA both bfloat16 for bfloat16 weights and for Gemma, and else float16. `max_context`
    may shorten the model's own context, or lengthen it as far as its YaRN reaches. On the CPU, `kv_dtype` may be int8.
    """
    with prefixed("load"):
        dtype = None if dtype is None else as_dtype("dtype", dtype, STORAGE)
        kv_dtype = None if kv_dtype is None else as_dtype("kv_dtype", kv_dtype, (*STORAGE, int8))
        if max_context is not None:
            max_context = require.integer("max_context", max_context, minimum=1)
        # On an empty matrix, a wrong device or format fails before a long download.
        empty = wz.zeros((0, 32), float32, device)
        if kv_dtype == int8 and device != "cpu":
            raise UnsupportedError(f"kv_dtype int8 needs device 'cpu', got {device!r}")
        quantize = None if quantize is None else wz.quantize(empty, quantize).format
    architecture, tensors, eos_ids, tokenizer = open_checkpoint(source)
    if max_context is not None:
        require_room("load: max_context", max_context, longest_context(architecture))
        architecture = replace(architecture, max_context=max_context)
    with prefixed(os.fspath(source)):
        if kv_dtype == int8 and isinstance(architecture.layers[0].branches[0].block, LatentAttention):
            raise UnsupportedError("has latent attention, which needs a kv_dtype of floats, got int8")
        weights = load_weights(architecture, tensors, device, quantize)
    decoder = Decoder(architecture, weights, *_types(architecture, weights, device, dtype, kv_dtype), device)
    return Model(decoder, tokenizer, eos_ids)


def _types(
    architecture: Architecture, weights: ModelWeights, device: str, dtype: DType | None, kv_dtype: DType | None
) -> tuple[DType, DType]:
    """Fill in the default types. Tensor cores need both sides of a product in one 16-bit type."""
    is_cuda = device.startswith("cuda")
    if dtype is None:
        formats = {held.matrices[0].format for held in weights.layers[0].values() if isinstance(held, Projection)}
        needs_range = architecture.outgrows_float16 or "bfloat16" in formats
        dtype = float32 if not is_cuda else bfloat16 if needs_range else float16
    if kv_dtype is None:
        kv_dtype = bfloat16 if is_cuda and dtype == bfloat16 else float16
    return dtype, kv_dtype


class Model:
    """Made by `load`. Each call has its own KV cache, so threads can share a model.

    A prompt is a string, continued as it is, or a list of `{"role", "content"}` messages, which go through
    the model's chat template. That also gets `tools`, a list of JSON schemas, and the variables in
    `chat_template_kwargs`, such as `enable_thinking`.
    """

    def __init__(self, decoder: Decoder, tokenizer: Tokenizer | str, eos_ids: frozenset[int]) -> None:
        self._decoder, self._tokenizer_or_reason = decoder, tokenizer
        self.eos_ids = eos_ids

    @property
    def vocab_size(self) -> int:
        return self._decoder.architecture.vocab_size

    @property
    def max_context(self) -> int:
        return self._decoder.architecture.max_context

    def encode(
        self, prompt: Prompt, *, tools: Tools | None = None, chat_template_kwargs: Variables | None = None
    ) -> list[int]:
        """The token ids that `generate` would continue."""
        with prefixed("encode"):
            return self._tokenizer.encode(prompt, None, as_variables(tools, chat_template_kwargs))

    def decode(self, ids: Any) -> str:
        """The text of token ids, special tokens included."""
        with prefixed("decode"):
            return self._tokenizer.decode(as_ids(ids, self.vocab_size))

    def logits(self, ids: Any) -> HostArray:
        """Float32 `[T, vocab]`: row t predicts the token after `ids[t]`. Every op runs eagerly."""
        with prefixed("logits"):
            tokens = as_ids(ids, self.vocab_size)
            require_room("ids", len(tokens), self.max_context)
            require_fit(self._decoder, len(tokens), len(tokens))
        if not tokens:
            return wz.zeros((0, self.vocab_size), float32)
        return wz.to_numpy(Engine(self._decoder, [len(tokens)]).prefill([tokens], all_logits=True))

    def sequence(self) -> Sequence:
        """An empty sequence, to be fed tokens."""
        return Sequence(self._decoder)

    @overload
    def generate(
        self,
        prompt_or_prompts: Prompt,
        *,
        max_tokens: int = ...,
        stop: Stop = ...,
        tools: Tools | None = ...,
        chat_template_kwargs: Variables | None = ...,
        **options: Unpack[Sampling],
    ) -> str: ...

    @overload
    def generate(
        self,
        prompt_or_prompts: list[str] | list[list[dict[str, str]]] | list[Prompt],
        *,
        max_tokens: int = ...,
        stop: Stop = ...,
        tools: Tools | None = ...,
        chat_template_kwargs: Variables | None = ...,
        **options: Unpack[Sampling],
    ) -> list[str]: ...

    def generate(
        self,
        prompt_or_prompts: Any,
        *,
        max_tokens: int = 256,
        stop: Stop = None,
        tools: Tools | None = None,
        chat_template_kwargs: Variables | None = None,
        **options: Unpack[Sampling],
    ) -> str | list[str]:
        """The new text of a prompt, or of each in a list: on the CPU, what it gives alone with that seed.

        It ends before an end-of-text token or a `stop` string, after `max_tokens`, or when the context is
        full. `options` are those of `wootz.sample` but for `history` and `step`, each one value or
        one per prompt.
        """
        given = prompt_or_prompts
        is_batch = isinstance(given, list | tuple) and not any(isinstance(entry, Mapping) for entry in given)
        with prefixed("generate"):
            variables = as_variables(tools, chat_template_kwargs)
            prompts, transcripts, settings = self._request(given if is_batch else [given], variables, stop, options)
            max_tokens = require.integer("max_tokens", max_tokens, minimum=0)
        texts = [""] * len(prompts)
        for first in range(0, len(prompts), MAX_BATCH):
            group = slice(first, first + MAX_BATCH)
            own = {name: values[group] for name, values in settings.items()}
            with prefixed("generate"):
                generation = Generation(self._decoder, prompts[group], max_tokens, own)
            for prompt, text, _ in pieces(generation, transcripts[group], self.eos_ids):
                texts[first + prompt] += text
        return texts if is_batch else texts[0]

    def stream(
        self,
        prompt: Prompt,
        *,
        max_tokens: int = 256,
        stop: Stop = None,
        tools: Tools | None = None,
        chat_template_kwargs: Variables | None = None,
        **options: Unpack[Sampling],
    ) -> Stream:
        """The text of `generate` for one prompt, piece by piece. No piece splits a character."""
        with prefixed("stream"):
            [ids], [transcript], settings = self._request(
                [prompt], as_variables(tools, chat_template_kwargs), stop, options
            )
            max_tokens = require.integer("max_tokens", max_tokens, minimum=0)
            generation = Generation(self._decoder, [ids], max_tokens, settings)
        return Stream(generation, transcript, self.eos_ids, len(ids))

    def _generation(self, prompts: list[list[int]], max_tokens: int, **options: Unpack[Sampling]) -> Generation:
        """For benchmarks: each `step()` is one pass over all prompts, whatever tokens they draw."""
        return Generation(self._decoder, prompts, max_tokens, per_prompt(options, len(prompts)))

    def _request(
        self, prompts: list[Prompt], variables: Variables, stop: Stop, options: Sampling
    ) -> tuple[list[list[int]], list[Transcript], dict[str, HostArray]]:
        stops = [] if stop is None else list(stop) if isinstance(stop, list | tuple) else [stop]
        if not all(isinstance(text, str) for text in stops):
            raise TypeError(f"stop needs to be a string or a list of strings, got {stop!r:.60}")
        if "" in stops:
            raise ValueError("stop needs at least one character, got an empty string")
        room = self.max_context - 1
        encoded = [as_ids(self._tokenizer.encode(prompt, room, variables), self.vocab_size) for prompt in prompts]
        if not all(encoded):
            raise ValueError(f"prompt needs 1 to {room} tokens, to leave room in the context of {room + 1}, got 0")
        transcripts = [Transcript(self._tokenizer, ids, stops) for ids in encoded]
        return encoded, transcripts, per_prompt(options, len(prompts))

    @property
    def _tokenizer(self) -> Tokenizer:
        if isinstance(self._tokenizer_or_reason, str):
            raise FileNotFoundError(self._tokenizer_or_reason)
        return self._tokenizer_or_reason
