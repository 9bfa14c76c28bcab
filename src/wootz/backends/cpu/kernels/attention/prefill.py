"""This kernel attends for many rows. Each has a lane to itself, so the softmax never crosses lanes.

A block of keys is widened to float32 once, and then serves all of an item's strips.
"""

import math

from wootz.backends.attention import AttentionCall
from wootz.backends.cpu.isa import LANES, TARGET
from wootz.backends.cpu.jit import Record, routine, traced
from wootz.backends.cpu.jit.tile import Tile
from wootz.backends.cpu.kernels.attention.blocks import (
    Table,
    gather_row_scales,
    list_block,
    list_following,
    new_table,
    prefetch_row,
    row_scales,
    widen,
)
from wootz.backends.cpu.kernels.attention.jobs import KEYS, STRIP, TILE_ROWS, Item, Job, JobList, item_of, split_end
from wootz.backends.cpu.kernels.attention.problem import LOWEST, QUAD, Problem
from wootz.backends.cpu.kernels.attention.states import MAX, SEEN, SUM, States, deliver, fold_of, new_states
from wootz.backends.cpu.program import Program, variable
from wootz.backends.cpu.simd.basics import VECTOR, Int, Shape, fma, full, maximum, where, zeros
from wootz.backends.cpu.simd.functions import exp_of_negative, softcap
from wootz.backends.cpu.simd.lanes import any_of, transposed
from wootz.backends.cpu.simd.memory import Pointer
from wootz.backends.cpu.simd.rowwise import PADDING, widen_row
from wootz.core.dtypes import int32
from wootz.core.sizes import round_up

_HEIGHT = 8 if TARGET.registers == 32 else 6  # the channels in a register tile
_TILE, _COLUMN, _ROW, _SQUARE = Shape(_HEIGHT, STRIP), Shape(_HEIGHT, 1), Shape(1, STRIP), Shape(LANES, LANES)
_SCORED = _HEIGHT // 2  # the keys in a tile of scores, which has two sums for each
_SCORES = Shape(_SCORED, STRIP)
_OVERHANG = Shape(1, 8)  # at least _HEIGHT channels


class _Softmax(Record):
    """This is the state of STRIP rows, which are the last axis of every field."""

    out: Pointer  # [channel]: the weighted sum of the values
    max: Pointer  # of the scores
    sum: Pointer  # of `exp(score - max)`

    def at(self, first_row: Int, pitch: Int) -> "_Softmax":
        return _Softmax(self.out + first_row * pitch, self.max + first_row, self.sum + first_row)


class _Strip(Record):
    q: Pointer  # [channel, row], in the order that `_store_halves` gives
    split: _Softmax  # over the keys of this split so far
    total: _Softmax  # over the splits before it
    seen: Pointer  # 1 once a key was visible
    begin: Pointer  # of the visible keys, counted from the item's first
    end: Pointer


class _Scratch(Record):
    strips: _Strip  # the first of an item's
    tables: tuple[Table, Table]  # of this block and the next
    k: Pointer  # [key, channel]; queries are transposed through it too
    v: Pointer
    weights: Pointer  # [key, row]: first the scores
    shown: Pointer  # [key, row]: 1 if the row sees the key
    results: States  # of a strip's rows
    k_channels: Int  # padded
    v_channels: Int
    pitch: Int  # from one key to the next

    def strip(self, first_row: Int) -> _Strip:
        first, pitch = self.strips, self.pitch
        softmaxes = first.split.at(first_row, pitch), first.total.at(first_row, pitch)
        words = first.seen + first_row, first.begin + first_row, first.end + first_row
        return _Strip(first.q + first_row * pitch, *softmaxes, *words)


class _Block(Record):
    first: Int  # its first key, counted from the sequence's first
    at: Int  # the same key, counted from the item's first
    count: Int
    table: Table
    following: Table
    to_prefetch: Int  # of the following keys


class _Edge(Record):
    """The edge is the last keys of a block, from the first that some row of a strip may not see."""

    first: Int
    end: Int


_block, _edge = traced(_Block), traced(_Edge)


