"""Attention over dense keys and over a paged cache."""

from collections.abc import Collection
from typing import Any

import numpy as np

from wootz.core.arrays import Array, HostArray
from wootz.core.dtypes import INDICES, boolean, float32, int64
from wootz.core.op import Op
from wootz.core.operand import Input, Output
from wootz.core.sizes import ceil_div
from wootz.core.spec import Spec
from wootz.dispatch.calls import run
from wootz.ops import formulas, require
from wootz.ops.cache import cache_inputs, check_caches, read_tokens, scale_inputs
from wootz.ops.formulas import wide


def attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    causal: bool = False,
    scale: float | None = None,
    kv_lens: Array | None = None,
    window: int | None = None,
    softcap: float | None = None,
    mask: Array | None = None,
    sinks: Array | None = None,
    return_lse: bool = False,
    out: Array | None = None,
    lse: Array | None = None,
    backend: Any = None,
) -> Array:
    """`softmax(scale * q·k) @ v` over the visible keys, of `q[B, Tq, Hq, D]`, `k[B, Tk, Hkv, D]`, `v[B, Tk, Hkv, Dv]`.

    `Hq` is a multiple of `Hkv`, and `scale` defaults to `D ** -0.5`. The queries are the last `Tq` of the
    `kv_lens[b]` valid keys, which aligns `causal`. `window` counts the query's own position. `softcap` turns
    a score s into `softcap * tanh(s / softcap)`. `mask` is True where a key is visible, and broadcasts to
    `[B, Hq, Tq, Tk]`. A query that sees no key gives zeros; a key that it does not see has no effect on it.

    `sinks[Hq]` is one more logit in each softmax, neither scaled nor capped, whose value is zero. `return_lse` gives
    `(out, lse)`, with the float32 log of each softmax's denominator `[B, Tq, Hq]`, or -inf where that is empty.
    """
    arrays = (q, k, v, kv_lens, mask, sinks, out, lse)
    return run(ATTENTION, arrays, (causal, scale, window, softcap, return_lse), backend)


def paged_attention(
    q: Array,
    k_cache: Array,
    v_cache: Array,
    page_table: Array,
    kv_lens: Array,
    q_lens: Array | None = None,
    *,
    causal: bool = True,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Array | None = None,
    return_lse: bool = False,
    k_scales: Array | None = None,
    v_scales: Array | None = None,
    out: Array | None = None,
    lse: Array | None = None,
    backend: Any = None,
) -> Array:
    """`attention` for sequences whose keys lie in caches `[pages, page_size, Hkv, D or Dv]`.

    `q[T, Hq, D]` holds the new tokens end to end: `q_lens[b]` of sequence b, by default one. Key j of that
    sequence is on page `page_table[b, j // page_size]`. `kv_lens` counts the new tokens, so write them first.
    Page-table entries that no query can see are ignored. Rows past `sum(q_lens)` give zeros.
    An int8 cache is read as the products with its scales, which `write_kv` describes.
    """
    arrays = (q, k_cache, v_cache, page_table, kv_lens, q_lens, sinks, k_scales, v_scales, out, lse)
    return run(PAGED_ATTENTION, arrays, (causal, scale, window, softcap, return_lse), backend)


def _check_options(causal: Any, scale: Any, window: Any, softcap: Any, return_lse: Any) -> dict[str, Any]:
    options = {
        "causal": require.flag("causal", causal),
        "scale": None if scale is None else require.number("scale", scale),
        # No length comes near the upper limit, which keeps kernels' index arithmetic within 64 bits.
        "window": None if window is None else min(require.integer("window", window, minimum=1), 2**62),
        "softcap": None if softcap is None else require.positive("softcap", softcap),
        "return_lse": require.flag("return_lse", return_lse),
    }
    if window is not None and not causal:
        raise ValueError("window needs causal=True, got causal=False")
    return options


def _check_heads(q: Spec, name: str, k: Spec, v: Spec, return_lse: Any) -> None:
    if k.shape[2] == 0 or q.shape[-2] % k.shape[2]:
        raise ValueError(f"q needs a multiple of the {k.shape[2]} heads of {name}, got {q.shape[-2]}")
    if q.shape[-1] == 0 and (v.shape[-1] or return_lse is True):
        raise ValueError(f"q needs at least one channel, got shape {q.shape}")


def _check_dense(q: Spec, k: Spec, v: Spec, **options: Any) -> dict[str, Any]:
    _check_heads(q, "k", k, v, options["return_lse"])
    return _check_options(**options)


def _check_paged(
    q: Spec,
    k_cache: Spec,
    v_cache: Spec,
    kv_lens: Spec,
    q_lens: Spec | None,
    k_scales: Spec | None,
    v_scales: Spec | None,
    **options: Any,
) -> dict[str, Any]:
    check_caches(k_cache, v_cache, k_scales, v_scales)
    _check_heads(q, "k_cache", k_cache, v_cache, options["return_lse"])
    if q_lens is None and q.shape[0] < kv_lens.size:
        raise ValueError(f"q needs a token for each of the {kv_lens.size} sequences, got {q.shape[0]}")
    return _check_options(**options)


def _check_lengths(final: Collection[str], k: HostArray, kv_lens: HostArray | None) -> None:
    if kv_lens is not None and "kv_lens" in final:
        require.within("kv_lens", kv_lens, 0, k.shape[1], "the Tk of k")


