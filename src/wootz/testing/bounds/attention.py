"""Bounds of attention, and of the write into its cache."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from wootz.core.arrays import HostArray
from wootz.ops import formulas
from wootz.ops.formulas import wide
from wootz.testing.bounds.interval import ELEMENTARY, EXP_FLOOR, Bound, exp_error, roundings
from wootz.testing.problem import Problem

_SCORES = 1 << 16  # at a time, so that memory does not grow with Tq * Tk


class _Sequence(NamedTuple):
    rows: Any  # its index into q and the output
    k: HostArray  # [Tk, Hkv, D], the valid keys only
    v: HostArray
    mask: HostArray | None  # [Hq, Tq, >= Tk]


def attention(problem: Problem) -> list[Bound]:
    exact = problem.exact()
    error = np.zeros(exact.shape)
    for rows, k, v, mask in _dense(problem) if problem.op.name == "attention" else _paged(problem):
        q = wide(problem["q"][rows])
        queries, heads, _ = q.shape
        group, step = heads // k.shape[1], max(1, _SCORES // max(1, len(k)))
        for kv_head in range(k.shape[1] if len(k) else 0):
            keys, values = wide(k[:, kv_head]), np.abs(wide(v[:, kv_head]))
            # Where a non-finite key or value is visible, the exact result shows it.
            keys, values = (np.where(np.isfinite(array), array, 0) for array in (keys, values))
            tokens, members = np.divmod(np.arange(queries * group), group)
            for first in range(0, len(tokens), step):
                t, h = tokens[first : first + step], members[first : first + step] + kv_head * group
                visible = _visible(problem, len(k) - queries + t, len(k))
                visible = visible if mask is None else visible & mask[h, t, : len(k)]
                error[rows][t, h] = _error(problem, q[t, h], keys, values, visible, exact[rows][t, h])
    return [Bound.around(exact, error)]


def _dense(problem: Problem) -> Iterator[_Sequence]:
    k, v, mask, lengths = (problem[name] for name in ("k", "v", "mask", "kv_lens"))
    batch, queries, heads, _ = problem["q"].shape
    for b in range(batch):
        n = k.shape[1] if lengths is None else lengths[b]
        seen = None if mask is None else np.broadcast_to(mask, (batch, heads, queries, k.shape[1]))[b]
        yield _Sequence(b, k[b, :n], v[b, :n], seen)


def _paged(problem: Problem) -> Iterator[_Sequence]:
    caches, lengths = (problem["k_cache"], problem["v_cache"]), problem["kv_lens"]
    counts = np.ones_like(lengths) if problem["q_lens"] is None else problem["q_lens"]
    for row, n, count, end in zip(problem["page_table"], lengths, counts, counts.cumsum(), strict=True):
        pages = row[: -(-n // caches[0].shape[1])]
        k, v = (formulas.rows(cache, pages).reshape(-1, *cache.shape[2:])[:n] for cache in caches)
        yield _Sequence(np.s_[end - count : end], k, v, None)


def _visible(problem: Problem, positions: HostArray, keys: int) -> HostArray:
    age = positions[:, None] - np.arange(keys)
    if not problem["causal"]:
        return np.ones(age.shape, bool)
    return (age >= 0) & (age < (problem["window"] or keys))


def _error(
    problem: Problem, q: HostArray, k: HostArray, sizes: HostArray, visible: HostArray, exact: HostArray
) -> HostArray:
    """For queries `[n, D]` of one KV head, whose values have the magnitudes `sizes[Tk, D]`."""
    dim, cap = q.shape[1], problem["softcap"]
    scale = dim**-0.5 if problem["scale"] is None else problem["scale"]
    scores = q * scale @ k.T
    of_scores = roundings(dim + 4) * np.abs(q * scale) @ np.abs(k).T
    if cap is not None:
        scores = formulas.softcap(scores, cap)
        of_scores += np.abs(scores) * (ELEMENTARY + roundings(5))
    scores = np.where(visible, scores, -np.inf)
    shifted = scores - scores.max(1, keepdims=True)
    p = np.exp(shifted)
    p /= p.sum(1, keepdims=True)

    # Each probability's relative error, with two roundings a key in the sums: an addition and a rescaling.
    count = visible.sum(1, keepdims=True)
    relative = np.expm1(np.minimum(2 * of_scores, 1)) / 2 + exp_error(shifted) + roundings(2 * count + 2)
    floor = EXP_FLOOR
    if (dtype := problem["q"].dtype).itemsize == 2:  # matrix units may round probabilities to this type
        info = ml_dtypes.finfo(dtype)
        relative, floor = relative + float(info.eps) / 2, max(floor, float(info.smallest_subnormal) / 2)
    # Scores in the millions are off by more than 1, so a key that is that close behind the best may overtake it.
    doubt = of_scores + np.take_along_axis(of_scores, scores.argmax(1, keepdims=True), 1)
    overtaking = np.where((doubt > 1) & (shifted < 0), np.exp(np.minimum(shifted + doubt, 0)), 0)
    of_p = np.where(visible, p * relative + floor + overtaking, 0)
    # Once through the weighted sum, and once through the sum that normalizes it.
    return np.where(count, of_p @ sizes + of_p.sum(1, keepdims=True) * np.abs(exact) + count * problem.tiny, 0)


def write_kv(problem: Problem) -> list[Bound]:
    caches = {name: np.array(problem[name], np.float64) for name in problem.outputs}
    problem.but(**caches).exact()
    return [Bound.exactly(cache) for cache in caches.values()]
