"""Bounds dense and paged attention alike, which differ only in where a sequence's keys lie."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from wootz.core.arrays import HostArray
from wootz.ops import formulas
from wootz.ops.formulas import wide
from wootz.testing.bounds import ELEMENTARY, EXP_FLOOR, Bound, exp_error, roundings
from wootz.testing.problem import Problem

_SCORES = 1 << 16  # at a time, so that memory does not grow with Tq * Tk


class Attended(NamedTuple):
    """What one sequence attends to."""

    rows: Any  # its index into q and the outputs
    k: HostArray  # [Tk, Hkv, D], the valid keys only
    v: HostArray
    mask: HostArray | None  # [Hq, Tq, >= Tk]


class _Logits(NamedTuple):
    """The arguments `[n, Tk]` of some queries' softmaxes. A sink is one more column."""

    values: HostArray
    errors: HostArray
    visible: HostArray


def bound_over(problem: Problem, sequences: Iterator[Attended]) -> list[Bound]:
    out, lse = problem.exact()
    of_out, of_lse = np.zeros(out.shape), np.zeros(lse.shape)
    for rows, k, v, mask in sequences:
        q = wide(problem["q"][rows])
        queries, heads, _ = q.shape
        group, step = heads // k.shape[1], max(1, _SCORES // max(1, len(k)))
        for kv_head in range(k.shape[1]):
            keys, values = wide(k[:, kv_head]), np.abs(wide(v[:, kv_head]))
            # Where a non-finite key or value is visible, the exact result shows it.
            keys, values = (np.where(np.isfinite(array), array, 0) for array in (keys, values))
            tokens, members = np.divmod(np.arange(queries * group), group)
            for first in range(0, len(tokens) if len(k) or problem["sinks"] is not None else 0, step):
                t, h = tokens[first : first + step], members[first : first + step] + kv_head * group
                visible = _visible(problem, len(k) - queries + t, len(k))
                visible = visible if mask is None else visible & mask[h, t, : len(k)]
                logits = _logits(problem, q[t, h], keys, visible, h)
                of_out[rows][t, h], of_lse[rows][t, h] = _errors(problem, logits, values, out[rows][t, h])
    bounds = {"out": Bound.around(out, of_out), "lse": Bound.around(lse, of_lse)}
    return [bounds[name] for name in problem.outputs]


def _visible(problem: Problem, positions: HostArray, keys: int) -> HostArray:
    age = positions[:, None] - np.arange(keys)
    if not problem["causal"]:
        return np.ones(age.shape, bool)
    return (age >= 0) & (age < (problem["window"] or keys))


def _dequantizing(problem: Problem, scales: str) -> int:
    """Counts the roundings that reading a cache takes: one for the product of a code and its scale."""
    return 0 if problem.arguments.get(scales) is None else 1


def _logits(problem: Problem, q: HostArray, k: HostArray, visible: HostArray, heads: HostArray) -> _Logits:
    dim, cap = q.shape[1], problem["softcap"]
    scale = dim**-0.5 if problem["scale"] is None else problem["scale"]
    scores = q * scale @ k.T
    errors = roundings(dim + 4 + _dequantizing(problem, "k_scales")) * np.abs(q * scale) @ np.abs(k).T
    if cap is not None:
        scores = formulas.softcap(scores, cap)
        errors += np.abs(scores) * (ELEMENTARY + roundings(5))
    if problem["sinks"] is None:
        return _Logits(scores, errors, visible)
    sinks = wide(problem["sinks"])[heads, None]
    of_sinks = roundings(2) * np.where(np.isfinite(sinks), np.abs(sinks), 0)  # a kernel may work in powers of 2
    return _Logits(np.hstack([scores, sinks]), np.hstack([errors, of_sinks]), np.hstack([visible, sinks != -np.inf]))


def _errors(problem: Problem, logits: _Logits, sizes: HostArray, exact: HostArray) -> tuple[HostArray, HostArray]:
    """Returns the errors of `out` and `lse` for queries of one KV head, whose values have the magnitudes `sizes`."""
    scores, of_scores, visible = np.where(logits.visible, logits.values, -np.inf), logits.errors, logits.visible
    top = scores.max(1, keepdims=True)
    shifted = scores - top
    p = np.exp(shifted)
    p /= p.sum(1, keepdims=True)

    # Each probability's relative error, with two roundings a key in the sums: an addition and a rescaling.
    count = visible.sum(1, keepdims=True)
    of_sums = exp_error(shifted) + roundings(2 * count + 2 + _dequantizing(problem, "v_scales"))
    floor = EXP_FLOOR
    if (dtype := problem["q"].dtype).itemsize == 2:  # matrix units may round probabilities to this type
        info = ml_dtypes.finfo(dtype)
        of_sums, floor = of_sums + float(info.eps) / 2, max(floor, float(info.smallest_subnormal) / 2)
    relative = np.expm1(np.minimum(2 * of_scores, 1)) / 2 + of_sums
    # Scores in the millions are off by more than 1, so a key that is that close behind the best may overtake it.
    doubt = of_scores + np.take_along_axis(of_scores, scores.argmax(1, keepdims=True), 1)
    overtaking = np.where((doubt > 1) & (shifted < 0), np.exp(np.minimum(shifted + doubt, 0)), 0)
    of_p = np.where(visible, p * relative + floor + overtaking, 0)
    # Once through the weighted sum, and once through the sum that normalizes it.
    of_out = of_p[:, : len(sizes)] @ sizes + of_p.sum(1, keepdims=True) * np.abs(exact) + count * problem.tiny

    # The lse moves most when every score rises by its error. Then come the sum's errors, its log, and adding the max.
    moved = np.logaddexp.reduce(shifted + of_scores, 1) - np.logaddexp.reduce(shifted, 1)
    summed = -np.log1p(-np.where(visible, p * of_sums + floor, 0).sum(1))
    ending = ELEMENTARY * np.log(count + 1) + roundings(3) * (np.abs(top) + np.log(count + 1))
    return np.where(count, of_out, 0), np.where(count[:, 0], moved + summed + ending[:, 0], 0)
