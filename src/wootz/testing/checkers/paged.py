"""Checks `paged_attention`."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from wootz.core.arrays import HostArray
from wootz.core.dtypes import STORAGE, DType, bfloat16, float16, float32, int8, int32, int64
from wootz.core.sizes import ceil_div
from wootz.ops.attention import PAGED_ATTENTION
from wootz.ops.cache import read_tokens
from wootz.testing import layouts
from wootz.testing.attention_bound import Attended, bound_over
from wootz.testing.cases.case import MIXES, Case, Input, blank, extreme_scales, given, indices, integers, normal, sweep
from wootz.testing.checker import Checker
from wootz.testing.checkers.attention import (
    DIMS,
    GROUPS,
    OPTIONS,
    WIDTH_PAIRS,
    Heads,
    latent,
    needles,
    shared_conventions,
)
from wootz.testing.problem import Problem

RUNS = ((64, 2), (128, 4), (64, 4), (64, 1), (96, 2), (64, 8), (19, 1), (6, 6))  # channels, and their scales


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
    yield from _additions()


def _additions() -> Iterator[Case]:
    """These are sinks, the lse, values of another width, and int8 caches."""
    lengths = [210, 5, 9, 400, 0], [1, 5, 0, 15, 1]
    some: tuple[dict[str, Any], ...] = {}, {"window": 20}, {"softcap": 3.0}
    for options, dtype, small in sweep(some):
        call = _paged(*lengths, (4, 2, 16), dtype, window=options.get("window"), q=normal((24, 4, 16), dtype)) | options
        yield Case("lse", small=small, **call, return_lse=True)
        yield Case("sinks", small=small, **call, sinks=normal((4,), dtype, 3, 4))
        yield Case("sinks", small=small, **call, sinks=given([-np.inf, np.nan, 200, 1]), return_lse=True)
    for (dim, value_dim), dtype, small in sweep(WIDTH_PAIRS):
        values = _paged(*lengths, (2, 1, value_dim), dtype)["v_cache"]
        yield Case("value-width", small=small, **_paged(*lengths, (2, 1, dim), dtype) | {"v_cache": values})
    for dtype, small in zip(STORAGE, (False, True, False), strict=True):
        call = _paged([210, 30], [1, 2], (16, 1, 576), dtype)
        k, v = latent(call["k_cache"], 512)
        yield Case("latent", small=small, **call | {"k_cache": k, "v_cache": v})
    for (dim, runs), dtype, small in sweep(RUNS):
        yield Case("int8", small=small, **_quantized(_paged(*lengths, (2, 1, dim), dtype), runs))
    for layout, dtype, small in sweep((layouts.TRANSPOSED, layouts.UNALIGNED, layouts.HEADS_FIRST)):
        call = _quantized(_paged([110, 21], None, (6, 2, 64), dtype), 2)
        caches = {name: call[name].laid(layout) for name in ("k_cache", "v_cache", "k_scales", "v_scales")}
        yield Case("int8", small=small, **call | caches)
    plain = _paged(*lengths, (2, 1, 64), float32)
    yield Case("int8", **_quantized(plain, 2, "k"))
    for call in (_quantized(plain, 2), _quantized(plain, 1), _quantized(_quantized(plain, 2, "k"), 1, "v")):
        for name in ("k_scales", "v_scales"):  # the last token of every page, which some queries do not see
            yield Case("int8", **call | {name: call[name].having(np.s_[::2, -1, :, -1], np.nan)}, window=8)
    yield Case("refusal", **call | {"k_scales": None}, raises=TypeError)
    yield Case("refusal", **_quantized(_paged([4], None, (2, 1, 64), float32), 3), raises=ValueError)


def _quantized(call: dict[str, Any], runs: int, names: str = "kv") -> dict[str, Any]:
    """Gives a call int8 caches. A slot that held NaN has NaN for its scales."""
    changes = {}
    for name in names:
        cache = call[f"{name}_cache"]
        scales = cache.then(lambda x: np.exp2(x[..., :runs]) / 80)
        changes[f"{name}_scales"] = Input((*cache.shape[:3], runs), float32, scales.values).fixed()
        changes[f"{name}_cache"] = integers(cache.shape, int8, -128, 127)
    return call | changes


def _sequences(problem: Problem) -> Iterator[Attended]:
    lengths = problem["kv_lens"]
    counts = np.ones_like(lengths) if problem["q_lens"] is None else problem["q_lens"]
    for row, n, count, end in zip(problem["page_table"], lengths, counts, counts.cumsum(), strict=True):
        k, v = (read_tokens(problem[f"{name}_cache"], problem[f"{name}_scales"], row, n) for name in "kv")
        yield Attended(np.s_[end - count : end], k, v, None)


PAGED_ATTENTION_CHECKER = Checker(
    PAGED_ATTENTION,
    _paged_attention_cases,
    lambda problem: bound_over(problem, _sequences(problem)),
    conventions=lambda problem, ours: shared_conventions(problem, "k_cache", "v_cache"),
)
