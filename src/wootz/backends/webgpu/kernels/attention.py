"""This module plans attention.wgsl and its helpers, and merge.wgsl."""

from typing import Any

from wootz.backends.attention import AttentionCall
from wootz.backends.sizes import count_rows, power_of_two
from wootz.backends.webgpu.kernels.cache import run_of
from wootz.backends.webgpu.program import Program, View, vectors_in
from wootz.core.dtypes import float32
from wootz.core.sizes import ceil_div
from wootz.core.spec import Spec

_THREADS = 64
_QUERY_VECTORS = 512  # of all of a job's pairs, in workgroup memory
_MOST_VECTORS = 192  # of one pair, when a job has only four; wider queries are read where they lie
_UNROLLED = 4  # loads that a thread has under way when it decodes; with more pairs, arithmetic hides their latency
_GROUPS = 256  # that fill a GPU
_LEAST_SPLIT = 128  # keys
_MOST_SPLITS = 64  # of a sequence's keys
_WIDEST_WINDOW = 2**30  # shaders count in 32 bits


def attention(program: Program, **arguments: Any) -> None:
    _plan(program, AttentionCall.dense(**arguments))


def paged_attention(program: Program, **arguments: Any) -> None:
    _plan(program, AttentionCall.paged(**arguments))


def _plan(program: Program, call: AttentionCall) -> None:
    vectors, value_vectors, window = vectors_in(call.q), vectors_in(call.v), min(call.window, _WIDEST_WINDOW)
    usual_queries = ceil_div(call.queries, max(1, call.sequences)) if call.q_lens else call.queries
    pairs = max(4, min(16, power_of_two(usual_queries * call.group), _QUERY_VECTORS // power_of_two(vectors)))
    jobs = call.batch * ceil_div(call.queries * call.group, pairs) + (call.sequences if call.q_lens else 0)
    slices = max(1, ceil_div(value_vectors, _THREADS))  # even values without channels have an lse
    groups = jobs * call.kv_heads * slices

    # The lengths are not known here, so the number of splits follows from what the cache can hold.
    keys = min(call.capacity, window + pairs)
    turns = ceil_div(keys, _THREADS) * (vectors + min(value_vectors, _THREADS) + 8 * pairs)
    filling = min(_GROUPS // groups, keys // _LEAST_SPLIT, _MOST_SPLITS)
    splits = max(filling, ceil_div(2 * turns + 1, program.traits.loop_turns))

    arguments = {
        "mask": program.numbers(call.mask, merges_axes=False),
        "page_table": program.numbers(call.page_table),
        "starts": _list_starts(program, call, pairs) if call.q_lens else None,
        "q": program.vectors(call.q, merges_axes=False),
        "k": program.vectors(call.k, merges_axes=False),
        "v": program.vectors(call.v, merges_axes=False),
        "k_scales": program.numbers(call.k_scales, merges_axes=False),
        "v_scales": program.numbers(call.v_scales, merges_axes=False),
        "kv_lens": None if call.q_lens else program.numbers(call.kv_lens),  # `starts` has them, which saves a binding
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
        "value_vectors": value_vectors,
        "slices": slices,
        "k_width": call.dim,
        "v_width": call.value_dim,
        "lanes": min(_THREADS, power_of_two(value_vectors)),
        "causal": call.causal,
        "window": window,
        "scale": call.scale,
        "cap": call.softcap,
    }
    folds = splits > 1 or call.sinks is not None or call.lse is not None
    options = {
        "pairs": pairs,
        "query_vectors": 0 if vectors > _MOST_VECTORS else 4 * _MOST_VECTORS if pairs == 4 else _QUERY_VECTORS,
        "unrolled": _UNROLLED if pairs == 4 else 1,
        "is_split": folds,
        "k_run": run_of(call.k, call.k_scales),
        "v_run": run_of(call.v, call.v_scales),
    }
    rows, flops = count_rows(call.out), 2 * keys * pairs * (call.dim + call.value_dim // slices) // splits
    with program.writing(call.out) as result:
        parts = View("vectors", program.scratch((rows * splits, 4 * value_vectors + 4), float32)) if folds else result
        program.dispatch(
            "attention", groups * splits, _THREADS, arguments | {"out": parts}, turns // splits, flops, **options
        )
        if folds:
            _fold(program, call, parts, splits, result)


def _fold(program: Program, call: AttentionCall, parts: View, splits: int, out: View) -> None:
    """Sinks and the lse are left to this dispatch, since attention.wgsl has no bindings to spare."""
    rows, vectors = count_rows(call.out), vectors_in(call.out)
    with program.writing_numbers(call.lse and call.lse.expand_last()) as lse:
        arrays = {"parts": parts, "sinks": program.numbers(call.sinks), "out": out, "lse": lse}
        sizes = {"rows": rows, "vectors": vectors, "splits": splits, "heads": call.heads}
        program.dispatch_threads("splits", rows * max(1, vectors), arrays | sizes)


def _list_starts(program: Program, call: AttentionCall, pairs: int) -> View:
    """Has the device work out each sequence's first job, first token and number of keys."""
    starts = program.words(3 * (call.sequences + 2))
    arguments = {
        "sequences": call.sequences,
        "queries": call.queries,
        "group": call.group,
        "q_lens": program.numbers(call.q_lens),
        "kv_lens": program.numbers(call.kv_lens),
        "capacity": call.capacity,
        "starts": starts,
        "pairs": pairs,
    }
    program.dispatch("sequences", 1, 1, arguments, turns=2 * call.sequences + 8)
    return starts


def merge_attention(program: Program, out_a: Spec, lse_a: Spec, out_b: Spec, lse_b: Spec, out: Spec, lse: Spec) -> None:
    arguments = {
        "out_a": program.vectors(out_a),
        "lse_a": program.numbers(lse_a.expand_last()),
        "out_b": program.vectors(out_b),
        "lse_b": program.numbers(lse_b.expand_last()),
        "rows": lse.size,
        "vectors": vectors_in(out),
    }
    with program.writing(out) as result, program.writing_numbers(lse.expand_last()) as logs:
        program.dispatch("merge", lse.size, 32, arguments | {"out": result, "lse": logs}, vectors_in(out) // 32 + 16)
