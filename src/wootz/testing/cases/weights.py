"""Random Weights of every format. Blocks are drawn bit by bit, to reach codes that no quantizer picks."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Literal

import numpy as np
from numpy.random import Generator

from wootz.core.arrays import HostArray
from wootz.core.dtypes import bfloat16, float16, float32
from wootz.core.quantized import E4M3, levels
from wootz.core.sizes import ceil_div, round_up
from wootz.core.spec import Shape
from wootz.dispatch.choice import CPU
from wootz.ops.formats import checkpoints, ggml
from wootz.ops.weights import Weight, pack, quantize
from wootz.testing.cases.case import Input

# "whole": integer values, for exact sums. "highest": every bit of every code set. "zero": scales of 0.
Fill = Literal["random", "whole", "highest", "zero"]
CHECKPOINTS = ("gptq", "gptq-symmetric", "gptq-act-order", "awq")
FORMATS = ("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q4_K", "Q5_K", "Q6_K", "int4", *CHECKPOINTS)
_SCALED = ("fp8", "compressed-int8", "compressed-int8-zeros")
# These share most of their kernels' code with those above, and get fewer cases, since each is compiled on its own.
FURTHER_FORMATS = (*(name for name in ggml.TYPES if name not in FORMATS), *_SCALED)
# Between them they have every part of the layout that FORMATS lack: narrow codes and factors, a min for each group,
# tables of narrow and of wide levels, a unit, float factors, each coding, and 8-bit zeros.
COVERING_FORMATS = ("Q2_K", "IQ4_XS", "NVFP4", "IQ1_M", "TQ1_0", "fp8", "compressed-int8-zeros")
QUANTIZERS = ("q8_0", "q4_0", "int4")  # these take any K


def fitted(format: str, rows: int, columns: int) -> Shape:
    """Returns the smallest shape from this one up that the format can hold."""
    step = ggml.TYPES[format].scheme.span if format in ggml.TYPES else 32
    return (round_up(rows, 8) if format in CHECKPOINTS else rows), round_up(columns, step)


def packed(matrix: Input) -> Input:
    return Input(matrix.shape, matrix.dtype, lambda rng: pack(matrix.make(rng)))


def quantized(matrix: Input, format: str) -> Input:
    return _weight(matrix.shape, lambda rng: quantize(matrix.make(rng), format))


def coded(format: str, shape: Shape, fill: Fill = "random") -> Input:
    makers = (
        dict.fromkeys(ggml.TYPES, _gguf) | dict.fromkeys(CHECKPOINTS, _checkpoint) | dict.fromkeys(_SCALED, _scaled)
    )
    make = makers.get(format, _int4)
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
    type, rows = ggml.TYPES[format], shape[0]
    matrix = type.read(_bytes(rng, rows * type.row_bytes(shape[1]), fill).reshape(rows, type.row_bytes(shape[1])))
    level = levels(scheme := matrix.scheme)
    size = 1 / (level.max() + 1) / (1 if matrix.factors is None else 32)
    drawn: dict[str, Any] = {"scales": _scales(rng, matrix.scales.shape, fill, size) / scheme.unit}
    if matrix.mins is not None:
        drawn["mins"] = _scales(rng, matrix.mins.shape, fill, 8 * size)
    arrays = matrix.arrays()
    if fill == "whole":  # small factors keep long sums below 2^24
        drawn |= {name: rng.integers(0, 4, arrays[name].shape) for name in ("factors", "min_factors") if name in arrays}
    if fill == "highest" and (scheme.table or scheme.bits == 8):
        drawn["codes"] = np.resize([level.argmin(), level.argmax()], (rows, 1)).repeat(shape[1], 1)
    drawn = {name: values.astype(arrays[name].dtype) for name, values in drawn.items()}
    return Weight(*CPU.pack(replace(matrix, **drawn)))


def _scaled(rng: Generator, format: str, shape: Shape, fill: Fill) -> Weight:
    (rows, columns), block = shape, (1, 128)
    grid = rows, ceil_div(columns, block[1])
    codes, scales = _bytes(rng, rows * columns, fill).reshape(shape), _scales(rng, grid, fill, 1 / 256)
    if format == "fp8":
        codes[codes & 0x7F == 0x7F] -= 1  # NaN
        values = rng.integers(-8, 9, shape).astype(E4M3) if fill == "whole" else codes
        return Weight(*CPU.pack(checkpoints.read_fp8(values, scales.astype(float32), block)))
    zeros = rng.integers(-128, 128, grid, np.int8) if format.endswith("zeros") else None
    signed = (codes ^ 0x80).view(np.int8)
    return Weight(*CPU.pack(checkpoints.read_compressed(signed, 8, columns, scales.astype(bfloat16), block, zeros)))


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
