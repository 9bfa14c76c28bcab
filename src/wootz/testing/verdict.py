"""Compares a kernel's outputs with what the problem allows."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import ml_dtypes
import numpy as np

from wootz.core.arrays import HostArray
from wootz.core.dtypes import INDICES
from wootz.ops.formulas import wide
from wootz.testing import flushing
from wootz.testing.bounds import Bound, last_place, stored
from wootz.testing.checker import checker_of
from wootz.testing.problem import Outputs, Problem


class Verdict(NamedTuple):
    fault: str | None = None
    elements: int = 0  # how many were compared
    nmse: float | None = None  # the squared error over the squared float64 result
    ulps: float | None = None  # the worst error, in units of the output type's last place


def judge(problem: Problem, outputs: Outputs, *, shared_generator: bool = True, may_flush: bool = False) -> Verdict:
    for name, spec in problem.outputs.items():
        got = outputs[name]
        if got.shape != spec.shape:
            return Verdict(f"{name} needs shape {spec.shape}, got {got.shape}")
        if got.dtype != spec.dtype:
            return Verdict(f"{name} needs type {spec.dtype}, got {got.dtype}")
    elements = sum(output.size for output in outputs.values())
    if not elements:
        return Verdict()
    checker = checker_of(problem.op)
    with np.errstate(all="ignore"):
        if checker.find_fault is not None:
            return Verdict(checker.find_fault(problem, outputs, shared_generator=shared_generator), elements)
        assert checker.bound is not None  # a Checker has one or the other
        bounds = checker.bound(problem)
        if may_flush and not fits([outputs[name] for name in problem.outputs], bounds):
            bounds = flushing.bounds(checker.bound, problem)
        named = list(zip(problem.outputs, bounds, strict=True))
        faults = [fault for name, bound in named if (fault := _find_fault(name, outputs[name], bound))]
        errors = [_errors(outputs[name], bound) for name, bound in named if outputs[name].dtype.kind != "i"]
    nmse, ulps = map(max, zip(*errors, strict=True)) if errors else (None, None)
    return Verdict("; ".join(faults) or None, elements, nmse, ulps)


def fits(outputs: Sequence[HostArray], bounds: Sequence[Bound]) -> bool:
    return all(within(output, bound).all() for output, bound in zip(outputs, bounds, strict=True))


def within(got: HostArray, bound: Bound) -> HostArray:
    if got.dtype in INDICES:
        return np.asarray(got == bound.exact)
    values, low = wide(got), wide(stored(bound.low, got.dtype))
    if bound.bitwise:
        return np.where(np.isnan(low), np.isnan(values), values.view(np.int64) == low.view(np.int64))
    inside = (low <= values) & (values <= wide(stored(bound.high, got.dtype)))
    is_open = np.isnan(low)
    return inside | (is_open & (np.isfinite(bound.exact) | ~np.isfinite(values))) if is_open.any() else inside


def _find_fault(name: str, got: HostArray, bound: Bound) -> str | None:
    wrong = ~within(got, bound)
    if not wrong.any():
        return None
    index = tuple(map(int, np.unravel_index(wrong.argmax(), wrong.shape)))
    tally = f"({np.count_nonzero(wrong)} of {wrong.size} elements are wrong)"
    if got.dtype in INDICES:
        return f"{name}{list(index)} is {got[index]}, expected exactly {bound.exact[index]} {tally}"
    low, high = (float(stored(end[index], got.dtype)) for end in (bound.low, bound.high))
    allowed = f"bound [{low:.9g}, {high:.9g}]"
    if math.isnan(low):
        allowed = "bound: NaN" if bound.bitwise else "bound: not finite"
    values = f"{float(got[index]):.9g}, expected {bound.exact[index]:.9g}"
    return f"{name}{list(index)} is {values}, {allowed} {tally}"


def _errors(got: HostArray, bound: Bound) -> tuple[float, float]:
    """The normalized mean squared error and the worst error in last places, over the finite elements."""
    exact = np.ravel(bound.exact)
    error = np.abs(wide(got).ravel() - exact)
    if not (finite := np.isfinite(error)).all():
        exact, error = exact[finite], error[finite]
    if not error.any():
        return 0.0, 0.0
    ulps = float((error / last_place(exact, got.dtype)).max())
    # Underflow is the output type's doing, and would drown the figure.
    error[(np.abs(exact) < float(ml_dtypes.finfo(got.dtype).smallest_normal)) & (exact != 0)] = 0
    return float(error @ error / (exact @ exact)) if error.any() else 0.0, ulps
