"""Checks `paged_attention` and `write_kv`."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from wootz.core.arrays import HostArray
from wootz.core.dtypes import INDICES, STORAGE, DType, bfloat16, float16, float32, int32, int64
from wootz.core.sizes import ceil_div
from wootz.ops import formulas
from wootz.ops.attention import PAGED_ATTENTION, WRITE_KV
from wootz.testing import layouts
from wootz.testing.cases.case import MIXES, Case, Input, blank, extreme_scales, given, indices, normal, sweep
from wootz.testing.checker import Checker, exactly
from wootz.testing.checkers.attention import (
    DIMS,
    GROUPS,
    OPTIONS,
    Attended,
    Heads,
    bound_over,
    needles,
    shared_conventions,
)
from wootz.testing.problem import Problem


def _paged(
    kv_lens: Sequence[int],
    q_lens: Sequence[int] | None,
    heads: Heads,
    dtype: DType,
    page_size: int = 16,
    window: int | None = None,
    **contents: Input,
) -> dict[str, Any]:
    """Sequences on shuffled pages. All other slots hold NaN, and unseen entries of the table are invalid.

    `contents` may give `q`, or `k` and `v` with the sequences' tokens end to end.
    """
    counts = [ceil_div(length, page_size) for length in kv_lens]
    pages = sum(counts) + 1
    shuffled = iter(np.random.default_rng(pages).permutation(pages))
    table = np.resize([-1, 2**31 - 1], (len(kv_lens), max(counts, default=0) + 1))
    slots: list[int] = []
    for b, (length, count) in enumerate(zip(kv_lens, counts, strict=True)):
        table[b, :count] = [next(shuffled) for _ in range(count)]
        slots += (table[b, :count, None] * page_size + np.arange(page_size)).ravel()[:length].tolist()
        queries = 1 if q_lens is None else q_lens[b]
        first_seen = 0 if window is None else max(0, length - queries - window + 1)
        table[b, : first_seen // page_size if queries else None] = -7

    def scatter(tokens: HostArray) -> HostArray:
        cache = np.full((pages * page_size, *heads[1:]), np.nan, float32)
        cache[slots] = tokens
        return cache.reshape(pages, page_size, *heads[1:])

    def cache(name: str) -> Input:
        tokens = contents.get(name, normal((len(slots), *heads[1:]), dtype))
        return Input((pages, page_size, *heads[1:]), dtype, tokens.values).then(scatter)

    tokens = len(kv_lens) if q_lens is None else sum(q_lens)
    call = {
        "q": contents.get("q", normal((tokens, heads[0], heads[2]), dtype, 1.5)),
        "k_cache": cache("k"),
        "v_cache": cache("v"),
        "page_table": indices(table, int32),
        "kv_lens": indices(kv_lens, int32),
        "q_lens": None if q_lens is None else indices(q_lens, int32),
        "window": window,
    }
    return {name: value for name, value in call.items() if value is not None}


def _uniform(keys: int, queries: int, page_size: int, window: int | None = None) -> dict[str, Any]:
    """q = k = 0 and v[j] = j, so that a result is the mean of the visible keys' indices."""
    q, k, v = given(0, float32, (queries, 1, 1)), given(0), given(np.arange(keys).reshape(-1, 1, 1))
    return _paged([keys], None if queries == 1 else [queries], (1, 1, 1), float32, page_size, window, q=q, k=k, v=v)


