"""Checks `expert_linear`, by the bound of `linear` for each expert, and `weighted_sum`."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from wootz.core.dtypes import STORAGE, bfloat16, float32, int32, int64
from wootz.core.spec import Shape, Spec
from wootz.core.weight import Packed, shaped, unpacked
from wootz.ops.experts import ELSEWHERE, EXPERT_LINEAR, WEIGHTED_SUM
from wootz.ops.formulas import wide
from wootz.ops.linear import LINEAR
from wootz.ops.weights import Weight
from wootz.testing import layouts
from wootz.testing.bounds import Bound, roundings
from wootz.testing.cases.case import MIXES, WIDTHS, Case, Input, blank, given, indices, integers, normal, sweep
from wootz.testing.cases.weights import coded, packed, quantized
from wootz.testing.checker import Checker
from wootz.testing.checkers.linear import linear_bound
from wootz.testing.matrices import rows_of
from wootz.testing.problem import Problem

# The rows that each expert gets: every height of a tile, and more than one band.
_LOADS = (0, 1, 2, 3, 4, 5, 8, 9, 13, 25)
_CROWDED = (400, 0, 1, 199)


def _stack(format: str, shape: Shape) -> Input:
    flat = coded(format, (shape[0] * shape[1], shape[2]))

    def make(rng: np.random.Generator) -> Weight:
        matrix = flat.make(rng)
        return Weight(*shaped(shape, matrix._layout, matrix._data))

    return replace(flat, shape=shape, values=make)


def _with_loads(loads: tuple[int, ...], top_k: int) -> Input:
    """Ids in any order, of which each expert has so many."""
    ids = np.repeat(range(len(loads)), loads)
    return Input((len(ids) // top_k, top_k), int32, lambda rng: rng.permutation(ids).reshape(-1, top_k))


def _expert_cases() -> Iterator[Case]:
    weight, ids = given([[[1, 0]], [[0, 1]], [[1, 1]]]), indices([[2, 0], [1, -1]])
    yield Case("basic", x=given([[1, 2], [3, 4]]), weight=weight, ids=ids, expect={"out": [[[3], [1]], [[4], [0]]]})
    for bad in (3, -2):
        yield Case("invalid", x=given([[1, 2]]), weight=weight, ids=indices([[0, bad]]), raises=ValueError)
    for (t, k, e, n, width), dtype, small in sweep([(1, 1, 1, 1, 1), (1, 4, 9, 33, 70), (7, 2, 3, 64, 31)]):
        weight, ids = normal((e, n, width), dtype), integers((t, k), int64, ELSEWHERE, e - 1)
        yield Case("shared", small=small, x=normal((t, width), dtype), weight=weight, ids=ids)
        bias = normal((e, n), dtype, 10)
        yield Case("own-rows", small=small, x=normal((t, k, width), dtype), weight=weight, ids=ids, bias=bias)
    weight, ids = normal((4, 19, 45), float32), integers((5, 3), int32, 0, 3)
    for layout in layouts.FOR_INPUTS:
        x, bias = normal((5, 3, 45), float32).laid(layout), normal((4, 19), float32).laid(layout)
        yield Case("strides", x=x, weight=weight.laid(layout), ids=ids.laid(layout), bias=bias)
    for layout in layouts.FOR_OUTPUTS:
        yield Case("out", x=normal((5, 45), float32), weight=weight, ids=ids, out=blank((5, 3, 19), float32, layout))
    for dtype, other in MIXES:
        yield Case("types", x=normal((5, 45), dtype), weight=weight, ids=ids, out_dtype=other)
    yield Case("empty", x=normal((0, 45), float32), weight=weight, ids=integers((0, 3), int32, 0, 3))
    spoiled = normal((5, 45), float32).having(np.s_[[1, 3], [0, 44]], [np.nan, np.inf])
    yield Case("non-finite", x=spoiled, weight=weight, ids=integers((5, 3), int32, ELSEWHERE, 3))
    yield Case("unchosen", x=normal((5, 45), float32), weight=weight.having(0, np.nan), ids=ids.then(np.ones_like))
    yield from _weight_cases()


def _weight_cases() -> Iterator[Case]:
    """With 64 rows, experts start at a panel. With 5 and 45, they share panels."""
    for rows in (5, 45, 64):
        for loads, top_k in ((_LOADS, 2), (_CROWDED, 3)):
            shape, ids, small = (len(loads), rows, 256), _with_loads(loads, top_k), loads == _LOADS
            for weight, mode in (
                (_stack("Q4_K", shape), "mxint8"),
                (quantized(normal(shape, float32), "q8_0"), "exact"),
                (packed(normal(shape, bfloat16)), "exact"),
            ):
                x, bias = normal((ids.shape[0], 256), float32), normal(shape[:2], float32)
                yield Case("loads", small=small, x=x, weight=weight, ids=ids, bias=bias, activations=mode)
        ids, weight = integers((1, 6), int32, ELSEWHERE, 3), _stack("MXFP4", (4, rows, 96))
        yield Case("one-token", x=normal((1, 6, 96), float32), weight=weight, ids=ids, activations="int8")
    for tokens in (1, 40):
        x, ids = normal((tokens, 8, 2048), float32), integers((tokens, 8), int32, 0, 15)
        yield Case("model", small=False, x=x, weight=_stack("Q4_K", (16, 288, 2048)), ids=ids, activations="mxint8")


def _expert_bound(problem: Problem) -> list[Bound]:
    x, weight, ids, bias = (problem[name] for name in ("x", "weight", "ids", "bias"))
    matrices, height = unpacked(weight), weight.shape[1]
    rows = np.broadcast_to(x if x.ndim == 3 else x[:, None], (*ids.shape, x.shape[-1]))
    exact, low, high = np.zeros((3, *ids.shape, height))
    for expert in np.unique(ids[ids != ELSEWHERE]):
        own = ids == expert
        part = np.s_[expert * height : (expert + 1) * height] if isinstance(weight, Packed) else expert
        arguments = {"x": rows[own], "weight": rows_of(matrices, part), "bias": None if bias is None else bias[expert]}
        outputs = {"out": Spec.dense((int(own.sum()), height), float32, 0)}
        [bound] = linear_bound(
            Problem(LINEAR, arguments | {"activations": problem["activations"]}, outputs, problem.tiny)
        )
        exact[own], low[own], high[own] = bound.exact, bound.low, bound.high
    return [Bound(exact, low, high)]


def _sum_cases() -> Iterator[Case]:
    yield Case("basic", x=given([[[1, 2], [10, 20]]]), weights=given([[2, 0.5]]), expect={"out": [[7, 14]]})
    for width, dtype, small in sweep(WIDTHS):
        yield Case("widths", small=small, x=normal((3, 4, width), dtype), weights=normal((3, 4), dtype))
    x, weights = normal((3, 4, 45), float32), normal((3, 4), float32)
    for layout in layouts.FOR_INPUTS:
        yield Case("strides", x=x.laid(layout), weights=weights.laid(layout))
    for layout in layouts.FOR_OUTPUTS:
        yield Case("out", x=x, weights=weights, out=blank((3, 45), float32, layout))
    for dtype, other in MIXES:
        yield Case("types", x=x.typed(dtype), weights=weights, out_dtype=other)
    for tokens, count in ((0, 4), (3, 0)):
        yield Case("empty", x=normal((tokens, count, 45), float32), weights=normal((tokens, count), float32))
    yield Case("non-finite", x=x.having((1, 2, 44), np.inf), weights=weights.having((2, 3), np.nan))
    for dtype in STORAGE:
        yield Case("model", small=False, x=normal((70, 8, 2048), dtype), weights=normal((70, 8), dtype))


def _sum_bound(problem: Problem) -> list[Bound]:
    terms = np.abs(wide(problem["x"]) * wide(problem["weights"])[..., None])
    return [Bound.around(problem.exact(), roundings(terms.shape[1]) * terms.sum(1) + terms.shape[1] * problem.tiny)]


EXPERT_LINEAR_CHECKER = Checker(EXPERT_LINEAR, _expert_cases, _expert_bound)
WEIGHTED_SUM_CHECKER = Checker(WEIGHTED_SUM, _sum_cases, _sum_bound)