@routine
def _prefill(first: int, last: int, problem: Problem, jobs: JobList[Job], partials: States, scratch: _Scratch) -> None:
    for index in range(first, last):
        item = item_of(problem, jobs, index)
        rows = item.rows
        key = origin = max(item.job.first_key, item.visible(problem, 0)[0])
        end = min(item.job.end_key, item.visible(problem, rows)[1])
        table, following = scratch.tables
        count = list_block(problem, item, key, end, table)
        for r in range(0, rows, STRIP):
            _start(problem, item, r, origin, end, scratch)
        while key < end:
            start, stop = key, min(end, split_end(key, problem.window))
            while key < stop:
                next_count = list_following(problem, jobs, index, key + count, end, following)
                _widen_block(problem, table, count, scratch)
                for r in range(0, rows, STRIP):
                    to_prefetch = next_count if r + STRIP >= rows else 0
                    _attend(problem, item, r, _block(key, key - origin, count, table, following, to_prefetch), scratch)
                key, table, following, count = key + count, following, table, next_count
            for r in range(0, rows, STRIP):
                if scratch.strip(r).end[STRIP - 1] > start - origin:
                    _fold(scratch.strip(r), scratch.v_channels)
        for r in range(0, rows, STRIP):
            _finish(problem, item, r, partials, scratch)


