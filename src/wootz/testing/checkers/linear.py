"""Checks `linear` and `embedding`, on plain arrays and on Weights of every format."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from wootz.core.arrays import HostArray
from wootz.core.dtypes import INDICES, STORAGE, DType, bfloat16, float16, float32, int32, int64
from wootz.core.quantized import BLOCK, Quantized, stored_columns, whole_blocks
from wootz.core.weight import Packed, unpacked
from wootz.ops.formulas import rounded, wide
from wootz.ops.linear import EMBEDDING, LINEAR
from wootz.testing import layouts
from wootz.testing.bounds import LARGEST_WHOLE, Bound, is_whole, roundings
from wootz.testing.cases import weights
from wootz.testing.cases.case import (
    MIXES,
    WIDTHS,
    Case,
    Input,
    blank,
    extreme_scales,
    given,
    indices,
    integers,
    normal,
    outliers,
    sweep,
)
from wootz.testing.cases.weights import (
    COVERING_FORMATS,
    FORMATS,
    FURTHER_FORMATS,
    QUANTIZERS,
    coded,
    fitted,
    packed,
    quantized,
)
from wootz.testing.checker import Alternatives, Checker
from wootz.testing.matrices import Matrix, rows_of, values_of
from wootz.testing.problem import Problem

# (M, N, K): every remainder of a tile of up to 12 rows, with N around 2 vectors and K around its blocks.
_TILES = list(
    zip(
        (1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 1, 23, 24, 25, 1, 37, 2, 1, 70),
        (1, 33, 7, 8, 9, 15, 16, 17, 31, 32, 33, 47, 63, 64, 65, 3, 4, 129, 5, 100, 200, 40),
        (1, 2, 3, 7, 8, 9, 15, 16, 17, 31, 32, 33, 255, 256, 257, 63, 64, 65, 513, 511, 300, 1025),
        strict=True,
    )
)
_QUANTIZED_TILES = [
    (1, 1, 32),
    (1, 70, 544),
    (2, 17, 96),
    (3, 33, 256),
    (4, 7, 288),
    (5, 16, 64),
    (13, 41, 768),
]
_MODES: tuple[dict[str, Any], ...] = ({}, {"activations": "int8"})
# Formats that differ in how their scales meet a block's integer product: by mins, groups, a zero point or a sign.
_ONE_PER_ARITHMETIC = ("Q4_K", "Q6_K", "gptq", "Q8_0")
_LONGEST = 14336
_CHUNK = 1 << 18  # weights at a time, so that their float64 copies stay in the cache


def _linear_cases() -> Iterator[Case]:
    for hold in (lambda matrix: matrix, packed):
        yield from _dense_shapes(hold)
        yield from _dense_memory(hold)
        yield from _dense_values(hold)
    for layout, dtype, small in sweep(layouts.FOR_INPUTS):
        weight = normal((19, 45), dtype).laid(layout)
        for rows in (1, 14):
            yield Case("weight-strides", small=small, x=normal((rows, 45), dtype), weight=weight)
    yield Case("offsets", x=normal((2, 40), float32), weight=normal((3, 40), float32).laid(layouts.FAR))
    yield Case("int8-of-floats", x=normal((3, 64), float32), weight=normal((9, 64), float32), activations="int8")
    yield Case("model", small=False, x=normal((1, 4096), bfloat16), weight=packed(normal((4096, 4096), bfloat16)))

    x, weight = given([1000] + [1] * 31), quantized(given([[0] + [1] * 31]), "q4_0")
    yield Case("activation-outlier", x=x, weight=weight, expect={"out": 31})
    for mode in _MODES:
        yield from _quantizers(mode)
        for turn, format in enumerate(FORMATS):
            yield from _quantized(format, mode, STORAGE[turn % 3])
        for format in FURTHER_FORMATS:
            yield from _further(format, mode)
        for format, shape in (("Q4_0", (2560, 960)), ("Q8_0", (960, 2560)), ("Q4_K", (512, 4096))):
            for rows in (1, 16):
                x = normal((rows, shape[1]), float32)
                yield Case("model", small=False, x=x, weight=coded(format, shape), **mode)
    yield from _power_of_two_scales()


def _power_of_two_scales() -> Iterator[Case]:
    mode = {"activations": "mxint8"}
    for turn, format in enumerate(_ONE_PER_ARITHMETIC):
        yield from _quantized(format, mode, STORAGE[turn % 3])
    for format in ("Q2_K", "IQ4_XS"):  # a min for each group, and the widest levels
        yield Case("formats", small=False, x=normal((1, 768), float32), weight=coded(format, (41, 768)), **mode)
    weight = quantized(normal((19, 256), float32, 0.1, 1), "q8_0")
    yield Case("one-sign", x=normal((3, 256), float32).then(np.abs), weight=weight, **mode)
    yield Case("short-block", x=normal((3, 45), float32), weight=quantized(normal((19, 45), float32), "q8_0"), **mode)
    # Even numbers with a 160 in every block have the scale 2, so rounding them changes nothing.
    even = integers((3, 256), float32, -60, 60).then(lambda x: 2 * x).having(np.s_[:, 5::32], 160)
    yield Case("scale-edges", x=even, weight=coded("Q8_0", (19, 256), "whole"), **mode)
    # Each row's largest value is at an end of the range that one scale serves.
    largest = np.array([63.5, 63.51, 64, 127, 127.01, 127.99, 128, 127 * 2.0**104, 2.0**-140])[:, None]
    x = given(largest * np.resize(np.linspace(-1, 1, 32), 256))
    yield Case("scale-edges", x=x, weight=quantized(normal((19, 256), float32, 0.01), "q8_0"), **mode)


def _dense_shapes(hold: Callable[[Input], Input]) -> Iterator[Case]:
    x = [[1, 2, 3], [4, 5, 6]]
    yield Case("basic", x=given(x), weight=hold(given(np.eye(3))), expect={"out": x})
    for (m, n, k), dtype, small in sweep(_TILES):
        yield Case("tiles", small=small, x=normal((m, k), dtype), weight=hold(normal((n, k), dtype)))
    for (m, n, k), dtype, small in sweep([(1, 37, 20), (3, 16, 300), (14, 35, 600)]):
        weight, bias = hold(normal((n, k), dtype)), normal((n,), dtype, 10)
        yield Case("bias", small=small, x=normal((m, k), dtype), weight=weight, bias=bias)
    for shape, dtype, small in sweep([(40,), (2, 3, 40), (2, 1, 3, 2, 40)]):
        yield Case("ranks", small=small, x=normal(shape, dtype), weight=hold(normal((19, 40), dtype)))
    for dtype in STORAGE:
        yield Case("empty", x=normal((0, 40), dtype), weight=hold(normal((19, 40), dtype)))
    for (m, n, k), dtype in zip([(1, 2560, 960), (16, 2560, 960), (512, 320, 960)], STORAGE, strict=True):
        yield Case("model", small=False, x=normal((m, k), dtype), weight=hold(normal((n, k), dtype, 0.03)))
    yield Case("model", small=False, x=normal((2, 64), float32), weight=hold(normal((_LONGEST, 64), float32)))
    yield Case("grid", small=False, x=normal((65536, 4), float32), weight=hold(normal((2, 4), float32)))
    for rows in (255, 256):
        yield Case("batch", small=False, x=normal((rows, 4096), float32), weight=hold(normal((40, 4096), float32)))


def _dense_memory(hold: Callable[[Input], Input]) -> Iterator[Case]:
    for layout, dtype, small in sweep(layouts.FOR_INPUTS):
        x, weight, bias = normal((2, 7, 45), dtype), hold(normal((19, 45), dtype)), normal((19,), dtype)
        yield Case("strides", small=small, x=x.laid(layout), weight=weight, bias=bias.laid(layout))
        if layout.writable:
            yield Case("out", small=small, x=x, weight=weight, out=blank((2, 7, 19), dtype, layout))
    far, weight = normal((3, 40), float32).laid(layouts.FAR), hold(normal((19, 40), float32))
    yield Case("offsets", x=far, weight=weight)
    yield Case("offsets", x=far, weight=weight, out=blank((3, 19), float32, layouts.FAR))
    for (dtype, other), rows in itertools.product(MIXES, (1, 14)):
        x, weight = normal((rows, 300), dtype), normal((19, 300), dtype)
        yield Case("types", x=x, weight=hold(weight.typed(other)), bias=normal((19,), other))
        yield Case("types", small=rows > 1, x=x, weight=hold(weight), out_dtype=other)


def _dense_values(hold: Callable[[Input], Input]) -> Iterator[Case]:
    for dtype in STORAGE:
        weight = hold(normal((19, 70), dtype))
        yield Case("outliers", x=outliers((3, 520), dtype), weight=hold(normal((19, 520), dtype)))
        for scale in extreme_scales(dtype):
            yield Case("magnitudes", x=normal((3, 70), dtype, scale), weight=weight)
        yield Case("non-finite", x=_spoiled((7, 70), dtype), weight=weight)
        yield Case("non-finite", x=normal((7, 70), dtype), weight=hold(_spoiled((19, 70), dtype)))
    for (m, k), dtype, small in sweep([(1, 4099), (13, 960), (1, _LONGEST), (16, _LONGEST)]):
        small = small and k < _LONGEST
        weight = hold(integers((35, k), dtype, -8, 8))
        yield Case("integers", small=small, x=integers((m, k), dtype, -8, 8), weight=weight)
        yield Case("one-hot", small=small, x=_one_hot((m, k), dtype), weight=hold(normal((35, k), dtype)))


def _quantizers(mode: dict[str, Any]) -> Iterator[Case]:
    for format in QUANTIZERS:
        for (m, k), dtype, small in sweep([(1, 7), (3, 45), (14, 300)]):
            weight = quantized(normal((19, k), float32), format)
            yield Case("short-block", small=small, x=normal((m, k), dtype), weight=weight, **mode)
        weight = quantized(normal((19, 256), float32).having(np.s_[:, :128], 0), format)
        x = normal((3, 256), float32).having(np.s_[:, 128:], 0)
        yield Case("zero-block", x=x, weight=weight, **mode, expect={"out": 0})
        # With one sign throughout, rounding errors that lean one way add up instead of cancelling.
        weight = quantized(normal((19, 256), float32, 0.1, 1), format)
        yield Case("one-sign", x=normal((3, 256), float32).then(np.abs), weight=weight, **mode)
        weight = quantized(normal((19, 64), float32), format)
        for layout in (*layouts.FOR_OUTPUTS, layouts.FAR):
            x, out = normal((3, 64), float32).laid(layout), blank((3, 19), float32, layout)
            yield Case("strides", small=format == "q4_0", x=x, weight=weight, out=out, **mode)


def _quantized(format: str, mode: dict[str, Any], rare_type: DType) -> Iterator[Case]:
    def case(kind: str, x: Input, rows: int = 19, fill: weights.Fill = "random", **rest: Any) -> Case:
        weight = coded(format, fitted(format, rows, x.shape[-1]), fill)
        return Case(kind, x=x, weight=weight, **mode, **rest)

    for m, n, k in _QUANTIZED_TILES:
        yield case("formats", normal((m, fitted(format, n, k)[1]), float32), n, small=m in (1, 3, 13) and n > 1)
    bias = normal(fitted(format, 19, 256)[:1], rare_type)
    for m, dtype in ((1, float16), (14, float16), (1, bfloat16), (7, bfloat16)):
        yield case("formats", normal((m, 256), dtype), small=dtype == rare_type)
    yield case("bias", normal((2, 3, 256), rare_type), bias=bias, out_dtype=float32)
    yield case("empty", normal((0, 256), float32), small=False)
    yield case("outliers", outliers((3, 512), float32), small=False)
    for scale in extreme_scales(float32):
        yield case("magnitudes", normal((2, 256), float32, scale), small=False)
    yield case("non-finite", _spoiled((7, 256), float32))
    yield case("zero-block", normal((2, 256), float32), fill="zero", expect={"out": 0}, small=False)
    yield case("zero-block", given(0, float32, (2, 256)), expect={"out": 0})
    for m in (1, 7):
        extremes = given(np.resize([127, -127], (m, 1)), float32, (m, 256))
        yield case("saturation", extremes, fill="highest")
        # A 127 in every block makes its scale 1, so that rounding x to 8 bits changes nothing.
        whole = integers((m, _LONGEST), float32, -2, 2).having(np.s_[:, 5::32], 127)
        yield case("integers", whole, 9, "whole", small=False)
    yield case("integers", integers((2, 512), float32, -127, 127).having(np.s_[:, 5::32], 127), fill="whole")
    yield case("one-hot", _one_hot((13, 4096), float32), 9, small=False)
    yield case("batch", normal((67, 512), float32), small=False)


def _further(format: str, mode: dict[str, Any]) -> Iterator[Case]:
    """One row meets the blocks where they lie. Many rows meet them decoded, by the same code for every format."""
    is_covering, is_int8 = format in COVERING_FORMATS, bool(mode)

    def case(kind: str, x: Input, fill: weights.Fill = "random") -> Case:
        # In exact mode, `embedding` reads the blocks as `linear` does.
        small = is_covering and is_int8 and (x.shape[0] == 1 or format in ("Q2_K", "compressed-int8-zeros"))
        return Case(kind, x=x, weight=coded(format, (41, x.shape[1]), fill), small=small, **mode)

    if is_int8 or is_covering:
        yield case("formats", normal((1, 768), float32))
        yield case("saturation", given(127, float32, (1, 256)), "highest")
        yield case("integers", integers((1, 512), float32, -9, 9).having(np.s_[:, 5::32], 127), "whole")
    if is_int8 and is_covering:
        yield case("formats", normal((67, 512), float32))


def _spoiled(shape: tuple[int, int], dtype: DType) -> Input:
    return normal(shape, dtype).having(np.s_[[1, 2, 5], [0, -1, 20]], [np.nan, np.nan, np.inf])


def _one_hot(shape: tuple[int, int], dtype: DType) -> Input:
    """Rows that each pick one column, from the last to the first."""
    rows, columns = shape
    return given(0, dtype, shape).having((range(rows), np.linspace(columns - 1, 0, rows).astype(int)), 1)


def _embedding_cases() -> Iterator[Case]:
    ids = indices([0, 36, 15, 16, 17, 36, 31, 32])
    for hold in (lambda matrix: matrix, packed):
        for width, dtype, small in sweep(WIDTHS):
            yield Case("widths", small=small, table=hold(normal((37, width), dtype)), ids=ids)
        for shape, dtype, small in sweep([(), (1,), (2, 3), (2, 1, 4), (0,), (2, 0)]):
            table = hold(normal((37, 45), dtype))
            for index_type in INDICES:
                yield Case("ids", small=small, table=table, ids=integers(shape, index_type, 0, 36))
        for dtype, other in MIXES:
            yield Case("types", table=hold(normal((37, 45), dtype)), ids=ids, out_dtype=other)
        for layout, dtype, small in sweep(layouts.FOR_OUTPUTS):
            table, out = hold(normal((37, 45), dtype)), blank((8, 45), dtype, layout)
            yield Case("out", small=small, table=table, ids=ids.laid(layout), out=out)
        for dtype in STORAGE:
            yield Case("non-finite", table=hold(_spoiled((7, 37), dtype)), ids=indices(range(7)))
        last = integers((16,), int32, 0, 151935).having(0, 151935)
        yield Case("model", small=False, table=hold(normal((151936, 8), bfloat16)), ids=last)
        yield Case("model", small=False, table=hold(normal((99, 4096), float32)), ids=integers((64,), int64, 0, 98))
        yield Case("grid", small=False, table=hold(normal((37, 4), float32)), ids=integers((65536,), int64, 0, 36))
    for layout, dtype, small in sweep(layouts.FOR_INPUTS):
        yield Case("strides", small=small, table=normal((37, 45), dtype).laid(layout), ids=ids)
    yield Case("offsets", table=normal((3, 40), float32).laid(layouts.FAR), ids=indices([2, 0, 1], int32))
    for format in FORMATS:
        for columns in (32, 768):
            yield Case("formats", table=coded(format, fitted(format, 37, columns)), ids=ids)
        for dtype in (float16, bfloat16):
            yield Case("formats", small=False, table=coded(format, fitted(format, 37, 256)), ids=ids, out_dtype=dtype)
    for format in FURTHER_FORMATS:
        yield Case("formats", small=format in COVERING_FORMATS, table=coded(format, (37, 768)), ids=ids)
    for format, width in itertools.product(QUANTIZERS, (7, 45, 300)):
        table = quantized(normal((37, width), float32).having(15, 0), format)
        yield Case("short-block", table=table, ids=ids)
        yield Case("short-block", table=table, ids=ids, out=blank((8, width), bfloat16, layouts.STEPPED))


def linear_bound(problem: Problem) -> list[Bound]:
    matrix, bias = unpacked(problem["weight"]), problem["bias"]
    rows, columns = matrix.shape
    x = _Activations(problem, matrix)
    exact, error = np.empty((2, len(x.values), rows))
    step = max(16, _CHUNK // max(1, columns))
    for these in (np.s_[first : first + step] for first in range(0, rows, step)):
        part = None if bias is None else wide(bias[these])
        exact[:, these], error[:, these] = _product(problem, x, rows_of(matrix, these), part)
    shape = problem.outputs["out"].shape
    return [Bound.around(exact.reshape(shape), error.reshape(shape))]


class _Activations:
    """What the bound needs to know of x, as `[M, K]`."""

    def __init__(self, problem: Problem, matrix: Matrix) -> None:
        x = problem["x"]
        self.dtype = x.dtype
        self.values = wide(x).reshape(int(np.prod(x.shape[:-1])), x.shape[-1])
        self.sizes = np.abs(self.values)
        self.nonzero = np.count_nonzero(self.values, axis=1)[:, None]
        self.is_whole = is_whole(self.values)
        self.only_selects = self.is_whole and self.sizes.max(initial=0) <= 1
        self.int8_error = None
        if isinstance(matrix, Quantized) and (mode := problem["activations"]) != "exact":
            self.int8_error = _int8_error(self.values, mode)
            if matrix.order is not None:  # the blocks may follow the stored order, which keeps groups whole
                gathered = np.where(matrix.order >= 0, self.values[:, matrix.order], 0)
                in_order = _int8_error(gathered, mode)[:, stored_columns(matrix.order)]
                self.int8_error = np.maximum(self.int8_error, in_order)
            self.is_whole = self.is_whole and not self.int8_error.any()


def _int8_error(x: HostArray, mode: str) -> HostArray:
    """Returns how far each element moves when it is rounded to a multiple of its block's scale.

    That is `amax / 127`, or for "mxint8" the next power of two that is a normal float32.
    """
    blocks = np.pad(x, ((0, 0), (0, whole_blocks(x.shape[1]) - x.shape[1]))).reshape(len(x), -1, BLOCK)
    scale = np.abs(blocks).max(-1, keepdims=True) / 127
    if mode == "mxint8":
        fraction, exponent = np.frexp(np.maximum(scale, 2.0**-126))
        scale = np.ldexp(1.0, np.where(fraction == 0.5, exponent - 1, exponent))
    moved = np.abs(blocks - scale * np.rint(blocks / np.where(scale == 0, 1, scale)))
    if mode == "int8":  # the scale and the quotient are themselves rounded, which near a tie picks the other neighbour
        moved += np.where(scale == 1, 0, roundings(8) * np.abs(blocks))
    return moved.reshape(len(x), -1)[:, : x.shape[1]]


def _product(problem: Problem, x: _Activations, matrix: Matrix, bias: HostArray | None) -> tuple[HostArray, HostArray]:
    """Returns the exact `[M, n]` result for some rows of the weight, and its error."""
    weight = wide(values_of(matrix))
    exact = problem.but(x=x.values, weight=weight, bias=bias).exact()
    sizes, is_exact = np.abs(weight), x.is_whole and is_whole(weight)
    if isinstance(matrix, Quantized) and matrix.mins is not None:
        # A kernel may sum the scaled codes and the minimums apart.
        scaled = replace(matrix, mins=None).values()
        sizes, is_exact = np.abs(scaled) + np.abs(scaled - weight), is_exact and is_whole(scaled)
    terms = x.sizes @ sizes.T
    count = np.minimum(x.nonzero, np.count_nonzero(sizes, axis=1))
    # Scales cost roundings of their own; a product with 1 costs none.
    steps = count + (4 if isinstance(matrix, Quantized) else -1 if x.only_selects else 0)
    if isinstance(matrix, Quantized) and problem["activations"] == "mxint8":
        steps = steps + np.minimum(count, weight.shape[1] // 16)  # a group's min may be added to the sum by itself
    if bias is not None:
        terms, steps, is_exact = terms + np.abs(bias), steps + 1, is_exact and is_whole(bias)
    steps = np.where((count == 0) | (is_exact & (terms <= LARGEST_WHOLE)), 0, steps)
    error = roundings(steps) * terms + steps * problem.tiny
    if x.int8_error is not None:
        error += x.int8_error @ np.abs(weight).T
    if isinstance(matrix, Quantized) and x.dtype.itemsize == 2:
        error += x.sizes @ np.abs(rounded(weight, x.dtype) - weight).T
    return exact, error


def _embedding_bound(problem: Problem) -> list[Bound]:
    table, ids = problem["table"], problem["ids"]
    if isinstance(matrix := unpacked(table), Quantized):
        values = wide(values_of(rows_of(matrix, ids.ravel()))).reshape(problem.outputs["out"].shape)
        return [Bound.around(values, 0)]  # the sign of a zero depends on how its scale is applied
    return [Bound.exactly(problem.but(table=matrix).exact())]


def _conventions(problem: Problem, ours: list[Bound]) -> Alternatives:
    if problem["activations"] == "exact" and isinstance(unpacked(problem["weight"]), Quantized):
        yield 'rounding x to 8 bits, as activations="int8" allows', problem.but(activations="int8")
    if problem["bias"] is not None:
        (bound,) = linear_bound(problem.but(bias=None))
        dtype, bias = problem.outputs["out"].dtype, wide(problem["bias"])
        low, high = (rounded(end, dtype) + bias for end in (bound.low, bound.high))
        yield f"rounding the product to {dtype} before the bias", [Bound(ours[0].exact, low, high)]


LINEAR_CHECKER = Checker(
    LINEAR,
    _linear_cases,
    linear_bound,
    conventions=_conventions,
    promises_same_bits=lambda problem: isinstance(problem["weight"], Packed),
)
EMBEDDING_CHECKER = Checker(EMBEDDING, _embedding_cases, _embedding_bound)
