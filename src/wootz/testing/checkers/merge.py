"""Checks `merge_attention`."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from wootz.core.dtypes import STORAGE, DType, float32
from wootz.core.spec import Shape
from wootz.ops.formulas import wide
from wootz.ops.merge import MERGE_ATTENTION
from wootz.testing import layouts
from wootz.testing.bounds import ELEMENTARY, EXP_FLOOR, Bound, exp_error, roundings
from wootz.testing.cases.case import MIXES, Case, blank, extreme_scales, given, normal, sweep
from wootz.testing.checker import Alternatives, Checker
from wootz.testing.checkers.attention import DIMS
from wootz.testing.problem import Problem


def _call(shape: Shape, dtype: DType, spread: float = 2.0, mean: float = 0.0) -> dict[str, Any]:
    out, lse = normal(shape, dtype), normal(shape[:-1], float32, spread, mean).fixed()
    return {"out_a": out, "lse_a": lse, "out_b": out, "lse_b": lse}


def _cases() -> Iterator[Case]:
    first = {"out_a": given([[4], [np.nan], [5], [np.nan]]), "lse_a": given([0, -np.inf, 2, -np.inf])}
    second = {"out_b": given([[8], [7], [np.inf], [1]]), "lse_b": given([np.log(3), 1, -np.inf, -np.inf])}
    yield Case("basic", **first, **second, expect={"out": [[7], [7], [5], [0]], "lse": [np.log(4), 1, 2, -np.inf]})
    yield Case("refusal", **_call((3, 4), float32) | {"lse_b": normal((4,), float32)}, raises=ValueError)
    for dim, dtype, small in sweep(DIMS):
        yield Case("widths", small=small, **_call((3, 2, dim), dtype))
    for layout, dtype, small in sweep(layouts.FOR_INPUTS):
        call = _call((3, 2, 19), dtype)
        yield Case("strides", small=small, **{name: value.laid(layout) for name, value in call.items()})
        if layout.writable:
            lse = blank((3, 2), float32, layout).fixed()
            yield Case("out", small=small, **call, out=blank((3, 2, 19), dtype, layout), lse=lse)
    for dtype, other in MIXES:
        yield Case("types", **_call((5, 19), dtype) | {"out_b": normal((5, 19), other), "lse_b": normal((5,), other)})
    for dtype in STORAGE:
        call = _call((40, 16), dtype)
        yield Case("in-place", **call, out="out_a", lse="lse_b")
        yield Case("empty", **_call((0, 2, 16), dtype))
        yield Case("one-row", **_call((16,), dtype))
        yield Case("large-scores", **_call((40, 16), dtype, spread=80))
        for mean in (-3000, 3000):
            yield Case("large-scores", **_call((40, 16), dtype, mean=mean))
        for scale in extreme_scales(dtype):
            yield Case("magnitudes", **call | {"out_a": normal((40, 16), dtype, scale)})
        spoiled = {"lse_a": call["lse_a"].having(1, np.nan), "lse_b": call["lse_b"].having(2, np.nan)}
        yield Case("non-finite", **call | spoiled | {"out_b": call["out_b"].having(np.s_[3, 5], np.nan)})
        yield Case("model", small=False, **_call((64, 32, 128), dtype))


def _bound(problem: Problem) -> list[Bound]:
    out, lse = problem.exact()
    logs, outs = (np.stack([wide(problem[f"{name}_{side}"]) for side in "ab"]) for name in ("lse", "out"))
    is_empty, top = logs == -np.inf, logs.max(0)
    # A weight is an exp over the sum of two. The result then takes a product and an addition.
    of_weights = np.where(is_empty, 0, np.exp(logs - lse) * (exp_error(logs - top) + roundings(4)) + EXP_FLOOR)
    through_terms = (of_weights[..., None] * np.where(is_empty[..., None], 0, np.abs(outs))).sum(0)
    of_out = through_terms + of_weights.sum(0)[..., None] * np.abs(out) + 2 * problem.tiny
    of_lse = of_weights.sum(0) + ELEMENTARY * np.log(2) + roundings(2) * np.abs(lse)
    return [Bound.around(out, of_out), Bound.around(lse, np.where(is_empty.all(0), 0, of_lse))]


def _conventions(problem: Problem, ours: list[Bound]) -> Alternatives:
    out, lse = _bound(problem.but(**{name: wide(problem[name]) * np.log(2) for name in ("lse_a", "lse_b")}))
    yield "logarithms to base 2", [out, lse.moved_to(lse.exact / np.log(2))]


MERGE_ATTENTION_CHECKER = Checker(MERGE_ATTENTION, _cases, _bound, conventions=_conventions)
