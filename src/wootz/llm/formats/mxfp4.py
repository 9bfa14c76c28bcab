"""gpt-oss's MXFP4 checkpoints, in which a stack of experts is two tensors: `X_blocks` and `X_scales`."""

import functools
from pathlib import Path

import numpy as np

from wootz.core.arrays import HostArray
from wootz.core.quantized import BLOCK
from wootz.llm.formats.settings import Settings
from wootz.llm.formats.tensor import Tensor

_BYTES = BLOCK // 2  # of a block's codes
_LOW_HALVES = np.uint64(0x0F0F_0F0F_0F0F_0F0F)


class Mxfp4:
    types = ("U8",)

    def __init__(self, settings: Settings) -> None:
        """No setting matters: the tensors' names tell which are quantized."""

    def join(self, stored: dict[str, Tensor], file: Path) -> dict[str, Tensor]:
        joined = dict(stored)
        for stem in (name.removesuffix("_blocks") for name in stored if name.endswith("_blocks")):
            blocks, scales = joined.pop(f"{stem}_blocks"), joined.pop(f"{stem}_scales", None)
            if scales is None:
                raise ValueError(f"has no tensor {stem}_scales")
            if (blocks.type, blocks.shape[3:]) != ("U8", (_BYTES,)):
                raise ValueError(f"tensor {blocks.name} needs U8 [E, N, K / 32, 16], got {blocks.type} {blocks.shape}")
            if (scales.type, scales.shape) != ("U8", blocks.shape[:3]):
                raise ValueError(f"tensor {scales.name} needs U8 {blocks.shape[:3]}, got {scales.type} {scales.shape}")
            shape = (*blocks.shape[:2], blocks.shape[2] * BLOCK)
            joined[stem] = Tensor(blocks.name, "MXFP4", shape, functools.partial(_as_in_gguf, blocks, scales))
        return joined


def _as_in_gguf(blocks: Tensor, scales: Tensor) -> HostArray:
    """Here byte i has codes 2i and 2i + 1. In GGUF a block starts with its scale, and byte i has codes i and i + 16."""
    result = np.empty((*scales.shape, 1 + _BYTES), np.uint8)
    result[..., 0] = scales.read()
    for expert, source in zip(result, blocks.matrices(), strict=True):
        words = source.read().view(np.uint64)
        first, second = words[..., :1], words[..., 1:]
        expert[..., 1::2] = (first & _LOW_HALVES | (second & _LOW_HALVES) << 4).view(np.uint8)
        expert[..., 2::2] = (first >> 4 & _LOW_HALVES | second & ~_LOW_HALVES).view(np.uint8)
    return result.reshape(*scales.shape[:2], -1)
