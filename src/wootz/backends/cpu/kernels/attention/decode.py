"""These kernels attend for one query at a time, which is bound by reading the cache.

An item is a split of the query's keys, for the heads that share them. Keys are read where they lie, with channels
in the lanes. A second launch merges the splits in order.
"""

import math

from wootz.backends.attention import AttentionCall
from wootz.backends.cpu.isa import LANES, LINE, TARGET
from wootz.backends.cpu.jit import Record, routine, traced
from wootz.backends.cpu.jit.tile import Tile
from wootz.backends.cpu.kernels.attention.jobs import KEYS, MAX_SPLITS, Lists
from wootz.backends.cpu.kernels.attention.problem import LOWEST, Problem
from wootz.backends.cpu.program import Program, variable
from wootz.backends.cpu.simd.arrays import Row
from wootz.backends.cpu.simd.basics import (
    PAIR,
    VECTOR,
    Int,
    Shape,
    fill_from,
    fma,
    full,
    maximum,
    to_float32,
    zeros,
)
from wootz.backends.cpu.simd.functions import exp_of_negative, softcap
from wootz.backends.cpu.simd.lanes import row_max, row_sum, row_sums_across
from wootz.backends.cpu.simd.memory import Pointer
from wootz.backends.cpu.simd.rowwise import PADDING
from wootz.core.dtypes import DType, float32, int64
from wootz.core.sizes import ceil_div, round_up

# The state of a split's softmax for one head is a row of float32:
#
#     weighted sum of the values (a word per channel) | max score | sum of exp(score - max) | 1 if a key was visible
_MAX, _SUM, _SEEN = range(3)
_SQUARE = Shape(LANES, LANES)
_Sums = tuple[Tile, ...]  # a register tile


