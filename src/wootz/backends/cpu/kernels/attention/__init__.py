"""Attention takes one pass over the keys, with an online softmax.

Lengths are data, so a first launch (`jobs`) reads them and lists the work. A sequence with many queries goes to
`prefill`, and one with few to `decode`.
"""

from typing import Any

from wootz.backends.attention import AttentionCall
from wootz.backends.cpu.kernels.attention import decode, jobs, prefill
from wootz.backends.cpu.kernels.attention.problem import Problem
from wootz.backends.cpu.program import Program, row, rows, variable
from wootz.core.sizes import ceil_div


def attention(program: Program, **arguments: Any) -> None:
    _plan(program, AttentionCall.dense(**arguments))


def paged_attention(program: Program, **arguments: Any) -> None:
    _plan(program, AttentionCall.paged(**arguments))


def _plan(program: Program, call: AttentionCall) -> None:
    problem = Problem(
        q=rows(call.q, 2),
        k=rows(call.k, 3),
        v=rows(call.v, 3),
        out=rows(call.out, 2),
        page_table=rows(call.page_table),
        mask=rows(call.mask and call.mask.transpose([0, 2, 1, 3]), 3),
        heads=variable(call.heads),
        kv_heads=variable(call.kv_heads),
        pages=variable(call.pages),
        page_size=variable(max(1, call.page_size)),
        causal=variable(call.causal),
        window=variable(call.window),
        scale=variable(call.scale),
        softcap=variable(call.softcap),
    )
    tokens = call.batch * call.queries
    lengths = jobs.Lengths(
        row(call.q_lens),
        row(call.kv_lens),
        sequences=variable(call.sequences),
        tokens=variable(tokens),
        queries=variable(call.queries),
        capacity=variable(call.capacity),
    )

    # The lists have room for the most that any lengths can ask for.
    may_prefill = call.queries > jobs.DECODE_QUERIES
    may_decode = call.q_lens is not None or not may_prefill
    most_tiles = tokens * call.group // jobs.TILE_ROWS + call.sequences if may_prefill else 0
    most_merges = min(tokens, jobs.DECODE_QUERIES * call.sequences) if may_decode else 0
    most_splits = most_merges * min(jobs.MAX_SPLITS, ceil_div(call.capacity, jobs.KEYS))
    lists = jobs.Lists(
        jobs.new_list(program, jobs.QueryTile, most_tiles),
        jobs.new_list(program, jobs.Split, most_splits),
        jobs.new_list(program, jobs.Merge, most_merges),
    )

    # Heads share their keys unless a mask tells them apart.
    sharing = 1 if call.mask and call.mask.strides[2] else call.group
    program.launch(jobs.list_jobs, 1, 0, problem, lengths, call.heads // sharing, lists)
    if most_tiles:
        prefill.plan(program, problem, lists.tiles, call.dim)
    if most_merges:
        decode.plan(program, call, problem, lists, most_splits, sharing)
