"""Cases that every recurrent op gets: ways to lay out sequences, memory layouts, types and bad indices."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from wootz.core.dtypes import STORAGE, DType, float16, float32, int32
from wootz.testing import layouts
from wootz.testing.cases.case import MIXES, Case, Input, blank, given, indices, normal, sweep

Arguments = Callable[[int, int, DType], dict[str, Input]]  # a call's arrays, given its tokens, slots and type
BATCH = {"q_lens": indices([3, 0, 1, 5], int32), "slots": indices([4, 1, 0, 2], int32)}  # for 10 rows and 5 slots


def state(*shape: int) -> Input:
    return normal(shape, float32).fixed()


def one_sequence(tokens: int) -> dict[str, Input]:
    return {"q_lens": indices([tokens])}


def sequence_cases(call: Arguments, like: str) -> Iterator[Case]:
    """Yields the cases. The output has the shape and the type of the input `like`."""
    for dtype in STORAGE:
        yield Case("decode", **call(3, 3, dtype))
        yield Case("decode", **call(4, 5, dtype), slots=indices([2, 4, 0]))
        yield Case("batch", **call(10, 5, dtype), **BATCH)
        yield Case("batch", **call(7, 3, dtype), q_lens=indices([2, 5]))
        fresh = call(6, 1, dtype)
        yield Case("fresh", **fresh | {"state": given(0, float32, fresh["state"].shape).fixed()}, **one_sequence(6))
        yield Case("empty", **call(0, 2, dtype))
        yield Case("empty", **call(2, 2, dtype), q_lens=indices([0, 0]))
        spoiled = call(10, 5, dtype)
        yield Case("non-finite", **spoiled | {like: spoiled[like].having(np.s_[[1, 9]], np.nan)}, **BATCH)
        yield Case("non-finite", **spoiled | {"state": spoiled["state"].having(np.s_[[0, 1, 3]], np.nan)}, **BATCH)
    for tokens, dtype, small in sweep((2, 63, 64, 65, 130)):
        yield Case("lengths", small=small, **call(tokens, 1, dtype), **one_sequence(tokens))
    for layout, dtype, small in sweep(layouts.FOR_INPUTS):
        arrays: dict[str, Any] = call(10, 5, dtype) | BATCH
        kept = {} if layout.writable else {"state": arrays["state"]}
        yield Case("strides", small=small, **{name: array.laid(layout) for name, array in arrays.items()} | kept)
        if layout.writable:
            yield Case("out", small=small, **arrays, out=blank(arrays[like].shape, dtype, layout))
    for dtype, other in MIXES:
        arrays = call(10, 5, dtype) | BATCH
        yield Case("types", **arrays | {like: arrays[like].typed(other)})
    arrays = call(3, 3, float32)
    yield Case("offsets", **arrays | {name: arrays[name].laid(layouts.FAR) for name in (like, "state")})
    for wrong in ({"slots": [1, 2, 1]}, {"slots": [0, 3]}, {"slots": [-1]}, {"q_lens": [2, 2]}, {"q_lens": [1, -1]}):
        yield Case("refusal", **arrays, **{name: indices(values) for name, values in wrong.items()}, raises=ValueError)
    yield Case("refusal", **arrays | {"state": arrays["state"].typed(float16)}, raises=TypeError)
