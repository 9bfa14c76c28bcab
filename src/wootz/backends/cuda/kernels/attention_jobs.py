"""This module divides a call of attention into jobs and splits, and describes it as attention.cuh takes it."""

import math
from dataclasses import replace
from typing import NamedTuple

from wootz.backends.attention import AttentionCall
from wootz.backends.cuda.arguments import Heads, Row, heads, row
from wootz.backends.cuda.kernels.cache import run_of
from wootz.backends.cuda.program import Program
from wootz.core.dtypes import float32
from wootz.core.sizes import ceil_div, round_up
from wootz.core.spec import Spec

_MOST_JOINED = 96 << 10  # bytes of partial results that a block joins in one step


class Divisor(NamedTuple):
    value: int
    inverse: int

    @classmethod
    def of(cls, value: int) -> "Divisor":
        return cls(value, -1 if value <= 1 else (2**64 - 1) // value)  # -1 has the bits of 2**64 - 1


class Cache(NamedTuple):
    rows: Heads
    scales: Heads
    dim: int
    run: int


class Lengths(NamedTuple):
    q_lens: Row
    kv_lens: Row
    sequences: int
    capacity: int
    queries: int
    jobs: Divisor


class Attention(NamedTuple):
    """This is the twin of the struct in attention.cuh, which explains the fields."""

    q: Heads
    k: Cache
    v: Cache
    out: Heads
    lse: Heads
    mask: Heads
    page_table: Heads
    sinks: Row
    lengths: Lengths
    pages: int
    page_size: Divisor
    kv_heads: Divisor
    group: Divisor
    causal: bool
    window: int
    jobs: int
    splits: Divisor = Divisor.of(1)
    unsplit: int = 0
    fan_in: int = 1
    partials: Heads = heads(None)
    counters: Spec | None = None

    def blocks(self) -> int:
        return self.jobs * self.kv_heads.value * self.splits.value


def most_keys(call: AttentionCall) -> int:
    """Returns the most keys that a query can see. The lengths are not known here."""
    return min(call.capacity, call.window)


def count_jobs(call: AttentionCall, pairs: int) -> int:
    jobs = call.batch * ceil_div(call.queries * call.group, pairs)
    # With `q_lens` each sequence may end in a job that is not full, but no job is without a query.
    return min(jobs + call.sequences, call.queries * ceil_div(call.group, pairs)) if call.q_lens else jobs


def _by_query(call: AttentionCall, lse: Spec) -> Spec:
    """Views the lse with the axes of `out`."""
    return (lse if lse.ndim == 3 else lse.with_axis(0 if call.q_lens else 1)).expand_last()


def describe(call: AttentionCall, pairs: int) -> Attention:
    """A job has so many pairs of a query and a head."""
    k, v = (
        Cache(heads(rows), heads(scales), rows.shape[-1], run_of(rows, scales))
        for rows, scales in ((call.k, call.k_scales), (call.v, call.v_scales))
    )
    each = Divisor.of(ceil_div(call.queries * call.group, pairs))
    return Attention(
        q=heads(call.q),
        k=k,
        v=v,
        out=heads(call.out),
        lse=heads(call.lse and _by_query(call, call.lse)),
        mask=heads(call.mask),
        page_table=heads(call.page_table and call.page_table.with_axis(1).with_axis(1)),
        sinks=row(call.sinks),
        lengths=Lengths(row(call.q_lens), row(call.kv_lens), call.sequences, call.capacity, call.queries, each),
        pages=call.pages,
        page_size=Divisor.of(call.page_size),
        kv_heads=Divisor.of(call.kv_heads),
        group=Divisor.of(call.group),
        causal=call.causal,
        window=call.window,
        jobs=count_jobs(call, pairs),
    )


def describe_split(
    program: Program, call: AttentionCall, pairs: int, blocks: int, tile: int, unsplit: int
) -> Attention:
    """Splits the keys, in tiles of so many, among so many blocks a processor, if there are more than `unsplit`."""
    problem = describe(call, pairs)
    splits = min(blocks * program.traits.processors // problem.blocks(), ceil_div(most_keys(call), tile))
    if splits < 2 or most_keys(call) <= unsplit:
        return problem
    width = 4 + round_up(call.value_dim, 4)
    lines = min(pairs, call.group * ceil_div(call.queries, max(1, call.sequences) if call.q_lens else 1))
    fan_in = min(splits, max(math.isqrt(splits - 1) + 1, _MOST_JOINED // (4 * width * lines)))
    partials = program.scratch((*call.q.shape[:3], (splits + ceil_div(splits, fan_in)) * width), float32)
    if call.q_lens:  # where every sequence is in the one entry of the batch
        partials = replace(partials, strides=(0, *partials.strides[1:]))
    counters = program.counters(problem.blocks() * splits)
    return problem._replace(
        splits=Divisor.of(splits), unsplit=unsplit, fan_in=fan_in, partials=heads(partials), counters=counters
    )
