"""GPTQ and AWQ checkpoints."""

import functools
from pathlib import Path
from typing import NamedTuple

import numpy as np

from wootz.core.arrays import HostArray
from wootz.core.dtypes import int32
from wootz.core.errors import prefixed
from wootz.core.quantized import Quantized
from wootz.llm.errors import naming
from wootz.llm.formats.settings import Settings
from wootz.llm.formats.tensor import Tensor
from wootz.ops.formats import checkpoints

_ONES, _SEVENS, _EIGHTS = 0x11111111, 0x77777777, ~0x77777777  # int32 words of eight equal zero points


class FourBit(NamedTuple):
    name: str  # "GPTQ" or "AWQ"
    is_first_version: bool = False
    is_symmetric: bool = False

    @property
    def types(self) -> tuple[str, ...]:
        return ("I32",)

    def join(self, stored: dict[str, Tensor], file: Path) -> dict[str, Tensor]:
        joined = dict(stored)
        for stem in (name.removesuffix("qweight") for name in stored if name.endswith(".qweight")):
            names = ["qweight", "scales", "qzeros"]
            if self.name == "GPTQ" and stem + "g_idx" in stored:
                names.append("g_idx")
            if absent := [stem + name for name in names if stem + name not in stored]:
                raise ValueError(f"has no tensor {absent[0]}")
            parts = [joined.pop(stem + name) for name in names]
            if len(parts[0].shape) != 2:
                raise ValueError(f"tensor {stem}qweight needs two axes, got shape {parts[0].shape}")
            down, across = parts[0].shape
            shape = (across, 8 * down) if self.name == "GPTQ" else (8 * across, down)
            read = functools.partial(self._read, file, parts)
            joined[stem + "weight"] = Tensor(stem + "weight", self.name, shape, read)
        return joined

    def _read(self, file: Path, parts: list[Tensor]) -> Quantized:
        qweight, scales, qzeros, *g_idx = (part.read() for part in parts)
        with naming(file), prefixed(parts[0].name):
            if self.name == "AWQ":
                return checkpoints.read_awq(qweight, scales, qzeros)
            return checkpoints.read_gptq(qweight, scales, self._zeros(qzeros), g_idx[0] if g_idx else None, 0)

    def _zeros(self, words: HostArray) -> HostArray:
        """Give the zero points themselves, as GPTQ's second version stores them."""
        if words.dtype != int32:
            return words  # to be refused
        # A symmetric zero is 8, and some files store it as one version does while they name the other.
        if self.is_symmetric and any((words == same).all() for same in (_SEVENS, _EIGHTS)):
            return np.full_like(words, _EIGHTS)
        # The first version stores each less one, and 0 as 15. No sum may carry into the next.
        return ((words & _SEVENS) + _ONES) ^ (words & _EIGHTS) if self.is_first_version else words


def gptq(own: Settings) -> FourBit:
    _check(own, "gptq", "gptq_v2")
    format = own.get("checkpoint_format", str, own.get("format", str, "gptq"))
    return FourBit("GPTQ", is_first_version=format == "gptq", is_symmetric=own.get("sym", bool, True))


def awq(own: Settings) -> FourBit:
    _check(own, "gemm")
    own.allow("version", "gemm")
    own.allow("zero_point", True)
    return FourBit("AWQ")


def _check(own: Settings, *formats: str) -> None:
    for key in ("bits", "w_bit"):
        own.allow(key, 4)
    # Other formats order their codes in other ways.
    for key in ("checkpoint_format", "format"):
        own.allow(key, *formats)
    own.allow("is_marlin_format", False)
    own.allow("adapter")
    own.allow("rotation")
