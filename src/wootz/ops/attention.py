"""Attention over dense keys and over a paged cache, and the write into that cache."""

from collections.abc import Collection
from typing import Any

import numpy as np

from wootz.core.arrays import Array, HostArray
from wootz.core.dtypes import INDICES, boolean, int64
from wootz.core.op import Op
from wootz.core.operand import Input, Output
from wootz.core.sizes import ceil_div
from wootz.core.spec import Spec
from wootz.dispatch.calls import run
from wootz.ops import formulas, require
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
    out: Array | None = None,
    backend: Any = None,
) -> Array:
    """`softmax(scale * q·k) @ v` over the visible keys, for `q[B, Tq, Hq, D]` and `k, v[B, Tk, Hkv, D]`.

    `Hq` is a multiple of `Hkv`, and `scale` defaults to `D ** -0.5`. The queries are the last `Tq` of the
    `kv_lens[b]` valid keys, which aligns `causal`. `window` counts the query's own position. `softcap` turns
    a score s into `softcap * tanh(s / softcap)`. `mask` is True where a key is visible, and broadcasts to
    `[B, Hq, Tq, Tk]`. A query that sees no key gives zeros; a key that it does not see has no effect on it.
    """
    return run(ATTENTION, (q, k, v, kv_lens, mask, out), (causal, scale, window, softcap), backend)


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
    out: Array | None = None,
    backend: Any = None,
) -> Array:
    """`attention` for sequences whose keys lie in caches `[pages, page_size, Hkv, D]`.

    `q[T, Hq, D]` holds the new tokens end to end: `q_lens[b]` of sequence b, by default one. Key j of that
    sequence is on page `page_table[b, j // page_size]`. `kv_lens` counts the new tokens, so write them first.
    Page-table entries that no query can see are ignored. Rows past `sum(q_lens)` give zeros.
    """
    arrays = (q, k_cache, v_cache, page_table, kv_lens, q_lens, out)
    return run(PAGED_ATTENTION, arrays, (causal, scale, window, softcap), backend)


def write_kv(k: Array, v: Array, k_cache: Array, v_cache: Array, slots: Array, *, backend: Any = None) -> None:
    """Store `k, v[T, Hkv, D]` at `slots[t] = page * page_size + offset`, rounded to the caches' types.

    Slot -1 is skipped. Of tokens with the same slot, the last stays.
    """
    run(WRITE_KV, (k, v, k_cache, v_cache, slots), (), backend)


def _check_options(causal: Any, scale: Any, window: Any, softcap: Any) -> dict[str, Any]:
    options = {
        "causal": require.flag("causal", causal),
        "scale": None if scale is None else require.number("scale", scale),
        # No length comes near the upper limit, which keeps kernels' index arithmetic within 64 bits.
        "window": None if window is None else min(require.integer("window", window, minimum=1), 2**62),
        "softcap": None if softcap is None else require.positive("softcap", softcap),
    }
    if window is not None and not causal:
        raise ValueError("window needs causal=True, got causal=False")
    return options


def _check_heads(q: Spec, name: str, k: Spec) -> None:
    if k.shape[2] == 0 or q.shape[-2] % k.shape[2]:
        raise ValueError(f"q needs a multiple of the {k.shape[2]} heads of {name}, got {q.shape[-2]}")


def _check_page_size(k_cache: Spec) -> None:
    if k_cache.shape[1] == 0:
        raise ValueError(f"k_cache needs a page_size of at least 1, got shape {k_cache.shape}")


def _check_dense(q: Spec, k: Spec, **options: Any) -> dict[str, Any]:
    _check_heads(q, "k", k)
    return _check_options(**options)


def _check_paged(q: Spec, k_cache: Spec, kv_lens: Spec, q_lens: Spec | None, **options: Any) -> dict[str, Any]:
    _check_page_size(k_cache)
    _check_heads(q, "k_cache", k_cache)
    if q_lens is None and q.shape[0] < kv_lens.size:
        raise ValueError(f"q needs a token for each of the {kv_lens.size} sequences, got {q.shape[0]}")
    return _check_options(**options)


def _check_write(k_cache: Spec) -> dict[str, Any]:
    _check_page_size(k_cache)
    return {}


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


def _check_slots(final: Collection[str], k_cache: HostArray, slots: HostArray) -> None:
    if "slots" in final:
        require.within("slots", slots, -1, k_cache.shape[0] * k_cache.shape[1] - 1, "the slots of k_cache")


