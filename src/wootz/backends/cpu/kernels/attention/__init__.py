"""Attention, in one pass over the keys with an online softmax.

Lengths are data, so a first launch (`jobs`) reads them and lists the work. A sequence with many queries goes to
`prefill`, and one with few to `decode`. Dense attention is the paged kind with one page per sequence.
"""

from typing import Any

from wootz.backends.cpu.kernels.attention import decode, jobs, prefill
from wootz.backends.cpu.kernels.attention.problem import Problem
from wootz.backends.cpu.program import Program, row, rows, variable
from wootz.core.spec import Spec


def attention(program: Program, q: Spec, k: Spec, v: Spec, mask: Spec | None, **rest: Any) -> None:
    batch, queries, heads, _ = q.shape
    mask = mask and mask.broadcast_to((batch, heads, queries, k.shape[1]))
    _plan(program, q, k, v, sequences=batch, queries=queries, capacity=k.shape[1], mask=mask, **rest)


def paged_attention(program: Program, q: Spec, k_cache: Spec, v_cache: Spec, page_table: Spec, **rest: Any) -> None:
    sequences, pages = page_table.shape
    _plan(program, q, k_cache, v_cache, sequences, 1, pages * k_cache.shape[1], page_table=page_table, **rest)


def _plan(
    program: Program,
    q: Spec,
    k: Spec,
    v: Spec,
    sequences: int,
    queries: int,  # of each sequence, unless there are `q_lens`
    capacity: int,
    *,
    kv_lens: Spec | None,
    out: Spec,
    causal: bool,
    scale: float | None,
    window: int | None,
    softcap: float | None,
    q_lens: Spec | None = None,
    page_table: Spec | None = None,
    mask: Spec | None = None,
) -> None:
    heads, dim = q.shape[-2:]
    pages, page_size, kv_heads, _ = k.shape
    tokens = q.size // (heads * dim)
    numbers = {
        "heads": heads,
        "kv_heads": kv_heads,
        "pages": pages,
        "page_size": max(1, page_size),
        "causal": causal,
        "window": window or 2**62,
        "scale": dim**-0.5 if scale is None else scale,
        "softcap": softcap or 0.0,
    }
    arrays = rows(q, 2), rows(k, 3), rows(v, 3), rows(out, 2), rows(page_table), rows(mask, 3)
    problem = Problem(*arrays, **{name: variable(value) for name, value in numbers.items()})

    # Upper bounds of what the lengths can ask for.
    most_few = min(tokens, jobs.FEW * sequences) if q_lens or queries <= jobs.FEW else 0
    has_many = tokens > jobs.FEW if q_lens else queries > jobs.FEW
    most_tiles = tokens * (heads // kv_heads) // jobs.TILE_ROWS + sequences if has_many else 0
    most_parts = most_few * min(jobs.MAX_PARTS, -(-capacity // jobs.KEYS))
    # Heads share their keys unless a mask tells them apart.
    sharing = 1 if mask and mask.strides[1] else heads // kv_heads
    lists = jobs.Lists(*(jobs.new_list(program, most) for most in (most_tiles, most_parts, most_few)))
    lengths = jobs.Lengths(row(q_lens), row(kv_lens), *map(variable, (sequences, tokens, queries, capacity)))
    program.launch(jobs.list_jobs, 1, 0, problem, lengths, heads // sharing, lists)
    if most_tiles:
        prefill.plan(program, problem, lists.tiles, dim)
    if most_few:
        decode.plan(program, problem, lists, most_parts, k, v, heads, sharing)
