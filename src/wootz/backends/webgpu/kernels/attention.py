"""This module plans attention.wgsl and its helpers, and cache.wgsl."""

from typing import Any

from wootz.backends.attention import AttentionCall
from wootz.backends.sizes import count_rows, power_of_two
from wootz.backends.webgpu.program import Program, View, vectors_in
from wootz.core.dtypes import float32, int32
from wootz.core.errors import UnsupportedError
from wootz.core.sizes import ceil_div
from wootz.core.spec import Spec

_THREADS = 64
_QUERY_VECTORS = 512  # of all of a job's pairs, in workgroup memory
_MOST_VECTORS = 192  # of one pair, when a job has only four
_GROUPS = 256  # that fill a GPU
_LEAST_SPLIT = 128  # keys
_MOST_SPLITS = 64  # of a sequence's keys
_WIDEST_WINDOW = 2**30  # shaders count in 32 bits


def attention(program: Program, **arguments: Any) -> None:
    _plan(program, AttentionCall.dense(**arguments))


def paged_attention(program: Program, **arguments: Any) -> None:
    _plan(program, AttentionCall.paged(**arguments))


def _plan(program: Program, call: AttentionCall) -> None:
    vectors, window = vectors_in(call.q), min(call.window, _WIDEST_WINDOW)
    if vectors > _MOST_VECTORS:
        raise UnsupportedError(f"takes heads of at most {4 * _MOST_VECTORS} channels")
    usual_queries = ceil_div(call.queries, max(1, call.sequences)) if call.q_lens else call.queries
    pairs = max(4, min(16, power_of_two(usual_queries * call.group), _QUERY_VECTORS // power_of_two(vectors)))
    jobs = call.batch * ceil_div(call.queries * call.group, pairs) + (call.sequences if call.q_lens else 0)
    groups = jobs * call.kv_heads * ceil_div(vectors, _THREADS)

    # The lengths are not known here, so the number of splits follows from what the cache can hold.
    keys = min(call.capacity, window + pairs)
    turns = ceil_div(keys, _THREADS) * (2 * vectors + 8 * pairs)
    filling = min(_GROUPS // groups, keys // _LEAST_SPLIT, _MOST_SPLITS)
    splits = max(filling, ceil_div(2 * turns + 1, program.traits.loop_turns))

    arguments = {
        "mask": program.numbers(call.mask, merges_axes=False),
        "page_table": program.numbers(call.page_table),
        "starts": _list_starts(program, call, pairs) if call.q_lens else None,
        "q": program.vectors(call.q, merges_axes=False),
        "k": program.vectors(call.k, merges_axes=False),
        "v": program.vectors(call.v, merges_axes=False),
        "kv_lens": program.numbers(call.kv_lens),
        "sequences": call.sequences,
        "capacity": call.capacity,
        "queries": call.queries,
        "group": call.group,
        "jobs": jobs,
        "splits": splits,
        "pages": call.pages,
        "page_size": call.page_size,
        "kv_heads": call.kv_heads,
        "vectors": vectors,
        "lanes": min(_THREADS, power_of_two(vectors)),
        "causal": call.causal,
        "window": window,
        "scale": call.scale,
        "cap": call.softcap,
    }
    options = {
        "pairs": pairs,
        "query_vectors": 4 * _MOST_VECTORS if pairs == 4 else _QUERY_VECTORS,
        "is_split": splits > 1,
    }
    with program.writing(call.out) as result:
        rows = count_rows(call.out)
        parts = View("vectors", program.scratch((rows * splits, 4 * vectors + 4), float32)) if splits > 1 else result
        arguments["out"], flops = parts, 4 * keys * pairs * call.dim // splits
        program.dispatch("attention", groups * splits, _THREADS, arguments, turns // splits, flops, **options)
        if splits > 1:
            merging = {"parts": parts, "out": result, "rows": rows, "vectors": vectors, "splits": splits}
            program.dispatch_threads("merge", rows * vectors, merging)


def _list_starts(program: Program, call: AttentionCall, pairs: int) -> View:
    """Has the device work out each sequence's first job and token from `q_lens`."""
    starts = View("words", program.scratch((2 * call.sequences + 6,), int32))
    arguments = {
        "sequences": call.sequences,
        "queries": call.queries,
        "group": call.group,
        "q_lens": program.numbers(call.q_lens),
        "starts": starts,
        "pairs": pairs,
    }
    program.dispatch("sequences", 1, 1, arguments, turns=2 * call.sequences + 8)
    return starts


def write_kv(
    program: Program, k: Spec, v: Spec, k_cache: Spec, v_cache: Spec, slots: Spec, **absent_scales: None
) -> None:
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