def _paged_attention_cases() -> Iterator[Case]:
    yield Case("causal-cache", **_uniform(5, 2, 2), expect={"out": np.reshape([1.5, 2], (2, 1, 1))})
    yield Case("window", **_uniform(6, 6, 2, 3), expect={"out": np.reshape([0, 0.5, 1, 2, 3, 4], (6, 1, 1))})
    yield Case("unwritten-cache", **_uniform(3, 1, 8), expect={"out": 1})
    yield Case("refusal", **_paged([4], None, (3, 2, 4), float32), raises=ValueError)
    mixed = [70, 5, 9, 140, 0, 2], [1, 5, 0, 7, 1, 4]  # decoding, prefill, idle, a chunk, and too few keys
    for page_size, dtype, small in sweep((1, 3, 16, 64, 100, 256)):
        yield Case("pages", small=small, **_paged([1, 63, 64, 65, 0, 257], None, (2, 1, 16), dtype, page_size))
        yield Case("pages", small=small, **_paged(*mixed, (2, 1, 16), dtype, page_size))
    for dim, dtype, small in sweep(DIMS):
        yield Case("widths", small=small, **_paged([21, 18], [1, 6], (2, 2, dim), dtype))
    for group, dtype, small in sweep(GROUPS):
        yield Case("head-groups", small=small, **_paged([21, 18], None, (*group, 16), dtype))
        yield Case("head-groups", small=small, **_paged([21, 18], [2, 6], (*group, 16), dtype))
    for options, dtype, small in sweep((*OPTIONS, {"causal": False})):
        yield Case(
            "options",
            small=small,
            **_paged(*mixed, (2, 1, 16), dtype, window=options.get("window")) | options,
        )
    for layout, dtype, small in sweep((*layouts.FOR_INPUTS, layouts.HEADS_FIRST)):
        call = _paged([21, 18], [1, 6], (4, 2, 19), dtype)
        names = ("k_cache", "v_cache") if layout is layouts.HEADS_FIRST else call
        yield Case("strides", small=small, **call | {name: call[name].laid(layout) for name in names})
        if layout in layouts.FOR_OUTPUTS:
            yield Case("out", small=small, **call, out=blank((7, 4, 19), dtype, layout))
    for dtype, other in MIXES:
        call = _paged([70, 18], [1, 6], (4, 2, 19), other)
        wider = {name: call[name].typed(int64) for name in ("page_table", "kv_lens", "q_lens")}
        yield Case("types", **call | wider | {"q": call["q"].typed(dtype)})
    for dtype in STORAGE:
        q = normal((10, 2, 16), dtype)
        yield Case("spare-rows", **_paged([21, 18], [1, 6], (2, 1, 16), dtype, q=q))
        yield Case("spare-rows", **_paged([21, 18], None, (2, 1, 16), dtype, q=q))
        yield Case("empty", **_paged([], None, (2, 1, 16), dtype))
        yield Case("large-scores", **_paged([140, 90], [4, 6], (2, 1, 16), dtype, q=normal(q.shape, dtype, 60)))
        yield Case("non-finite", **_paged([140, 90], [4, 6], (2, 1, 16), dtype, q=q.having(np.s_[[1, 7], 0], np.nan)))
        for scale in extreme_scales(dtype):
            yield Case("magnitudes", **_paged([70], [6], (2, 1, 16), dtype, v=normal((70, 1, 16), dtype, scale)))
    for lengths in ([4, 3], [8]):  # between them, every one of the three pages is read
        call = _paged(lengths, None, (2, 1, 16), float32, 4)
        yield Case("offsets", **call | {name: call[name].laid(layouts.FAR) for name in ("k_cache", "v_cache")})
    yield Case("split-context", **_paged([4200, 30], None, (2, 1, 16), float32))
    yield Case("split-context", **_paged([2100, 700], [3, 1], (2, 1, 16), bfloat16, window=1500))
    for lengths, counts, heads, dtype in (
        ([2048, 300, 17], None, (15, 5, 64), float32),
        ([160, 500], [96, 1], (15, 5, 64), float16),
        ([1024, 40], [1, 16], (32, 8, 128), bfloat16),
    ):
        yield Case("model", small=False, **_paged(lengths, counts, heads, dtype))
    for dtype in STORAGE:
        q, v = given(0, dtype, (1, 2, 32)), needles(16387, 1, 32, dtype)
        yield Case("one-hot", small=False, **_paged([16387], None, (2, 1, 32), dtype, q=q, v=v))


def _write(tokens: int, cache: tuple[int, int, int, int], dtype: DType, cache_type: DType) -> dict[str, Any]:
    """Tokens for distinct slots of a cache that is already full of other values."""
    slots = Input((tokens,), int64, lambda rng: rng.permutation(cache[0] * cache[1])[:tokens])
    new, old = normal((tokens, *cache[2:]), dtype), normal(cache, cache_type)
    return {"k": new, "v": new, "k_cache": old, "v_cache": old, "slots": slots}


