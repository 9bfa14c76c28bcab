"""Bounds of the ops that work on one element or one row at a time."""

import numpy as np

from wootz.core.arrays import HostArray
from wootz.ops.formulas import rounded, wide
from wootz.ops.norm import RMS_NORM
from wootz.testing.bounds.interval import (
    ELEMENTARY,
    EXP_FLOOR,
    LARGEST_WHOLE,
    Bound,
    U,
    exp_error,
    is_whole,
    roundings,
)
from wootz.testing.problem import TINY, Problem


def rms_norm(problem: Problem) -> list[Bound]:
    return [normed(problem, wide(problem["x"]))]


def add_rms_norm(problem: Problem) -> list[Bound]:
    _, summed = problem.exact()
    return [normed(problem, summed), Bound.exactly(summed)]


def normed(problem: Problem, x: HostArray) -> Bound:
    """The bound of normalizing float64 `x` with the problem's weight and options."""
    eps, axis, weight, offset = (problem[name] for name in ("eps", "axis", "weight", "weight_offset"))
    y = RMS_NORM.reference(x, None, eps, axis, 0.0, None)
    total = np.sum(x * x, axis, keepdims=True)
    terms = np.where(is_whole(x) & (total <= LARGEST_WHOLE), 0, np.count_nonzero(x, axis, keepdims=True))
    # Beside the sum: 1/n and its product, eps and its addition. The root halves their relative error.
    under_root = roundings(terms + 4) + 2 * problem.tiny / (total / x.shape[axis] + eps)
    error = np.abs(y) * (under_root / 2 + ELEMENTARY + U) + problem.tiny * (x != 0)
    quotient = Bound.around(y, np.where(np.isfinite(total), error, np.nan))
    if weight is None:
        return quotient
    low, high = quotient.low, quotient.high
    if (dtype := problem["round_normed"]) is not None:
        # The two ends round to different neighbours only where a tie lies between them.
        y, low, high = (rounded(values, dtype) for values in (y, low, high))
    weight = wide(weight).reshape((-1,) + (1,) * (-1 - axis))
    factor = weight + offset
    error = np.abs(y) * (np.abs(weight) + abs(offset)) * roundings(3 if offset else 1) + problem.tiny * (y != 0)
    low, high = low * factor, high * factor
    return Bound(y * factor, np.minimum(low, high) - error, np.maximum(low, high) + error)


def silu(problem: Problem) -> list[Bound]:
    x, up = _gate_and_up(problem)
    exact = problem.exact()
    # An error in exp(-x) reaches 1 + exp(-x) in proportion to its share of that sum.
    relative = exp_error(x) / (1 + np.exp(x)) + roundings(5)
    underflow = np.minimum(np.abs(x), 128) * EXP_FLOOR * (x < -80) + problem.tiny
    return [Bound.around(exact, np.abs(exact) * relative + underflow * up + problem.tiny)]


def gelu(problem: Problem) -> list[Bound]:
    x, up = _gate_and_up(problem)
    exact = problem.exact()
    # 1 + tanh and 1 + erf cancel for negative x, so their error is relative to the 1. By -8 both are 0.
    cancelling = (ELEMENTARY + roundings(4)) * np.minimum(np.abs(x), 8) / 2
    return [
        Bound.around(
            exact, np.abs(exact) * (ELEMENTARY + roundings(4)) + (cancelling + problem.tiny) * up + problem.tiny
        )
    ]


def _gate_and_up(problem: Problem) -> tuple[HostArray, HostArray | float]:
    """The activation's argument, and the size of what multiplies its value."""
    if "gate" in problem.arguments:
        return wide(problem["gate"]), np.abs(wide(problem["up"]))
    return wide(problem["x"]), 1.0


def softcap(problem: Problem) -> list[Bound]:
    exact = problem.exact()
    return [Bound.around(exact, np.abs(exact) * (ELEMENTARY + roundings(5)) + (problem["cap"] + 1) * problem.tiny)]


def softmax(problem: Problem) -> list[Bound]:
    exact = problem.exact()
    _, of_terms, of_sum = _exponentials(wide(problem["x"]), problem["axis"])
    underflow = EXP_FLOOR * (problem["x"] != -np.inf)
    return [Bound.around(exact, exact * (of_terms + of_sum + roundings(2)) + underflow)]


def log_softmax(problem: Problem) -> list[Bound]:
    exact, x = problem.exact(), wide(problem["x"])
    total, _, of_sum = _exponentials(x, problem["axis"])
    terms = np.abs(x) + np.abs(x.max(problem["axis"], keepdims=True)) + np.log(total)
    error = of_sum + ELEMENTARY * np.log(total) + roundings(2) * terms
    return [Bound.around(exact, np.where(exact == -np.inf, 0, error))]


def _exponentials(x: HostArray, axis: int) -> tuple[HostArray, HostArray, HostArray]:
    """The sum of `exp(x - max)`, and the relative errors of its terms and of itself."""
    shifted = x - x.max(axis, keepdims=True)
    terms, of_terms = np.exp(shifted), exp_error(shifted)
    total = terms.sum(axis, keepdims=True)
    is_count = ((x == 0) | (x == -np.inf)).all(axis, keepdims=True)  # of ones, which add up exactly
    # A running maximum costs a second rounding per term.
    steps = np.where(is_count, 0, 2 * np.count_nonzero(terms > TINY, axis, keepdims=True))
    return total, of_terms, (terms * of_terms).sum(axis, keepdims=True) / total + roundings(steps)


def rope(problem: Problem) -> list[Bound]:
    x, cos, sin = (np.abs(wide(problem[name])) for name in ("x", "cos", "sin"))
    # For each channel, one of the two directions adds its two products and the other subtracts them.
    terms = np.maximum(*(problem.but(x=x, cos=cos, sin=turn).exact() for turn in (sin, -sin)))
    error = roundings(2) * terms + 2 * problem.tiny
    error[..., 2 * cos.shape[1] :] = 0
    return [Bound.around(problem.exact(), error)]
