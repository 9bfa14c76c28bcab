"""Cases of `rms_norm` and `add_rms_norm`."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from wootz.core.dtypes import STORAGE, bfloat16, float16, float32
from wootz.testing import layouts
from wootz.testing.cases.case import MIXES, Case, Input, blank, given, integers, normal, sweep
from wootz.testing.cases.rows import Arguments, row_cases

_VARIANTS = [
    *(((2, 2), 1), ((2, 7), 0), ((2, 124), 1), ((1026, 7), 0), ((6, 9), 1), ((8, 5), 0), ((2, 1200), 1)),
    *(((1,), 0), ((1024,), 0), ((3, 1, 4), 1), ((2, 1024, 3), 1), ((2, 3, 17, 2), 2), ((5, 2, 2, 3, 2), 0)),
    ((2, 2, 2, 2, 300), 4),
]


def rms_norm() -> Iterator[Case]:
    yield from _shared(lambda x: {"x": x}, ("x",))
    yield from _literals(lambda x: {"x": x})


def add_rms_norm() -> Iterator[Case]:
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