def _write_kv_cases() -> Iterator[Case]:
    rows = np.arange(4 * 46).reshape(4, 1, 46)
    tails = {"k": given(rows, float16), "v": given(-rows, float16), "slots": indices(range(4))}
    expect = {"k_cache": rows.reshape(2, 2, 1, 46), "v_cache": -rows.reshape(2, 2, 1, 46)}
    yield Case("tails", **_write(4, (2, 2, 1, 46), float16, float16) | tails, expect=expect)
    for dim, dtype, small in sweep(DIMS):
        yield Case("widths", small=small, **_write(5, (3, 4, 2, dim), dtype, dtype))
    for page_size, dtype, small in sweep((1, 3, 16)):
        call = _write(5, (7, page_size, 2, 19), dtype, dtype)
        for index_type in INDICES:
            slots = indices([-1, 7 * page_size - 2, 0, -1, page_size], index_type)
            yield Case("skipped", small=small, **call | {"slots": slots})
    for dtype, other in MIXES:
        call = _write(5, (3, 4, 2, 46), dtype, other)
        yield Case("types", **call)
        yield Case("types", **call | {"v_cache": call["v_cache"].typed(dtype)})
        specials = call["k"].having(np.s_[0, 0, :6], [np.nan, np.inf, -0.0, 65520, 1e-7, 1 + 2**-8])
        yield Case("specials", **call | {"k": specials})
    for layout, dtype, small in sweep((*layouts.FOR_INPUTS, layouts.HEADS_FIRST)):
        call = _write(5, (3, 4, 2, 19), dtype, dtype)
        if layout is not layouts.HEADS_FIRST:
            yield Case(
                "strides",
                small=small,
                **call | {name: call[name].laid(layout) for name in ("k", "v", "slots")},
            )
        if layout.writable:
            yield Case(
                "strides",
                small=small,
                **call | {name: call[name].laid(layout) for name in ("k_cache", "v_cache")},
            )
    for dtype in STORAGE:
        call = _write(3, (3, 4, 2, 4), dtype, dtype)
        fused = {name: call[name].laid(layouts.columns(start, 32, "fused")) for name, start in (("k", 16), ("v", 24))}
        yield Case("fused-slice", **call | fused)
        yield Case("empty", **_write(0, (3, 4, 2, 4), dtype, dtype))
        yield Case("model", small=False, **_write(512, (40, 16, 5, 64), dtype, dtype))
        yield Case("model", small=False, **_write(1, (8, 16, 8, 128), dtype, dtype))
    far = {name: value.laid(layouts.FAR) for name, value in _write(3, (3, 1, 2, 16), float32, float32).items()}
    yield Case("offsets", **far | {"slots": indices([2, 0, 1], int32)})
    # Far apart, the two caches alone still fit a GPU.
    near = _write(3, (3, 1, 2, 16), float16, float16)
    caches = {name: near[name].laid(layouts.FAR) for name in ("k_cache", "v_cache")}
    yield Case("offsets", **near | caches | {"slots": indices([2, 0, 1], int32)})
    yield Case("grid", small=False, **_write(65536, (4097, 16, 1, 2), float32, float32))


def _sequences(problem: Problem) -> Iterator[Attended]:
    caches, lengths = (problem["k_cache"], problem["v_cache"]), problem["kv_lens"]
    counts = np.ones_like(lengths) if problem["q_lens"] is None else problem["q_lens"]
    for row, n, count, end in zip(problem["page_table"], lengths, counts, counts.cumsum(), strict=True):
        pages = row[: ceil_div(n, caches[0].shape[1])]
        k, v = (formulas.rows(cache, pages).reshape(-1, *cache.shape[2:])[:n] for cache in caches)
        yield Attended(np.s_[end - count : end], k, v, None)


PAGED_ATTENTION_CHECKER = Checker(
    PAGED_ATTENTION,
    _paged_attention_cases,
    lambda problem: bound_over(problem, _sequences(problem)),
    conventions=lambda problem, ours: shared_conventions(problem, "k_cache", "v_cache"),
)
WRITE_KV_CHECKER = Checker(WRITE_KV, _write_kv_cases, exactly)
