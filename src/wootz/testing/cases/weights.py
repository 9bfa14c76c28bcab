"""Random Weights of every format. Blocks are drawn bit by bit, to reach codes that no quantizer picks."""

from collections.abc import Callable
from typing import Literal

import numpy as np
from numpy.random import Generator

from wootz.core.arrays import HostArray
from wootz.core.dtypes import bfloat16, float16, float32
from wootz.core.sizes import ceil_div, round_up
from wootz.core.spec import Shape
from wootz.ops.formats import ggml
from wootz.ops.weights import Weight, pack, quantize
from wootz.testing.cases.case import Input

# "whole": integer values, for exact sums. "highest": every bit of every code set. "zero": scales of 0.
Fill = Literal["random", "whole", "highest", "zero"]
CHECKPOINTS = ("gptq", "gptq-symmetric", "gptq-act-order", "awq")
FORMATS = (*ggml.TYPES, "int4", *CHECKPOINTS)
QUANTIZERS = ("q8_0", "q4_0", "int4")  # these take any K


def fitted(format: str, rows: int, columns: int) -> Shape:
    """The smallest shape from this one up that the format can hold."""
    step = ggml.TYPES[format].scheme.span if format in ggml.TYPES else 32
    return (round_up(rows, 8) if format in CHECKPOINTS else rows), round_up(columns, step)


def packed(matrix: Input) -> Input:
    return Input(matrix.shape, matrix.dtype, lambda rng: pack(matrix.make(rng)))


def quantized(matrix: Input, format: str) -> Input:
    return _weight(matrix.shape, lambda rng: quantize(matrix.make(rng), format))


def coded(format: str, shape: Shape, fill: Fill = "random") -> Input:
    make = _gguf if format in ggml.TYPES else _checkpoint if format in CHECKPOINTS else _int4
    return _weight(shape, lambda rng: make(rng, format, shape, fill))


def _weight(shape: Shape, make: Callable[[Generator], Weight]) -> Input:
    return Input(shape, float32, make).fixed()


def _scales(rng: Generator, shape: Shape, fill: Fill, size: float) -> HostArray:
    if fill == "random":
        return rng.uniform(0.2, 1, shape) * rng.choice([-size, size], shape)
    return rng.choice([-1, 1, 2], shape) if fill == "whole" else np.full(shape, fill == "highest")


def _bytes(rng: Generator, count: int, fill: Fill) -> HostArray:
    return np.full(count, 0xFF, np.uint8) if fill == "highest" else rng.integers(0, 256, count, np.uint8)


def _gguf(rng: Generator, format: str, shape: Shape, fill: Fill) -> Weight:
    scheme, fields, _ = ggml.TYPES[format]
    record = np.dtype(fields)
    data = _bytes(rng, shape[0] * shape[1] // scheme.span * record.itemsize, fill)
    blocks = data.view(record)
    names = record.names or ()
    size = 2.0**-scheme.bits / (32 if "factors" in names else 1)
    for name in ("scale", "offset", "min"):
        if name in names:
            blocks[name] = _scales(rng, blocks[name].shape, fill, size if name == "scale" else 8 * size)
    if fill == "whole" and "factors" in names:
        blocks["factors"] &= 3  # keeps long sums below 2^24
    if fill == "highest" and "signed" in names:
        blocks["signed"] = rng.choice([0x7F, 0x80], (shape[0], 1)).repeat(len(blocks) // shape[0], 0)
    return Weight.from_gguf(data, format, shape)


def _int4(rng: Generator, format: str, shape: Shape, fill: Fill) -> Weight:
    codes = np.full(shape, 7) if fill == "highest" else rng.integers(-8, 8, shape, np.int8)
    codes[:, ::128] = 7  # pins each group's scale
    scales = np.abs(_scales(rng, (shape[0], ceil_div(shape[1], 128)), fill, 1 / 16).astype(float32))
    return quantize(codes * scales.repeat(128, 1)[:, : shape[1]].astype(float32), format)


def _checkpoint(rng: Generator, format: str, shape: Shape, fill: Fill) -> Weight:
    rows, columns = shape
    group = next(size for size in (128, 64, 32) if columns % size == 0)
    groups = columns // group

    def words(*shape: int) -> HostArray:
        return _bytes(rng, 4 * shape[0] * shape[1], fill).view(np.int32).reshape(shape)

    scale_type = {"gptq-symmetric": bfloat16, "gptq-act-order": float32}.get(format, float16)
    scales = _scales(rng, (groups, rows), fill, 1 / 16).astype(scale_type)
    zeros = words(groups, rows // 8)
    if fill == "highest":
        zeros[...] = 0
    if format == "awq":
        return Weight.from_awq(words(columns, rows // 8), scales, zeros)
    g_idx = np.arange(columns) // group
    g_idx = rng.permutation(g_idx) if format == "gptq-act-order" else g_idx
    return Weight.from_gptq(words(columns // 8, rows), scales, None if format == "gptq-symmetric" else zeros, g_idx)
