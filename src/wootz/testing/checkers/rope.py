"""Checks `rope`."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from wootz.core.dtypes import STORAGE, float32, int32, int64
from wootz.ops.formulas import wide
from wootz.ops.rope import ROPE
from wootz.ops.rope_tables import rope_tables
from wootz.testing import layouts
from wootz.testing.bounds import Bound, roundings
from wootz.testing.cases.case import MIXES, Case, Input, blank, extreme_scales, given, indices, integers, normal, sweep
from wootz.testing.checker import Alternatives, Checker
from wootz.testing.problem import Problem

_PAIRINGS: tuple[dict[str, Any], ...] = ({}, {"interleaved": True})


def _call(x: Input, rotary_dim: int | None = None, context: int = 50) -> dict[str, Any]:
    """Arguments that put every token at a position of its own."""
    pairs = (x.shape[-1] if rotary_dim is None else rotary_dim) // 2

    def table(which: int) -> Input:
        return Input((context, pairs), float32, lambda _: rope_tables(2 * pairs, context)[which]).fixed()

    return {
        "x": x,
        "cos": table(0),
        "sin": table(1),
        "positions": integers(x.shape[:-2], int64, 0, context - 1),
    }


def _cases() -> Iterator[Case]:
    first = _call(given([[[1, 2, 3, 4]]])) | {"positions": indices([1])}
    yield Case("pairing", **first, expect={"out": [-1.984111, 1.959901, 2.462378, 4.0198]})
    yield Case("pairing", **first, interleaved=True, expect={"out": [-1.14264, 1.922076, 2.959851, 4.0298]})
    for pairing in _PAIRINGS:
        for pairs, dtype, small in sweep((1, 3, 4, 5, 7, 8, 9, 15, 16, 17, 23, 32, 33, 40, 64, 128, 300)):
            yield Case("widths", small=small, **_call(normal((3, 2, 2 * pairs), dtype)), **pairing)
        for (dim, rotary_dim), dtype, small in sweep([(7, 6), (80, 32), (64, 2), (128, 96)]):
            call = _call(normal((3, 2, dim), dtype), rotary_dim)
            yield Case("partial", small=small, **call, **pairing)
            yield Case("in-place", small=small, **call, **pairing, out="x")
        for layout, dtype, small in sweep(layouts.FOR_INPUTS):
            call = _call(normal((2, 3, 2, 38), dtype))
            yield Case("strides", small=small, **{k: v.laid(layout) for k, v in call.items()}, **pairing)
            if layout.writable:
                yield Case("out", small=small, **call, **pairing, out=blank((2, 3, 2, 38), dtype, layout))
        for dtype in STORAGE:
            fused = normal((3, 2, 4), dtype).laid(layouts.columns(16, 32))
            yield Case("fused-slice", **_call(fused), **pairing, out="x")
            for scale in extreme_scales(dtype):
                yield Case("magnitudes", **_call(normal((3, 2, 38), dtype, scale)), **pairing)
            spoiled = normal((4, 2, 38), dtype).having(np.s_[[1, 2], [0, 1], [37, 0]], [np.nan, np.inf])
            yield Case("non-finite", **_call(spoiled), **pairing)
    for shape, dtype, small in sweep([(2, 5), (5,), (2, 1), ()]):
        call = _call(normal((2, 5, 3, 16), dtype)) | {"positions": integers(shape, int32, 1, 49)}
        yield Case("per-token", small=small, **call)
    for dtype in STORAGE:
        yield Case("ranks", **_call(normal((3, 16), dtype)))
        yield Case("empty", **_call(normal((0, 3, 16), dtype)))
    for dtype, other in MIXES:
        call = _call(normal((3, 2, 38), dtype))
        tables = {name: Input(call[name].shape, other, call[name].values) for name in ("cos", "sin")}
        yield Case("types", **call | tables)
        yield Case("types", **call, out=blank((3, 2, 38), other))
    far = _call(normal((3, 2, 16), float32).laid(layouts.FAR))
    yield Case("offsets", **far)
    yield Case("offsets", **far, out="x")
    yield Case("grid", small=False, **_call(normal((65536, 1, 4), float32)))
    yield Case("long-context", small=False, **_call(normal((16, 2, 8), float32), context=131072))
    for shape, dtype, _ in sweep([(1, 15, 64), (128, 15, 64), (1, 32, 128), (16, 32, 128)]):
        yield Case("model", small=False, **_call(normal(shape, dtype), context=2048))


def _bound(problem: Problem) -> list[Bound]:
    x, cos, sin = (np.abs(wide(problem[name])) for name in ("x", "cos", "sin"))
    # For each channel, one of the two directions adds its two products and the other subtracts them.
    terms = np.maximum(*(problem.but(x=x, cos=cos, sin=turn).exact() for turn in (sin, -sin)))
    error = roundings(2) * terms + 2 * problem.tiny
    error[..., 2 * cos.shape[1] :] = 0
    return [Bound.around(problem.exact(), error)]


def _conventions(problem: Problem, ours: list[Bound]) -> Alternatives:
    pairing = "half-split pairs, interleaved=False" if problem["interleaved"] else "interleaved pairs, interleaved=True"
    yield pairing, problem.but(interleaved=not problem["interleaved"])
    yield "rotating the other way", problem.but(sin=-problem["sin"])


ROPE_CHECKER = Checker(ROPE, _cases, _bound, conventions=_conventions)