class _Tiling(Record):
    """A register tile is `breadth` tiles of `heads` rows: as many keys for the scores, or vectors of channels."""

    heads: int
    breadth: int
    dtype: DType  # of the keys and values as the tiles read them

    def zeros(self) -> _Sums:
        return (zeros(Shape(self.heads, LANES)),) * self.breadth

    def rows(self, table: Pointer, first: Int) -> tuple[Pointer, ...]:
        """Points to the keys that a table lists from entry `first` on."""
        return tuple(Pointer(table[first + j], self.dtype) for j in range(self.breadth))

    def add_scores(self, sums: _Sums, q: Pointer, pitch: Int, keys: tuple[Pointer, ...], c: Int) -> _Sums:
        """Adds the products of the queries and the keys in one vector of channels, from c on."""
        queries = q.load(c, Shape(self.heads, LANES), pitch)
        return tuple(fma(queries, key.load(c, VECTOR), tile) for key, tile in zip(keys, sums, strict=True))

    def add_value(self, sums: _Sums, weights: Pointer, address: Int, c: Int) -> _Sums:
        """Adds the value at `address`, from channel c on, times each head's weight for it."""
        column, value = weights.load(0, Shape(self.heads, 1), KEYS), Pointer(address, self.dtype)
        return tuple(fma(column, value.load(c + i * LANES, VECTOR), tile) for i, tile in enumerate(sums))

    def prefetch(self, address: Int, c: Int) -> None:
        """Prefetches `breadth` vectors from channel c on."""
        for i in range(0, self.breadth * LANES, LINE // self.dtype.itemsize):
            Pointer(address, self.dtype).prefetch(c + i)

    def load(self, source: Pointer, pitch: Int, rescales: Pointer) -> _Sums:
        """Loads the sums so far, rescaled."""
        column = rescales.load(0, Shape(self.heads, 1))
        return tuple(source.load(i * LANES, Shape(self.heads, LANES), pitch) * column for i in range(self.breadth))

    def store(self, sums: _Sums, to: Pointer, pitch: Int) -> None:
        for i, tile in enumerate(sums):
            to.store(i * LANES, tile, pitch)


class _Partials(Record):
    """The partials hold the state of the softmax of each split and head."""

    data: Pointer
    channels: Int  # padded
    pitch: Int
    groups: Int  # of heads that share their keys
    sharing: Int  # the heads of a group
    padded: Int  # to whole tiles

    def of(self, split: Int, group: Int, head: Int) -> Pointer:
        return self.data + ((split * self.groups + group) * self.padded + head) * self.pitch


class _Scratch(Record):
    q: Pointer  # [head, channel]
    tables: Pointer  # for this block and the next, the addresses of its keys and then of its values
    widened: Pointer  # [key, channel], for caches that the tiles cannot read
    widens: Int  # whether this cache is one
    products: Pointer  # [head, key, lane]
    weights: Pointer  # [head, key]
    rescales: Pointer  # [head]: what the sums so far are multiplied by, now that the max has risen


class _Source(Record):
    """A source says whose keys an item reads, and which of them it may see."""

    sequence: Int
    kv_head: Int
    mask: Row


_source = traced(_Source)


@routine
def _decode(
    first: int, last: int, problem: Problem, lists: Lists, tiling: _Tiling, partials: _Partials, scratch: _Scratch
) -> None:
    """Attends to a split's keys, a block at a time, and leaves the state of its softmax in the partials."""
    channels = partials.channels
    for item in range(first, last):
        split, group = item // partials.groups, item % partials.groups
        job = lists.splits[split]
        key, end = job.first_key, job.end_key
        head = group * partials.sharing
        for h in range(partials.padded):
            q, state = problem.q[job.token, head + min(h, partials.sharing - 1)], partials.of(split, group, h)
            for c in range(0, channels, PADDING):
                scratch.q.store(h * channels + c, q.load(c, PAIR))
                state.store(c, zeros(PAIR))
            state[channels + _MAX], state[channels + _SUM], state[channels + _SEEN] = LOWEST, 0.0, 0.0
        kv_head = head // (problem.heads // problem.kv_heads)
        source = _source(job.sequence, kv_head, problem.mask[job.sequence, head, job.query])
        table, following = scratch.tables, scratch.tables + 2 * KEYS
        count = _list_keys(problem, source, key, end, table)
        while key < end and count >= 0:
            key += KEYS
            next_count = _list_keys(problem, source, key, end, following)
            if scratch.widens:
                _widen(problem, table, count, channels, scratch.widened)
            for h in range(0, partials.padded if count else 0, tiling.heads):
                state = partials.of(split, group, h)
                _score(tiling, scratch.q + h * channels, channels, table, count, scratch.products)
                for i in range(tiling.heads):
                    _online_softmax(problem, i, count, state + (i * partials.pitch + channels), scratch)
                _sum_values(tiling, table + KEYS, following, count, state, partials, scratch)
            table, following, count = following, table, next_count
        for h in range(partials.sharing if count < 0 else 0):  # a page was out of range
            state = partials.of(split, group, h) + channels
            state[_SUM], state[_SEEN] = math.nan, 1.0


@routine
def _list_keys(problem: Problem, source: _Source, key: int, end: int, table: Pointer) -> int:
    """Lists the addresses of a block's visible keys and values.

    It returns their number, or -1 if a page is out of range.
    """
    sequence, kv_head, mask = source.sequence, source.kv_head, source.mask
    count, end = 0, min(end, key + KEYS)
    while key < end:
        page, offset = problem.page(sequence, key), key % problem.page_size
        if page < 0:
            return -1
        k, v = problem.k[page, offset, kv_head].address, problem.v[page, offset, kv_head].address
        for j in range(min(end - key, problem.page_size - offset)):
            if not mask.present or mask.flag(key):
                table[count], table[KEYS + count] = k + j * problem.k.strides[0], v + j * problem.v.strides[0]
                count += 1
            key += 1
    return count


@routine
def _widen(problem: Problem, table: Pointer, count: int, channels: int, to: Pointer) -> None:
    """Copies the listed keys and values to float32, and lists the copies in their place."""
    for j in range(2 * count):
        entry, like = (j, problem.k.first) if j < count else (KEYS + j - count, problem.v.first)
        source = like.at(table[entry])
        for c in range(0, channels, PADDING):
            to.store(j * channels + c, source.load(c, PAIR))
        table[entry] = (to + j * channels).address


@routine
def _score(tiling: _Tiling, q: Pointer, channels: int, table: Pointer, count: int, products: Pointer) -> None:
    """Multiplies q by each key, and leaves the products spread over the lanes. Meanwhile it prefetches the values."""
    for j in range(count, count + -count % tiling.breadth):  # pad the last tile with any key
        table[j] = table[0]
    for j in range(0, count, tiling.breadth):
        keys, sums = tiling.rows(table, j), tiling.zeros()
        for c in range(0, channels, tiling.breadth * LANES):
            for i in range(tiling.breadth):
                tiling.prefetch(table[KEYS + j + i], c)
        for c in range(0, channels, LANES):
            sums = tiling.add_scores(sums, q, channels, keys, c)
        tiling.store(sums, products + j * LANES, KEYS * LANES)


@routine
def _online_softmax(problem: Problem, head: int, count: int, state: Pointer, scratch: _Scratch) -> None:
    """Turns one head's products into weights, and brings its max and sum up to date."""
    weights, maxes = scratch.weights + head * KEYS, full(VECTOR, state[_MAX])
    for j in range(0, count, LANES):
        scores = row_sums_across(scratch.products.load((head * KEYS + j) * LANES, _SQUARE)) * problem.scale
        scores = fill_from(softcap(scores, problem.softcap) if problem.softcap else scores, count - j, -math.inf)
        weights.store(j, scores)
        maxes = maximum(scores, maxes)
    new_max, exp_sum = row_max(maxes), zeros(VECTOR)
    for j in range(0, count, LANES):
        weight = exp_of_negative(weights.load(j, VECTOR) - new_max)
        weights.store(j, weight)
        exp_sum += weight
    rescale = exp_of_negative(state[_MAX] - new_max)
    scratch.rescales[head], state[_MAX], state[_SEEN] = rescale, new_max, 1.0
    state[_SUM] = state[_SUM] * rescale + row_sum(exp_sum)


@routine
def _sum_values(
    tiling: _Tiling,
    values: Pointer,
    next_keys: Pointer,
    count: int,
    state: Pointer,
    partials: _Partials,
    scratch: _Scratch,
) -> None:
    """Rescales the sums and adds the weighted values. Meanwhile it prefetches the next block's keys."""
    for c in range(0, partials.channels, tiling.breadth * LANES):
        sums = tiling.load(state + c, partials.pitch, scratch.rescales)
        for j in range(count):
            tiling.prefetch(next_keys[j], c)
            sums = tiling.add_value(sums, scratch.weights + j, values[j], c)
        tiling.store(sums, state + c, partials.pitch)


@routine
def _merge(first: int, last: int, problem: Problem, lists: Lists, partials: _Partials, rescales: Pointer) -> None:
    """Rescales the splits to their common max, adds them up and normalizes. An item is a head of a query."""
    channels = partials.channels
    for item in range(first, last):
        job = lists.merges[item // problem.heads]
        begin, end = job.first_split, job.end_split
        head = item % problem.heads
        group, h = head // partials.sharing, head % partials.sharing
        new_max, exp_sum, seen = to_float32(LOWEST), 0.0, False
        for split in range(begin, end):
            new_max = maximum(partials.of(split, group, h)[channels + _MAX], new_max)
        for split in range(begin, end):
            state = partials.of(split, group, h) + channels
            rescales[split - begin] = exp_of_negative(state[_MAX] - new_max)
            exp_sum += rescales[split - begin] * state[_SUM]
            seen |= state[_SEEN] > 0
        out = problem.out[job.token, head]
        for c in range(0, channels, PADDING):
            sums = zeros(PAIR)
            for split in range(begin, end):
                sums = fma(partials.of(split, group, h).load(c, PAIR), rescales[split - begin], sums)
            out.store(c, sums * (1 / exp_sum if seen else 0.0))


def plan(program: Program, call: AttentionCall, problem: Problem, lists: Lists, splits: int, sharing: int) -> None:
    """Launches the decoding of at most so many `splits`, in which `sharing` heads read each key together."""
    k, v, dim = call.k, call.v, call.dim
    tile_heads = ceil_div(sharing, ceil_div(sharing, 4))  # the fewest equal tiles of at most four heads
    breadth = 4 if 5 * tile_heads < TARGET.registers else 2  # so that the sums and the queries fit the registers
    channels, padded = round_up(dim, breadth * LANES), round_up(sharing, tile_heads)
    is_readable = k.dtype == v.dtype and k.has_dense_rows and v.has_dense_rows and channels == dim
    tiling = _Tiling(tile_heads, breadth, k.dtype if is_readable else float32)
    pitch, groups = channels + LINE // 4, call.heads // sharing
    data = program.temp(splits * groups * padded * pitch)
    partials = _Partials(
        data, variable(channels), variable(pitch), variable(groups), variable(sharing), variable(padded)
    )
    scratch = _Scratch(
        q=program.scratch(padded * channels),
        tables=program.scratch(4 * KEYS, int64),
        widened=program.scratch(0 if is_readable else 2 * KEYS * channels),
        widens=variable(not is_readable),
        products=program.scratch(tile_heads * KEYS * LANES),
        weights=program.scratch(tile_heads * KEYS),
        rescales=program.scratch(tile_heads),
    )
    program.launch(_decode, lists.splits.items, 4 * KEYS * dim, problem, lists, tiling, partials, scratch)
    program.launch(_merge, lists.merges.items, 4 * dim, problem, lists, partials, program.scratch(MAX_SPLITS))
