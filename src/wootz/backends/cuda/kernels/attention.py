"""This module plans flash.cu, prefill.cu, decode.cu and sequences.cu."""

from typing import Any, NamedTuple

from wootz.backends.attention import AttentionCall
from wootz.backends.cuda.arguments import Heads, Row, heads, row, tag
from wootz.backends.cuda.program import WARP, Kernel, Program, tile_bytes
from wootz.backends.sizes import has_vectors, power_of_two
from wootz.core.dtypes import float32, int64
from wootz.core.sizes import ceil_div
from wootz.core.spec import Spec

_TILE = 64  # pairs of a query and a head in a job of prefill
_FEW_QUERIES = 4  # of a sequence, on average
_DECODE_DIM = 8 * WARP
_WARPS = 16  # that fill a processor
_LEAST_SPLIT = 32  # keys
_MOST_SPLITS = 256  # of a query's keys


class Attention(NamedTuple):
    """This is the twin of the struct in attention.cuh, which explains the fields."""

    q: Heads
    k: Heads
    v: Heads
    out: Heads
    mask: Heads
    page_table: Heads
    kv_lens: Row
    starts: Spec | None
    sequences: int
    capacity: int
    queries: int
    pages: int
    page_size: int
    kv_heads: int
    group: int
    dim: int
    causal: bool
    window: int
    jobs: int
    per_query: int
    per_job: int


class Partials(NamedTuple):
    data: Spec | None
    splits: int


def attention(program: Program, **arguments: Any) -> None:
    _plan(program, AttentionCall.dense(**arguments))


def paged_attention(program: Program, **arguments: Any) -> None:
    _plan(program, AttentionCall.paged(**arguments))


def _plan(program: Program, call: AttentionCall) -> None:
    is_decode = call.dim <= _DECODE_DIM and call.queries <= _FEW_QUERIES * (call.sequences if call.q_lens else 1)
    problem = _describe(program, call, is_decode)
    if call.q_lens:
        program.launch(Kernel("sequences", "list_starts"), 1, WARP, problem, row(call.q_lens))
    cache_type = tag(call.k, call.k.dtype == call.v.dtype and has_vectors(8, call.k, call.v))
    if is_decode:
        _decode(program, call, problem, cache_type)
    else:
        _prefill(program, call, problem, cache_type)


def _describe(program: Program, call: AttentionCall, is_decode: bool) -> Attention:
    per_query, per_job = (1, 1) if is_decode else (call.group, _TILE)
    jobs = call.batch * ceil_div(call.queries * per_query, per_job)
    if call.q_lens and not is_decode:
        jobs += call.sequences  # each may end in a job that is not full
    return Attention(
        q=heads(call.q),
        k=heads(call.k),
        v=heads(call.v),
        out=heads(call.out),
        mask=heads(call.mask),
        page_table=heads(call.page_table and call.page_table.with_axis(1).with_axis(1)),
        kv_lens=row(call.kv_lens),
        starts=program.scratch((call.sequences + 2, 3), int64) if call.q_lens else None,
        sequences=call.sequences,
        capacity=call.capacity,
        queries=call.queries,
        pages=call.pages,
        page_size=call.page_size,
        kv_heads=call.kv_heads,
        group=call.group,
        dim=call.dim,
        causal=call.causal,
        window=call.window,
        jobs=jobs,
        per_query=per_query,
        per_job=per_job,
    )


def _prefill(program: Program, call: AttentionCall, problem: Attention, cache_type: str) -> None:
    query_type = tag(call.q, call.q.dtype == call.out.dtype and has_vectors(8, call.q, call.out))
    chunks = min(4, power_of_two(ceil_div(call.dim, _TILE)))
    padded, blocks = _TILE * chunks, problem.jobs * call.kv_heads
    arguments = problem, call.scale, call.softcap
    if program.traits.has_tensor_cores and query_type == cache_type in ("f16", "bf16") and call.dim <= padded:
        keys = 32 if padded == 256 else 64  # a step's scores share the registers with the sums
        kernel = Kernel("flash", "flash", (query_type, padded, keys))
        program.launch(kernel, blocks, 4 * WARP, *arguments, shared=tile_bytes(_TILE + 2 * keys, 2 * padded))
    else:
        kernel = Kernel("prefill", "prefill", (query_type, cache_type, chunks))
        program.launch(kernel, blocks * ceil_div(call.dim, padded), 256, *arguments)


def _decode(program: Program, call: AttentionCall, problem: Attention, cache_type: str) -> None:
    heads_per_warp, lanes = min(4, power_of_two(call.group)), power_of_two(ceil_div(call.dim, 8))
    warps = problem.jobs * call.kv_heads * ceil_div(call.group, heads_per_warp)
    # The lengths are not known here, so the number of splits follows from what the cache can hold.
    keys = min(call.capacity, call.window)
    splits = max(1, min(_WARPS * program.traits.processors // warps, keys // _LEAST_SPLIT, _MOST_SPLITS))
    rows = problem.jobs * call.heads
    partials = Partials(program.scratch((rows, splits, call.dim + 2), float32) if splits > 1 else None, splits)
    kernel = Kernel("decode", "decode", (cache_type, heads_per_warp))
    program.launch(kernel, ceil_div(warps * splits, 4), 4 * WARP, problem, partials, lanes, call.scale, call.softcap)
    if splits > 1:
        program.launch_across(Kernel("decode", "merge"), rows * call.dim, splits, problem, partials)