@routine
def _start(problem: Problem, item: Item, first: int, origin: int, stop: int, scratch: _Scratch) -> None:
    """Loads the queries of the strip that starts at row `first`, transposed, and clears its state."""
    strip = scratch.strip(first)
    for r in range(STRIP):
        query, head = item.locate(first + r)
        widen_row(problem.q[item.job.token + query, head], scratch.k + r * scratch.pitch)
        begin, end = problem.visible(query, item.job.queries, item.job.keys)
        strip.begin[r], strip.end[r] = max(begin - origin, 0), max(min(end, stop) - origin, 0)
    for r in range(0, STRIP, LANES):
        for c in range(0, scratch.k_channels, LANES):
            square = scratch.k.load(r * scratch.pitch + c, _SQUARE, scratch.pitch)
            _store_halves(transposed(square), strip.q + (c // 2 * STRIP + r), scratch.k_channels)
    for softmax in (strip.split, strip.total):
        for c in range(scratch.v_channels + _HEIGHT):
            softmax.out.store(c * STRIP, zeros(_ROW))
        softmax.max.store(0, full(_ROW, LOWEST))
        softmax.sum.store(0, zeros(_ROW))
    strip.seen.store(0, zeros(_ROW))


@routine
def _widen_block(problem: Problem, table: Table, count: int, scratch: _Scratch) -> None:
    for cache, entries, copies in ((problem.k, table.keys, scratch.k), (problem.v, table.values, scratch.v)):
        widen(cache, entries, count, copies, scratch.pitch)
        gather_row_scales(cache, entries, count)
    for j in range(count if scratch.v_channels % _HEIGHT else 0):  # the last tile of channels reaches past them
        scratch.v.store(j * scratch.pitch + scratch.v_channels, zeros(_OVERHANG))


@routine
def _attend(problem: Problem, item: Item, first_row: int, block: _Block, scratch: _Scratch) -> None:
    """Brings one strip up to date with a block of keys."""
    strip, at, weights = scratch.strip(first_row), block.at, scratch.weights
    count = min(block.count, strip.end[STRIP - 1] - at)
    if count <= 0 or at + count <= strip.begin[0]:
        return
    _score(problem, strip.q, count, block, scratch)
    for j in range(count if problem.k.has_row_scales else 0):
        weights.store(j * STRIP, weights.load(j * STRIP, _ROW) * row_scales(block.table.keys)[j])
    for j in range(count if problem.softcap else 0):
        weights.store(j * STRIP, softcap(weights.load(j * STRIP, _ROW), problem.softcap))
    seen_by_all = 0 if problem.mask.present or at < strip.begin[STRIP - 1] else min(max(strip.end[0] - at, 0), count)
    edge = _edge(seen_by_all, count)
    if seen_by_all:
        strip.seen.store(0, full(_ROW, 1.0))
    if seen_by_all < count:
        _apply_mask(problem, item, first_row, block, edge, scratch)
    rescale = _online_softmax(weights, count, strip.split)
    for j in range(count if problem.v.has_row_scales else 0):
        scaled = weights.load(j * STRIP, _ROW) * row_scales(block.table.values)[j]
        if j >= seen_by_all:  # a hidden value's scale may be NaN
            scaled = where(scratch.shown.load(j * STRIP, _ROW) > 0.0, scaled, 0.0)
        weights.store(j * STRIP, scaled)

    # A weight of 0 does not keep out a hidden value that is infinite or NaN.
    safe = count if _is_finite(edge, scratch) else seen_by_all
    for c in range(0, scratch.v_channels, _HEIGHT):
        sums = strip.split.out.load(c * STRIP, _TILE) * rescale
        strip.split.out.store(c * STRIP, _add_values(sums, scratch.v + c, scratch.pitch, weights, safe))
    for j in range(safe, count):
        for c in range(scratch.v_channels):
            row = strip.split.out.load(c * STRIP, _ROW)
            added = fma(scratch.v[j * scratch.pitch + c], weights.load(j * STRIP, _ROW), row)
            strip.split.out.store(c * STRIP, where(scratch.shown.load(j * STRIP, _ROW) > 0.0, added, row))


@routine
def _score(problem: Problem, q: Pointer, count: int, block: _Block, scratch: _Scratch) -> None:
    """Scores a block's keys, and meanwhile prefetches the next block.

    One pass takes the channels that are 0 and 1 modulo 4, and a second the others, so half of q has to stay in L1.
    """
    for half in range(2):
        queries = q + half * (scratch.k_channels // 2 * STRIP)
        for first in range(0, count, _SCORED):
            for j in range(first, min(first + _SCORED, block.to_prefetch)):
                if half:
                    prefetch_row(problem.v, block.following.values + j)
                else:
                    prefetch_row(problem.k, block.following.keys + j)
            k, scores = scratch.k + (first * scratch.pitch + 2 * half), scratch.weights + first * STRIP
            even = odd = zeros(_SCORES)
            for c in range(0, scratch.k_channels // 2, QUAD):
                even, odd = _add_channels(even, odd, k + 2 * c, scratch.pitch, queries + c * STRIP)
            scores.store(0, (scores.load(0, _SCORES) + (even + odd)) * problem.scale if half else even + odd)


@traced
def _add_channels(even: Tile, odd: Tile, k: Pointer, pitch: Int, q: Pointer) -> tuple[Tile, Tile]:
    for c in (0, 2):
        even = fma(k.load(2 * c, Shape(_SCORED, 1), pitch), q.load(c * STRIP, _ROW), even)
        odd = fma(k.load(2 * c + 1, Shape(_SCORED, 1), pitch), q.load((c + 1) * STRIP, _ROW), odd)
    return even, odd


@traced
def _store_halves(square: Tile, to: Pointer, channels: Int) -> None:
    """Stores some channels of a strip's queries: those that are 0 and 1 modulo 4 in the first half of all."""
    for c in range(square.rows):
        half, place = c % QUAD // 2, c // QUAD * 2 + c % 2
        to.store((half * (channels // 2) + place) * STRIP, square[c])


@routine
def _add_values(sums: Tile, v: Pointer, pitch: int, weights: Pointer, count: int) -> Tile:
    """Adds to `sums[c, r]` the sum over the keys j of `v[j, c] * weights[j, r]`."""
    for j in range(0, count - 1, 2):
        sums = fma(v.load(j * pitch, _COLUMN), weights.load(j * STRIP, _ROW), sums)
        sums = fma(v.load((j + 1) * pitch, _COLUMN), weights.load((j + 1) * STRIP, _ROW), sums)
    if count % 2:
        sums = fma(v.load((count - 1) * pitch, _COLUMN), weights.load((count - 1) * STRIP, _ROW), sums)
    return sums


@routine
def _online_softmax(weights: Pointer, count: int, state: _Softmax) -> Tile:
    """Turns the scores into weights, brings the max and the sum up to date, and returns the rescale."""
    for j in range(count, count + -count % QUAD):
        weights.store(j * STRIP, full(_ROW, -math.inf))
    even = odd = old_max = state.max.load(0, _ROW)
    for j in range(0, count, 2):
        even, odd = maximum(weights.load(j * STRIP, _ROW), even), maximum(weights.load((j + 1) * STRIP, _ROW), odd)
    new_max = maximum(even, odd)
    first = second = third = fourth = zeros(_ROW)
    for j in range(count + -count % QUAD):
        weight = exp_of_negative(weights.load(j * STRIP, _ROW) - new_max)
        weights.store(j * STRIP, weight)
        first, second, third, fourth = second, third, fourth, first + weight
    rescale = exp_of_negative(old_max - new_max)
    state.max.store(0, new_max)
    state.sum.store(0, fma(state.sum.load(0, _ROW), rescale, (first + third) + (second + fourth)))
    return rescale


@routine
def _apply_mask(problem: Problem, item: Item, first_row: int, block: _Block, edge: _Edge, scratch: _Scratch) -> None:
    """Marks the keys of the edge that each row sees, and sets its other scores to -inf."""
    strip, shown, has_mask, at = scratch.strip(first_row), scratch.shown, problem.mask.present, block.at
    for r in range(STRIP if has_mask else 0):
        query, head = item.locate(first_row + r)
        mask = problem.mask[item.job.sequence, head, query]
        for j in range(edge.first, edge.end):
            shown[j * STRIP + r] = mask.flag(block.first + j)
    begin, end, seen = strip.begin.load(0, _ROW), strip.end.load(0, _ROW), strip.seen.load(0, _ROW)
    for j in range(edge.first, edge.end):
        flags = shown.load(j * STRIP, _ROW) if has_mask else full(_ROW, 1.0)
        flags = where((begin <= at + j) & (end > at + j), flags, 0.0)
        shown.store(j * STRIP, flags)
        scratch.weights.store(j * STRIP, where(flags > 0.0, scratch.weights.load(j * STRIP, _ROW), -math.inf))
        seen = maximum(flags, seen)
    strip.seen.store(0, seen)


@routine
def _is_finite(edge: _Edge, scratch: _Scratch) -> bool:
    """Tells whether all of the edge's values are finite."""
    poison = zeros(VECTOR)
    for j in range(edge.first, edge.end):
        of_key = zeros(VECTOR)
        for c in range(0, scratch.v_channels, LANES):
            of_key = fma(scratch.v.load(j * scratch.pitch + c, VECTOR), 0.0, of_key)
        poison += of_key
    return not any_of(poison != 0.0)


@routine
def _fold(strip: _Strip, channels: int) -> None:
    """Folds a strip's split into its total, and starts the next split."""
    split, total = strip.split, strip.total
    fold = fold_of(total.max.load(0, _ROW), split.max.load(0, _ROW))
    for c in range(channels):
        total.out.store(c * STRIP, fold.add(total.out.load(c * STRIP, _ROW), split.out.load(c * STRIP, _ROW)))
        split.out.store(c * STRIP, zeros(_ROW))
    total.max.store(0, fold.max)
    total.sum.store(0, fold.add(total.sum.load(0, _ROW), split.sum.load(0, _ROW)))
    split.max.store(0, full(_ROW, LOWEST))
    split.sum.store(0, zeros(_ROW))


@routine
def _finish(problem: Problem, item: Item, first: int, partials: States, scratch: _Scratch) -> None:
    """Transposes a strip's totals into a state for each row, and delivers those."""
    strip, results = scratch.strip(first), scratch.results
    for r in range(0, STRIP, LANES):
        for c in range(0, scratch.v_channels, LANES):
            results[r].values.store(c, transposed(strip.total.out.load(c * STRIP + r, _SQUARE, STRIP)), results.pitch)
    for r in range(min(STRIP, item.rows - first)):
        words = results[r].words
        words[MAX], words[SUM], words[SEEN] = strip.total.max[r], strip.total.sum[r], strip.seen[r]
        deliver(problem, item, first + r, results[r], partials)


def plan(program: Program, call: AttentionCall, problem: Problem, jobs: JobList[Job], partials: States) -> None:
    k_channels, v_channels = round_up(call.dim, PADDING), round_up(call.value_dim, PADDING)
    pitch = max(k_channels, v_channels) + 16  # a power of two would crowd a block's keys into few sets of the cache
    rows = min(TILE_ROWS, round_up(call.queries * call.group, STRIP))
    split, total = (_Softmax(*map(program.scratch, (rows * pitch, rows, rows))) for _ in range(2))
    strips = _Strip(
        program.scratch(rows * pitch),
        split,
        total,
        seen=program.scratch(rows),
        begin=program.scratch(rows, int32),
        end=program.scratch(rows, int32),
    )
    scratch = _Scratch(
        strips,
        tables=(new_table(program), new_table(program)),
        k=program.scratch(round_up(KEYS, _SCORED) * pitch + PADDING),
        v=program.scratch(KEYS * pitch + PADDING),
        weights=program.scratch(round_up(KEYS, _SCORED) * STRIP),
        shown=program.scratch(KEYS * STRIP),
        results=new_states(program.scratch, STRIP, call),
        k_channels=variable(k_channels),
        v_channels=variable(v_channels),
        pitch=variable(pitch),
    )
    program.launch(_prefill, jobs.items, rows * KEYS * call.dim, problem, jobs, partials, scratch)