def _check_pages(
    final: Collection[str],
    q: HostArray,
    k_cache: HostArray,
    page_table: HostArray,
    kv_lens: HostArray,
    q_lens: HostArray | None,
    window: int | None,
) -> None:
    pages, page_size = k_cache.shape[:2]
    if "kv_lens" in final:
        require.within("kv_lens", kv_lens, 0, page_table.shape[1] * page_size, "what page_table can hold")
    if q_lens is not None and "q_lens" in final:
        require.within("q_lens", q_lens, 0, len(q), "the T of q")
        if (total := q_lens.sum(dtype=int64)) > len(q):
            raise ValueError(f"q_lens needs a sum of at most {len(q)}, the T of q, got {total}")
    if all(name in final for name in ("page_table", "kv_lens", "q_lens")):
        counts = [1] * len(kv_lens) if q_lens is None else q_lens.tolist()
        for row, keys, queries in zip(page_table, kv_lens.tolist(), counts, strict=True):
            if queries:
                first = 0 if window is None else max(0, keys - queries - window + 1)
                seen = row[first // page_size : ceil_div(keys, page_size)]
                require.within("page_table", seen, 0, pages - 1, "the pages of k_cache")


def _attend(
    q: HostArray,
    k: HostArray,
    v: HostArray,
    mask: HostArray | None,
    sinks: HostArray | None,
    causal: bool,
    scale: float | None,
    window: int | None,
    softcap: float | None,
) -> tuple[HostArray, HostArray]:
    """One sequence: q[Tq, Hq, D] over k and v[Tk, Hkv, D or Dv], with mask[Hq, Tq, >= Tk]."""
    queries, heads, dim = q.shape
    out, lse = _empty(q, v)
    for h, t in np.ndindex(heads, queries):
        position = len(k) - queries + t
        start = 0 if window is None else max(0, position - window + 1)
        stop = max(0, position + 1) if causal else len(k)
        seen = np.s_[start:stop] if mask is None else start + np.flatnonzero(mask[h, t, start:stop])
        keys, values = (cache[seen, h // (heads // k.shape[1])] for cache in (k, v))
        scores = keys @ q[t, h] * (dim**-0.5 if scale is None else scale)
        scores = scores if softcap is None else formulas.softcap(scores, softcap)
        if sinks is not None and sinks[h] != -np.inf:
            scores = np.append(scores, wide(sinks[h]))
        if len(scores):
            weights = np.exp(scores - scores.max())
            out[t, h] = weights[: len(keys)] @ values / weights.sum()
            lse[t, h] = scores.max() + np.log(weights.sum())
    return out, lse


def _empty(q: HostArray, v: HostArray) -> tuple[HostArray, HostArray]:
    """The results of queries that see nothing."""
    return np.zeros((*q.shape[:-1], v.shape[-1])), np.full(q.shape[:-1], -np.inf)


def _attention(
    q: HostArray,
    k: HostArray,
    v: HostArray,
    kv_lens: HostArray | None,
    mask: HostArray | None,
    return_lse: bool,
    **options: Any,
) -> tuple[HostArray, HostArray]:
    batch, queries, heads, _ = q.shape
    out, lse = _empty(q, v)
    for b in range(batch):
        n = k.shape[1] if kv_lens is None else int(kv_lens[b])
        visible = None if mask is None else np.broadcast_to(mask, (batch, heads, queries, k.shape[1]))[b]
        if 0 <= n <= k.shape[1]:
            out[b], lse[b] = _attend(wide(q[b]), wide(k[b, :n]), wide(v[b, :n]), visible, **options)
        else:  # in a replay
            out[b] = lse[b] = np.nan
    return out, lse


def _paged_attention(
    q: HostArray,
    k_cache: HostArray,
    v_cache: HostArray,
    page_table: HostArray,
    kv_lens: HostArray,
    q_lens: HostArray | None,
    k_scales: HostArray | None,
    v_scales: HostArray | None,
    return_lse: bool,
    **options: Any,
) -> tuple[HostArray, HostArray]:
    counts = [1] * len(kv_lens) if q_lens is None else q_lens.tolist()
    out, lse = _empty(q, v_cache)
    if min(counts, default=0) < 0 or sum(counts) > len(q):  # in a replay: no row has a known sequence
        return out + np.nan, lse + np.nan
    start = 0
    for row, n, count in zip(page_table, kv_lens.tolist(), counts, strict=True):
        new, start = np.s_[start : start + count], start + count
        if 0 <= n <= len(row) * k_cache.shape[1]:
            k, v = read_tokens(k_cache, k_scales, row, n), read_tokens(v_cache, v_scales, row, n)
            out[new], lse[new] = _attend(wide(q[new]), k, v, None, **options)
        else:
            out[new] = lse[new] = np.nan
    return out, lse


ATTENTION = Op(
    attention,
    {
        "q": Input("B, Tq, Hq, D"),
        "k": Input("B, Tk, Hkv, D"),
        "v": Input("B, Tk, Hkv, Dv"),
        "kv_lens": Input("B", INDICES, limits="Tk"),
        "mask": Input("B, Hq, Tq, Tk", (boolean,), broadcasts=True),
        "sinks": Input("Hq"),
        "out": Output("B, Tq, Hq, Dv"),
        "lse": Output("B, Tq, Hq", dtype=float32, converts=False, when="return_lse"),
    },
    _attention,
    check=_check_dense,
    check_values=_check_lengths,
)
PAGED_ATTENTION = Op(
    paged_attention,
    {
        "q": Input("T, Hq, D"),
        **cache_inputs(updated=False),
        "page_table": Input("B, max_pages", INDICES),
        "kv_lens": Input("B", INDICES),
        "q_lens": Input("B", INDICES, splits="T"),
        "sinks": Input("Hq"),
        **scale_inputs(updated=False),
        "out": Output("T, Hq, Dv"),
        "lse": Output("T, Hq", dtype=float32, converts=False, when="return_lse"),
    },
    _paged_attention,
    check=_check_paged,
    check_values=_check_pages,
)
