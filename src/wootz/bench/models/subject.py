"""A subject is a model as one type of file, loaded once in wootz and once in each peer that reads it."""

import itertools
import math
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import numpy as np

import wootz as wz
from wootz.bench import gguf_files, peers, random_experts
from wootz.bench.models.runners import Generator, Prompts, Runner, Server, Transformers, Wootz
from wootz.core.stored import FileArray
from wootz.llm import Model
from wootz.llm.blocks.tensors import ExpertLinear, Linear
from wootz.llm.loading.checkpoint import open_checkpoint

FILE_TYPES = ("BF16", "Q8_0", "Q4_K_M", "Q4_0")
FURTHER_TYPES = ("IQ4_XS", "Q3_K_M")  # only for a model whose widths are multiples of 256
QUANTIZED = (*FILE_TYPES[1:], *FURTHER_TYPES)
CHECKPOINT = "safetensors"  # the type of a model as it was published
# And those of it in transformers, in bfloat16, with the options of `patch`.
PATCHED: dict[str, dict[str, str]] = {"patched": {}, "patched-q4_0": {"quantize": "q4_0"}}
_TEXT = (
    "Wootz steel was made in southern India by sealing iron and leaves in a clay crucible, and heating it "
    "until the metal took up carbon and melted. Traders carried the cakes west, where smiths forged them into "
    "blades whose surface showed a pattern like flowing water. "
)
Loaded = TypeVar("Loaded")


def label(source: str) -> str:
    return Path(source).name.removesuffix("-Instruct")


class Subject:
    """Everything loads when it is first needed."""

    def __init__(self, source: str, type: str) -> None:
        self.source, self.type = source, type
        self.peer = peers.TRANSFORMERS if type in (CHECKPOINT, *PATCHED) else peers.LLAMA
        self._is_made = type in gguf_files.TYPES
        self._loaded: dict[str, object] = {}
        self._prompts_made = itertools.count()

    @property
    def is_available(self) -> bool:
        return not (self._is_made or self.type in PATCHED) or peers.is_installed(self.peer)

    @property
    def path(self) -> Path:
        return gguf_files.gguf_file(self.source, self.type) if self._is_made else Path(self.source)

    @property
    def model(self) -> Model:
        return self._once("model", lambda: wz.llm.load(self.source if self.peer == peers.TRANSFORMERS else self.path))

    def text(self, length: int) -> list[int]:
        if self.source == random_experts.NAME:  # it has no tokenizer
            return np.random.default_rng(0).integers(self.model.vocab_size, size=length).tolist()
        ids = self._once("text", lambda: self.model.encode(_TEXT))
        return list(itertools.islice(itertools.cycle(ids), length))

    def prompts(self, count: int, length: int) -> Prompts:
        """Gives prompts that each start with a new token, so that no cache of prefixes can answer."""
        return [[next(self._prompts_made) % self.model.vocab_size, *self.text(length - 1)] for _ in range(count)]

    def product_ops(self, tokens: int, logits: int) -> int:
        """Counts a multiplication and an addition for each weight that so many tokens and rows of logits meet."""
        model = self.model._decoder.architecture
        declared = [tensor for layer in model.layers for tensor in layer.tensors()]
        weights = sum(each.rows * each.columns for each in declared if isinstance(each, Linear))
        weights += sum(each.chosen * each.rows * each.columns for each in declared if isinstance(each, ExpertLinear))
        return 2 * (tokens * weights + logits * model.vocab_size * model.width)

    def bytes_per_token(self) -> float:
        """Counts the file's bytes, less the experts that a token does not choose and an embedding that is no head."""
        architecture, (outer, layers), *_ = open_checkpoint(self.path)
        unread = [] if outer["embedding"] is outer["head"] else [(outer["embedding"], 1.0)]
        for layer, stored in zip(architecture.layers, layers, strict=True):
            for each in layer.tensors():
                if isinstance(each, ExpertLinear):
                    roles = stored.keys() & {each.role, *each.parts}
                    unread += [(stored[role], 1 - each.chosen / each.experts) for role in roles]
        arrays = [(tensor.read, share) for tensor, share in unread if isinstance(tensor.read, FileArray)]
        return self.path.stat().st_size - sum(math.prod(a.shape) * a.dtype.itemsize * share for a, share in arrays)

    def ours(self) -> Runner:
        if self.type in PATCHED:
            return self._once("patched", lambda: Transformers(self.source, "bfloat16", PATCHED[self.type]))
        return Wootz(self.model)

    def rivals(self, sequences: int, length: int) -> dict[str, Runner]:
        """Gives each variant of the subject's first peer, whose logits can be read."""
        if self.peer == peers.TRANSFORMERS:
            dtypes = ("bfloat16", "float32") if self.type in PATCHED else ("float32",)
            return self._once(self.peer, lambda: {f"{self.peer} {t}": Transformers(self.source, t) for t in dtypes})
        from wootz.bench.models import llama

        file = self._once(self.peer, lambda: llama.File(self.path))
        return {
            f"{self.peer} flash {'on' if flash else 'off'}": llama.Context(file, flash, sequences, length)
            for flash in (True, False)
        }

    def llama_servers(self, sequences: int, length: int) -> list[Server]:
        """Gives llama.cpp with and without flash attention. One cache for all lets it mix prompts and decoding."""
        from wootz.bench.models import llama

        file = self._once(self.peer, lambda: llama.File(self.path))
        return [llama.Context(file, flash, sequences, length, is_unified=True) for flash in (True, False)]

    def openvino(self) -> Generator:
        from wootz.bench.models import openvino

        return self._once(peers.OPENVINO, lambda: openvino.Pipeline(self.path))

    def _once(self, name: str, load: Callable[[], Loaded]) -> Loaded:
        if name not in self._loaded:
            self._loaded[name] = load()
        return self._loaded[name]  # type: ignore[return-value]
