"""Checks `rms_norm` and `add_rms_norm`."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from wootz.core.arrays import HostArray
from wootz.core.dtypes import STORAGE, bfloat16, float16, float32
from wootz.ops.formulas import rounded, wide
from wootz.ops.norm import ADD_RMS_NORM, RMS_NORM
from wootz.testing import layouts
from wootz.testing.bounds import ELEMENTARY, LARGEST_WHOLE, Bound, U, is_whole, roundings
from wootz.testing.cases.case import MIXES, Case, Input, blank, extreme_scales, given, integers, normal, sweep
from wootz.testing.cases.rows import COLUMNS, Arguments, row_cases
from wootz.testing.checker import Alternatives, Checker
from wootz.testing.problem import Problem

_VARIANTS = [
    *(((2, 2), 1), ((2, 7), 0), ((2, 124), 1), ((1026, 7), 0), ((6, 9), 1), ((8, 5), 0), ((2, 1200), 1)),
    *(((1,), 0), ((1024,), 0), ((3, 1, 4), 1), ((2, 1024, 3), 1), ((2, 3, 17, 2), 2), ((5, 2, 2, 3, 2), 0)),
    ((2, 2, 2, 2, 300), 4),
]


def _rms_norm_cases() -> Iterator[Case]:
    yield from _shared(lambda x: {"x": x}, ("x",))
    yield from _literals(lambda x: {"x": x})


def _add_rms_norm_cases() -> Iterator[Case]:
    yield Case("basic", x=given([[1, 2]]), residual=given([[0.5, 0.5]]), expect={"sum_out": [[1.5, 2.5]]})
    x, residual = given([1, 1], bfloat16), given([2**-8, -(2**-9)], bfloat16)
    yield Case("sum-rounded-first", x=x, residual=residual, expect={"out": [1, 1]})
    yield from _shared(lambda x: {"x": x, "residual": x}, ("x", "residual"))
    yield from _literals(lambda x: {"x": x, "residual": given(0, x.dtype, x.shape)})
    for shape, dtype, small in sweep([(3, 45), (2, 1100), (16, 4096)]):
        x = normal(shape, dtype)
        stream = {"x": x, "residual": normal(shape, dtype, 8), "weight": _weight(x), "small": small}
        yield Case("stream", **stream, sum_out="residual")
        yield Case("stream", **stream, sum_out="residual", out="x")
        yield Case("stream", **stream, sum_out="x", out="residual")
    for layout, dtype, small in sweep(layouts.FOR_OUTPUTS):
        x = normal((3, 45), dtype)
        yield Case("stream", small=small, x=x, residual=x, sum_out=blank(x.shape, dtype, layout))
        yield Case("stream", small=small, x=x, residual=x.laid(layout), sum_out="residual")
    for dtype, other in MIXES:
        x = normal((3, 45), dtype)
        yield Case("types", x=x, residual=x.typed(other), weight=_weight(x))
        yield Case("types", x=x, residual=x.typed(other), sum_out="residual")


def _weight(x: Input, axis: int = -1) -> Input:
    return normal((x.shape[axis],), x.dtype, 0.5, 1)


def _shared(call: Arguments, in_place: tuple[str, ...]) -> Iterator[Case]:
    def weighted(x: Input) -> dict[str, Any]:
        return call(x) | {"weight": _weight(x)}

    yield from row_cases(weighted, in_place, (960, 4096))
    for (shape, axis), dtype, small in sweep(_VARIANTS):
        x = normal(shape, dtype)
        along = {} if axis == len(shape) - 1 else {"axis": axis}
        yield Case("variants", small=small, **call(x), **along)
        for rounding in ({}, {"round_normed": float16 if dtype == float32 else dtype}):
            yield Case("variants", small=small, **call(x), weight=_weight(x, axis), **along, **rounding)
    for dtype in STORAGE:
        x = normal((5, 150), dtype)
        for eps, scale in ((1e-5, 3e-3), (0.25, 1), (0.0, 1e-3)):
            yield Case("eps", **weighted(normal(x.shape, dtype, scale)), eps=eps)
        yield Case("axis", **weighted(x), axis=1)
        yield Case("axis", **call(x), weight=_weight(x, 0), axis=-2)
        yield Case("weight-offset", **call(x), weight=normal((150,), dtype, 0.1), weight_offset=1.0)
        yield Case("weight-offset", **weighted(x), weight_offset=-0.3, round_normed=bfloat16)
        yield Case("round-normed", **weighted(x), round_normed=dtype)
        yield Case("round-normed", small=False, **weighted(normal((4, 4096), dtype)), round_normed=dtype)
    for (shape, axis), dtype, small in sweep(COLUMNS):
        x, small = normal(shape, dtype), small and shape[0] < 100
        yield Case("columns", small=small, **call(x), weight=_weight(x, axis), axis=axis)
    for dtype in STORAGE:
        x = normal((70, 19), dtype)
        options = {"weight_offset": 1.0, "round_normed": bfloat16}
        yield Case("columns", **call(x), weight=_weight(x, 0), axis=0, **options, out=in_place[-1])
        for scale in extreme_scales(dtype):
            yield Case("columns", **call(normal(x.shape, dtype, scale).having(np.s_[:, 3], 1)), axis=0)
    for layout, dtype, small in sweep(layouts.FOR_INPUTS):
        x = normal((3, 45), dtype)
        yield Case("weight-strides", small=small, **call(x), weight=_weight(x).laid(layout))
    for dtype, other in MIXES:
        x = normal((3, 45), dtype)
        yield Case("types", **call(x), weight=_weight(x).typed(other))
        yield Case("types", **weighted(x), out_dtype=other)
        yield Case("types", **call(x), weight=_weight(x).typed(other), round_normed=other, out_dtype=other)
    for width, dtype, small in sweep((960, 4096, 14336, 16387)):
        yield Case("integers", small=small and width < 5000, **weighted(integers((3, width), dtype, -7, 7)))
        hot = np.s_[range(4), [0, width // 2, width - 2, width - 1]]
        yield Case("one-hot", small=False, **weighted(given(0, dtype, (4, width)).having(hot, 3)))
    for rows in (255, 256):
        yield Case("batch", small=False, **weighted(normal((rows, 4096), float32)))


def _literals(call: Arguments) -> Iterator[Case]:
    for width, value in ((64, 300), (4096, 8)):
        yield Case("half-overflow", **call(given(value, float16, (width,))), expect={"out": 1})
    yield Case("eps", **call(given(0, float32, (2, 16))), expect={"out": 0})
    yield Case("eps", **call(given(1e-3, float32, (2, 16))), expect={"out": 0.707107})
    first_row = [[0.447214, 1.341641], [np.nan, np.nan]]
    yield Case("column-stride", **call(given([[1, 3], [2, 4]]).laid(layouts.TRANSPOSED)), expect={"out": first_row})
    signs = np.resize([1, -1], (7, 1))
    yield Case("tails", **call(given(signs, float16, (7, 769))), expect={"out": signs})
    for shape in ((65536, 1, 4), (1, 65536, 4)):
        yield Case("grid", small=False, **call(given(2, float32, shape)), expect={"out": 1})
    yield Case("refusal", **call(given([[1, 2]])), round_normed=float16, raises=ValueError)


def _rms_norm_bound(problem: Problem) -> list[Bound]:
    return [_normed(problem, wide(problem["x"]))]


def _add_rms_norm_bound(problem: Problem) -> list[Bound]:
    _, summed = problem.exact()
    return [_normed(problem, summed), Bound.exactly(summed)]


def _normed(problem: Problem, x: HostArray) -> Bound:
    """Returns the bound of normalizing float64 `x` with the problem's weight and options."""
    eps, axis, weight, offset = (problem[name] for name in ("eps", "axis", "weight", "weight_offset"))
    y = RMS_NORM.reference(x, None, eps, axis, 0.0, None)
    total = np.sum(x * x, axis, keepdims=True)
    terms = np.where(is_whole(x) & (total <= LARGEST_WHOLE), 0, np.count_nonzero(x, axis, keepdims=True))
    # Beside the sum: 1/n and its product, eps and its addition. The root halves their relative error.
    under_root = roundings(terms + 4) + 2 * problem.tiny / (total / x.shape[axis] + eps)
    error = np.abs(y) * (under_root / 2 + ELEMENTARY + U) + np.where(x == 0, 0, problem.tiny)
    quotient = Bound.around(y, np.where(np.isfinite(total), error, np.nan))
    if weight is None:
        return quotient
    low, high = quotient.low, quotient.high
    if (dtype := problem["round_normed"]) is not None:
        # The two ends round to different neighbours only where a tie lies between them.
        y, low, high = (rounded(values, dtype) for values in (y, low, high))
    weight = wide(weight).reshape((-1,) + (1,) * (-1 - axis))
    factor = weight + offset
    error = np.abs(y) * (np.abs(weight) + abs(offset)) * roundings(3 if offset else 1)
    error = error + np.where(y == 0, 0, problem.tiny)
    low, high = low * factor, high * factor
    return Bound(y * factor, np.minimum(low, high) - error, np.maximum(low, high) + error)


