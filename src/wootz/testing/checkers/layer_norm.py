"""Checks `layer_norm`."""

from collections.abc import Iterator

import numpy as np

from wootz.core.dtypes import STORAGE
from wootz.ops.formulas import wide
from wootz.ops.norm import LAYER_NORM
from wootz.testing import layouts
from wootz.testing.bounds import ELEMENTARY, Bound, U, roundings
from wootz.testing.cases.case import MIXES, Case, Input, given, normal, sweep
from wootz.testing.cases.rows import row_cases
from wootz.testing.checker import Checker
from wootz.testing.problem import Problem


def _affine(x: Input) -> dict[str, Input]:
    return {"x": x, "weight": normal(x.shape[-1:], x.dtype, 0.5, 1), "bias": normal(x.shape[-1:], x.dtype, 0.5)}


def _cases() -> Iterator[Case]:
    yield Case("basic", x=given([1, 3]), weight=given([1, 2]), bias=given([0, 1]), eps=0.0, expect={"out": [-1, 3]})
    yield from row_cases(_affine, ("x",), (960, 4096))
    for dtype in STORAGE:
        call = _affine(normal((3, 70), dtype))
        for absent in (["weight"], ["bias"], ["weight", "bias"]):
            yield Case("absent", **{name: value for name, value in call.items() if name not in absent})
        yield Case("eps", **call, eps=0.25)
        yield Case("large-mean", **_affine(normal((3, 24), dtype, 1, 300)))
    for layout, dtype, small in sweep(layouts.FOR_INPUTS):
        call = _affine(normal((3, 45), dtype))
        yield Case(
            "weight-strides", small=small, **call | {name: call[name].laid(layout) for name in ("weight", "bias")}
        )
    for dtype, other in MIXES:
        call = _affine(normal((3, 45), dtype))
        yield Case("types", **call | {"weight": call["weight"].typed(other)}, out_dtype=other)


def _bound(problem: Problem) -> list[Bound]:
    x, exact = wide(problem["x"]), problem.exact()
    weight = 1.0 if problem["weight"] is None else np.abs(wide(problem["weight"]))
    count, centered = x.shape[-1], x - x.mean(-1, keepdims=True)
    variance = np.mean(centered * centered, -1, keepdims=True) + problem["eps"]
    # A wrong mean shifts every element alike, and so adds only its square to the variance.
    shift = roundings(count + 1) * np.abs(x).mean(-1, keepdims=True) + problem.tiny
    under_root = (shift * shift + 2 * problem.tiny) / variance + roundings(count + 5)
    error = (np.abs(centered) * (under_root / 2 + ELEMENTARY + roundings(3)) + 2 * shift) / np.sqrt(variance)
    return [Bound.around(exact, error * weight + U * np.abs(exact) + problem.tiny * (weight + 1))]


LAYER_NORM_CHECKER = Checker(LAYER_NORM, _cases, _bound)
