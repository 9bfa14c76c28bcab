"""Plans for attention.wgsl and its helpers, and for cache.wgsl."""

from typing import Any

from wootz.backends.sizes import count_rows, divide_up, power_of_two
from wootz.backends.webgpu.program import Program, View, vectors_in
from wootz.core.dtypes import float32, int32
from wootz.core.errors import UnsupportedError
from wootz.core.spec import Spec

_THREADS = 64
_QUERY_VECTORS, _MOST_VECTORS = 512, 192  # of all pairs in workgroup memory; of each, when there are only four
_GROUPS, _LEAST_SPLIT, _MOST_SPLITS = 256, 128, 64  # that fill a GPU; keys; of a sequence's keys


def attention(program: Program, q: Spec, k: Spec, mask: Spec | None, **rest: Any) -> None:
    batch, queries, heads, _ = q.shape
    mask = mask and mask.broadcast_to((batch, heads, queries, k.shape[1])).transpose([0, 2, 1, 3])
    own = {"mask": program.numbers(mask, merges_axes=False), "sequences": batch, "capacity": k.shape[1]}
    _attend(program, q, k, own=own, **rest)


def paged_attention(
    program: Program, q: Spec, k_cache: Spec, v_cache: Spec, page_table: Spec, q_lens: Spec | None, **rest: Any
) -> None:
    # Without q_lens, each token is a sequence. With them, all tokens lie along the axis of queries.
    q = q.with_axis(0 if q_lens else 1)
    sequences, pages = page_table.shape
    own = {"page_table": program.numbers(page_table), "sequences": sequences, "capacity": pages * k_cache.shape[1]}
    _attend(program, q, k_cache, v_cache, own=own, q_lens=q_lens, **rest)


def _attend(
    program: Program,
    q: Spec,
    k: Spec,
    v: Spec,
    out: Spec,
    *,
    own: dict[str, Any],
    kv_lens: Spec | None,
    causal: bool,
    scale: float | None,
    window: int | None,
    softcap: float | None,
    q_lens: Spec | None = None,
) -> None:
    (batch, queries, heads, dim), (pages, page_size, kv_heads, _) = q.shape, k.shape
    group, vectors, sequences = heads // kv_heads, vectors_in(q), own["sequences"]
    if vectors > _MOST_VECTORS:
        raise UnsupportedError(f"takes heads of at most {4 * _MOST_VECTORS} channels")
    usual = divide_up(queries, max(1, sequences)) if q_lens else queries
    pairs = max(4, min(16, power_of_two(usual * group), _QUERY_VECTORS // power_of_two(vectors)))
    jobs = batch * divide_up(queries * group, pairs) + (sequences if q_lens else 0)
    sizes = {"sequences": sequences, "queries": queries, "group": group}
    starts = View("words", program.scratch((2 * sequences + 6,), int32)) if q_lens else None
    if q_lens:
        listing = sizes | {"q_lens": program.numbers(q_lens), "starts": starts, "pairs": pairs}
        program.dispatch("sequences", 1, 1, listing, turns=2 * sequences + 8)

    # The lengths are not known here, so the number of splits follows from what the cache can hold.
    keys, groups = min(own["capacity"], (window or 2**30) + pairs), jobs * kv_heads * divide_up(vectors, _THREADS)
    turns = divide_up(keys, _THREADS) * (2 * vectors + 8 * pairs)
    splits = max(
        min(_GROUPS // groups, keys // _LEAST_SPLIT, _MOST_SPLITS), divide_up(2 * turns + 1, program.traits.loop_turns)
    )
    arguments = (
        own | sizes | {name: program.vectors(x, merges_axes=False) for name, x in zip("qkv", (q, k, v), strict=True)}
    )
    arguments |= {"kv_lens": program.numbers(kv_lens), "starts": starts, "jobs": jobs, "splits": splits}
    arguments |= {"pages": pages, "page_size": page_size, "kv_heads": kv_heads, "vectors": vectors}
    arguments |= {
        "lanes": min(_THREADS, power_of_two(vectors)),
        "causal": causal,
        "window": min(window or 2**30, 2**30),
    }
    arguments |= {"scale": dim**-0.5 if scale is None else scale, "cap": softcap or 0.0}
    options = {
        "pairs": pairs,
        "query_vectors": 4 * _MOST_VECTORS if pairs == 4 else _QUERY_VECTORS,
        "is_split": splits > 1,
    }
    with program.writing(out) as result:
        rows = count_rows(out)
        parts = View("vectors", program.scratch((rows * splits, 4 * vectors + 4), float32)) if splits > 1 else result
        arguments["out"], flops = parts, 4 * keys * pairs * dim // splits
        program.dispatch("attention", groups * splits, _THREADS, arguments, turns // splits, flops, **options)
        if splits > 1:
            merging = {"parts": parts, "out": result, "rows": rows, "vectors": vectors, "splits": splits}
            program.dispatch_threads("merge", rows * vectors, merging)


def write_kv(program: Program, k: Spec, v: Spec, k_cache: Spec, v_cache: Spec, slots: Spec) -> None:
    (tokens, heads, _), (pages, page_size, *_) = k.shape, k_cache.shape
    arguments = {"k": program.vectors(k, merges_axes=False), "v": program.vectors(v, merges_axes=False)}
    sizes = {
        "tokens": tokens,
        "heads": heads,
        "vectors": vectors_in(k),
        "page_size": page_size,
        "capacity": pages * page_size,
    }
    with (
        program.writing(k_cache, merges_axes=False, keeps=True) as keys,
        program.writing(v_cache, merges_axes=False, keeps=True) as values,
    ):
        caches = {"k_cache": keys, "v_cache": values, "slots": program.numbers(slots)}
        program.dispatch(
            "cache", tokens, 64, {**arguments, **caches, **sizes}, (tokens + heads * vectors_in(k)) // 64 + 64
        )