def _conventions(problem: Problem, ours: list[Bound]) -> Alternatives:
    x = ours[1].exact if len(ours) > 1 else wide(problem["x"])
    if problem["weight"] is not None:
        if problem["round_normed"] is not None:
            yield "one rounding at the end, without round_normed", problem.but(round_normed=None)
        elif (dtype := problem["x"].dtype).itemsize == 2:
            description = f"rounding to {dtype} before the weight, as round_normed={dtype} does"
            yield description, problem.but(round_normed=dtype)
        offset = 0.0 if problem["weight_offset"] else 1.0
        yield f"weight_offset={offset:g}", problem.but(weight_offset=offset)
    if len(ours) > 1:
        unrounded = wide(problem["x"]) + wide(problem["residual"])
        yield "normalizing the sum before it is rounded", [_normed(problem, unrounded), ours[1]]
    squares, eps = np.mean(x * x, problem["axis"], keepdims=True), problem["eps"]
    outside = ours[0].exact * np.sqrt(squares + eps) / (np.sqrt(squares) + eps)
    yield "eps added outside the root", [ours[0].moved_to(outside), *ours[1:]]
    for other in (1e-5, 1e-6):
        yield f"eps={other:g}", problem.but(eps=other)


RMS_NORM_CHECKER = Checker(RMS_NORM, _rms_norm_cases, _rms_norm_bound, conventions=_conventions)
ADD_RMS_NORM_CHECKER = Checker(ADD_RMS_NORM, _add_rms_norm_cases, _add_rms_norm_bound, conventions=_conventions)