def _attend(
    q: HostArray,
    k: HostArray,
    v: HostArray,
    mask: HostArray | None,
    causal: bool,
    scale: float | None,
    window: int | None,
    softcap: float | None,
) -> HostArray:
    """One sequence: q[Tq, Hq, D] over k and v[Tk, Hkv, D], with mask[Hq, Tq, >= Tk]."""
    queries, heads, dim = q.shape
    out = np.zeros(q.shape)
    for h, t in np.ndindex(heads, queries):
        position = len(k) - queries + t
        start = 0 if window is None else max(0, position - window + 1)
        stop = max(0, position + 1) if causal else len(k)
        seen = np.s_[start:stop] if mask is None else start + np.flatnonzero(mask[h, t, start:stop])
        keys, values = (cache[seen, h // (heads // k.shape[1])] for cache in (k, v))
        if len(keys):
            scores = keys @ q[t, h] * (dim**-0.5 if scale is None else scale)
            scores = scores if softcap is None else formulas.softcap(scores, softcap)
            out[t, h] = formulas.softmax(scores) @ values
    return out


def _attention(
    q: HostArray,
    k: HostArray,
    v: HostArray,
    kv_lens: HostArray | None,
    mask: HostArray | None,
    **options: Any,
) -> HostArray:
    batch, queries, heads, _ = q.shape
    out = np.full(q.shape, np.nan)  # what a length out of range gives in a replay
    for b in range(batch):
        n = k.shape[1] if kv_lens is None else int(kv_lens[b])
        visible = None if mask is None else np.broadcast_to(mask, (batch, heads, queries, k.shape[1]))[b]
        if 0 <= n <= k.shape[1]:
            out[b] = _attend(wide(q[b]), wide(k[b, :n]), wide(v[b, :n]), visible, **options)
    return out


def _paged_attention(
    q: HostArray,
    k_cache: HostArray,
    v_cache: HostArray,
    page_table: HostArray,
    kv_lens: HostArray,
    q_lens: HostArray | None,
    **options: Any,
) -> HostArray:
    counts = [1] * len(kv_lens) if q_lens is None else q_lens.tolist()
    if min(counts, default=0) < 0 or sum(counts) > len(q):  # in a replay: no row has a known sequence
        return np.full(q.shape, np.nan)
    page_size = k_cache.shape[1]
    out, start = np.zeros(q.shape), 0
    for row, n, count in zip(page_table, kv_lens.tolist(), counts, strict=True):
        new, start = np.s_[start : start + count], start + count
        if 0 <= n <= len(row) * page_size:
            pages = row[: ceil_div(n, page_size)]
            k, v = (formulas.rows(c, pages).reshape(-1, *c.shape[2:])[:n] for c in (k_cache, v_cache))
            out[new] = _attend(wide(q[new]), k, v, None, **options)
        else:
            out[new] = np.nan
    return out


def _write_kv(k: HostArray, v: HostArray, k_cache: HostArray, v_cache: HostArray, slots: HostArray) -> tuple[()]:
    pages, page_size = k_cache.shape[:2]
    for t, slot in enumerate(slots.tolist()):
        if 0 <= slot < pages * page_size:
            k_cache[divmod(slot, page_size)] = formulas.rounded(wide(k[t]), k_cache.dtype)
            v_cache[divmod(slot, page_size)] = formulas.rounded(wide(v[t]), v_cache.dtype)
    return ()


_CACHE = "pages, page_size, Hkv, D"
ATTENTION = Op(
    attention,
    {
        "q": Input("B, Tq, Hq, D"),
        "k": Input("B, Tk, Hkv, D"),
        "v": Input("B, Tk, Hkv, D"),
        "kv_lens": Input("B", INDICES, limits="Tk"),
        "mask": Input("B, Hq, Tq, Tk", (boolean,), broadcasts=True),
        "out": Output("B, Tq, Hq, D"),
    },
    _attention,
    check=_check_dense,
    check_values=_check_lengths,
)
PAGED_ATTENTION = Op(
    paged_attention,
    {
        "q": Input("T, Hq, D"),
        "k_cache": Input(_CACHE),
        "v_cache": Input(_CACHE),
        "page_table": Input("B, max_pages", INDICES),
        "kv_lens": Input("B", INDICES),
        "q_lens": Input("B", INDICES, splits="T"),
        "out": Output("T, Hq, D"),
    },
    _paged_attention,
    check=_check_paged,
    check_values=_check_pages,
)
WRITE_KV = Op(
    write_kv,
    {
        "k": Input("T, Hkv, D"),
        "v": Input("T, Hkv, D"),
        "k_cache": Input(_CACHE, updated=True),
        "v_cache": Input(_CACHE, updated=True),
        "slots": Input("T", INDICES),
    },
    _write_kv,
    check=_check_write,
    check_values=_check_slots,
)
