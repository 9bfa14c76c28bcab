"""Cases that every op on rows or elements gets: shapes, memory layouts and magnitudes."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from wootz.core.dtypes import STORAGE, bfloat16, float16, float32
from wootz.testing import layouts
from wootz.testing.cases.case import MIXES, WIDTHS, Case, Input, blank, extreme_scales, normal, outliers, sweep

Arguments = Callable[[Input], dict[str, Any]]  # a call's arguments, given its first array

# Shapes and axes at which a kernel can put adjacent columns in its lanes: with tails, several tiles, and long sums.
COLUMNS = [((70, 19), 0), ((2, 3, 147), 1), ((2, 37, 3, 16), 1), ((1, 32), 0), ((4200, 9), 0)]


def row_cases(call: Arguments, in_place: Sequence[str], model_widths: Sequence[int]) -> Iterator[Case]:
    yield from _shapes(call, model_widths)
    yield from _memory(call, in_place)
    yield from _values(call)


def _shapes(call: Arguments, model_widths: Sequence[int]) -> Iterator[Case]:
    for width, dtype, small in sweep(WIDTHS):
        yield Case("widths", small=small, **call(normal((3, width), dtype, 2)))
    for shape, dtype, small in sweep([(37,), (2, 3, 37), (2, 1, 3, 20), (2, 3, 2, 2, 9), (5, 4099)]):
        yield Case("ranks", small=small, **call(normal(shape, dtype, 2)))
    for dtype in STORAGE:
        yield Case("empty", **call(normal((0, 24), dtype)))
        yield Case("empty", small=False, **call(normal((2, 0, 24), dtype)))
    for shape in ((65536, 1, 4), (1, 65536, 4)):
        yield Case("grid", small=False, **call(normal(shape, float32)))
    for width, dtype, _ in sweep(model_widths):
        for rows in (1, 16) if width < 20000 else (1,):
            yield Case("model", small=False, **call(normal((rows, width), dtype, 2)))
    yield Case("model", small=False, **call(normal((512, 960), bfloat16, 2)))
    yield Case("batch", **call(normal((67, 600), float32, 2)))


def _memory(call: Arguments, in_place: Sequence[str]) -> Iterator[Case]:
    for layout, dtype, small in sweep(layouts.FOR_INPUTS):
        yield Case("strides", small=small, **call(normal((2, 3, 37), dtype).laid(layout)))
    for layout, dtype, small in sweep(layouts.FOR_OUTPUTS):
        yield Case("out", small=small, **call(normal((2, 3, 37), dtype)), out=blank((2, 3, 37), dtype, layout))
    for dtype in STORAGE:
        equal_rows = Input((4, 37), dtype, normal((37,), dtype).values, layouts.BROADCAST)
        yield Case("strides", **call(equal_rows))
        for name in in_place:
            yield Case("in-place", **call(normal((5, 83), dtype)), out=name)
            yield Case("in-place", small=False, **call(normal((5, 83), dtype).laid(layouts.STEPPED)), out=name)
        yield Case("fused-slice", **call(normal((3, 8), dtype).laid(layouts.columns(16, 32))), out=in_place[0])
    for dtype, other in MIXES:
        yield Case("out-type", **call(normal((3, 45), dtype)), out=blank((3, 45), other))
    for dtype in (float32, float16):
        far = normal((3, 40), dtype).laid(layouts.FAR)
        yield Case("offsets", **call(far))
        yield Case("offsets", small=False, **call(far), out=blank((3, 40), dtype, layouts.FAR))


def _values(call: Arguments) -> Iterator[Case]:
    for dtype in STORAGE:
        yield Case("outliers", **call(outliers((4, 520), dtype)))
        for scale in (*extreme_scales(dtype), 1e-3, 30):
            yield Case("magnitudes", **call(normal((4, 70), dtype, scale)))
        yield Case("zeros", **call(normal((3, 70), dtype).having(1, 0)))
        spoiled = normal((6, 37), dtype).having(np.s_[[1, 2, 4], [0, 36, 20]], [np.nan, np.nan, np.inf])
        yield Case("non-finite", **call(spoiled))
