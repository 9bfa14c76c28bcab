"""Attention for one query at a time, which is bound by reading the cache.

An item is a part of the query's keys, for the heads that share them. Keys are read where they lie, with channels
in the lanes. A second launch merges the parts in order.
"""

import math
from typing import Any

from wootz.backends.cpu.isa import LANES, LINE, TARGET
from wootz.backends.cpu.jit import Record, routine
from wootz.backends.cpu.jit.tile import Tile
from wootz.backends.cpu.kernels.attention.jobs import KEYS, MAX_PARTS, Lists
from wootz.backends.cpu.kernels.attention.problem import LOWEST, Problem
from wootz.backends.cpu.program import Program, variable
from wootz.backends.cpu.simd.arrays import Row
from wootz.backends.cpu.simd.basics import (
    PAIR,
    VECTOR,
    Int,
    Shape,
    fma,
    full,
    leading,
    maximum,
    single,
    zeros,
)
from wootz.backends.cpu.simd.functions import exp_of_negative, softcap
from wootz.backends.cpu.simd.lanes import largest, row_totals, total
from wootz.backends.cpu.simd.memory import Pointer
from wootz.backends.cpu.simd.rowwise import PADDING
from wootz.backends.sizes import round_up
from wootz.core.dtypes import DType, float32, int64
from wootz.core.spec import Spec

_PEAK, _MASS, _SEEN = range(3)  # follow a partial result's channels
_SQUARE = Shape(LANES, LANES)


class _Tiling(Record):
    """A register tile is `breadth` tiles of `heads` rows: as many keys for the scores, or vectors of channels."""

    heads: int
    breadth: int
    dtype: DType  # of the keys and values as the tiles read them

    def zeros(self) -> tuple[Tile, ...]:
        return (zeros(Shape(self.heads, LANES)),) * self.breadth

    def rows(self, table: Pointer, first: Int) -> tuple[Pointer, ...]:
        return tuple(Pointer(table[first + j], self.dtype) for j in range(self.breadth))

    def add_scores(self, sums: Any, q: Pointer, pitch: Int, keys: tuple[Pointer, ...], c: Int) -> Any:
        queries = q.load(c, Shape(self.heads, LANES), pitch)
        return tuple(fma(queries, key.load(c, VECTOR), tile) for key, tile in zip(keys, sums, strict=True))

    def add_value(self, sums: Any, weights: Pointer, address: Int, c: Int) -> Any:
        column, value = weights.load(0, Shape(self.heads, 1), KEYS), Pointer(address, self.dtype)
        return tuple(fma(column, value.load(c + i * LANES, VECTOR), tile) for i, tile in enumerate(sums))

    def prefetch(self, address: Int, c: Int) -> None:
        """The `breadth` vectors from channel c on."""
        for i in range(0, self.breadth * LANES, LINE // self.dtype.itemsize):
            Pointer(address, self.dtype).prefetch(c + i)

    def load(self, source: Pointer, pitch: Int, factors: Pointer) -> tuple[Tile, ...]:
        column = factors.load(0, Shape(self.heads, 1))
        return tuple(source.load(i * LANES, Shape(self.heads, LANES), pitch) * column for i in range(self.breadth))

    def store(self, sums: tuple[Tile, ...], to: Pointer, pitch: Int) -> None:
        for i, tile in enumerate(sums):
            to.store(i * LANES, tile, pitch)


class _Partials(Record):
    """The state of the softmax of each part and head."""

    data: Pointer
    channels: Int  # padded
    pitch: Int
    groups: Int  # of heads that share their keys
    sharing: Int  # the heads of a group
    padded: Int  # to whole tiles

    def of(self, part: Int, group: Int, head: Int) -> Pointer:
        return self.data + ((part * self.groups + group) * self.padded + head) * self.pitch


class _Space(Record):
    q: Pointer  # [head, channel]
    tables: Pointer  # for this block and the next, the addresses of its keys and then of its values
    widened: Pointer  # [key, channel], for caches that the tiles cannot read
    widens: Int
    products: Pointer  # [head, key, lane]
    weights: Pointer  # [head, key]
    decays: Pointer


@routine
def _decode(
    first: int, last: int, problem: Problem, lists: Lists, tiling: _Tiling, partials: _Partials, space: _Space
) -> None:
    channels = partials.channels
    for item in range(first, last):
        part, group = item // partials.groups, item % partials.groups
        sequence, token, query, key, end = lists.parts[part]
        head = group * partials.sharing
        for h in range(partials.padded):
            q, state = problem.q[token, head + min(h, partials.sharing - 1)], partials.of(part, group, h)
            for c in range(0, channels, PADDING):
                space.q.store(h * channels + c, q.load(c, PAIR))
                state.store(c, zeros(PAIR))
            state[channels + _PEAK], state[channels + _MASS], state[channels + _SEEN] = LOWEST, 0.0, 0.0
        place = sequence, head // (problem.heads // problem.kv_heads), problem.mask[sequence, head, query]
        table, following = space.tables, space.tables + 2 * KEYS
        count = _locate(problem, place, key, end, table)
        while key < end and count >= 0:
            key += KEYS
            next_count = _locate(problem, place, key, end, following)
            if space.widens:
                _widen(problem, table, count, channels, space.widened)
            for h in range(0, partials.padded if count else 0, tiling.heads):
                state = partials.of(part, group, h)
                _score(tiling, space.q + h * channels, channels, table, count, space.products)
                for i in range(tiling.heads):
                    _weigh(problem, i, count, state + (i * partials.pitch + channels), space)
                _sum_values(tiling, table + KEYS, following, count, state, partials, space)
            table, following, count = following, table, next_count
        for h in range(partials.sharing if count < 0 else 0):
            state = partials.of(part, group, h) + channels
            state[_MASS], state[_SEEN] = math.nan, 1.0


@routine
def _locate(problem: Problem, place: tuple[int, int, Row], key: int, end: int, table: Pointer) -> int:
    """List a block's visible keys and values. Returns their number, or -1 if a page is out of range."""
    sequence, kv_head, mask = place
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
    for j in range(2 * count):
        entry, like = (j, problem.k.first) if j < count else (KEYS + j - count, problem.v.first)
        source = like.at(table[entry])
        for c in range(0, channels, PADDING):
            to.store(j * channels + c, source.load(c, PAIR))
        table[entry] = (to + j * channels).address


@routine
def _score(tiling: _Tiling, q: Pointer, channels: int, table: Pointer, count: int, products: Pointer) -> None:
    """The products of q with each key, still spread over the lanes. Meanwhile the values are fetched."""
    for j in range(count, count + -count % tiling.breadth):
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
def _weigh(problem: Problem, head: int, count: int, state: Pointer, space: _Space) -> None:
    weights, peaks = space.weights + head * KEYS, full(VECTOR, state[_PEAK])
    for j in range(0, count, LANES):
        scores = row_totals(space.products.load((head * KEYS + j) * LANES, _SQUARE)) * problem.scale
        scores = leading(softcap(scores, problem.softcap) if problem.softcap else scores, count - j, -math.inf)
        weights.store(j, scores)
        peaks = maximum(scores, peaks)
    peak, mass = largest(peaks), zeros(VECTOR)
    for j in range(0, count, LANES):
        weight = exp_of_negative(weights.load(j, VECTOR) - peak)
        weights.store(j, weight)
        mass += weight
    decay = exp_of_negative(state[_PEAK] - peak)
    space.decays[head], state[_PEAK], state[_SEEN] = decay, peak, 1.0
    state[_MASS] = state[_MASS] * decay + total(mass)


@routine
def _sum_values(
    tiling: _Tiling,
    values: Pointer,
    next_keys: Pointer,
    count: int,
    state: Pointer,
    partials: _Partials,
    space: _Space,
) -> None:
    for c in range(0, partials.channels, tiling.breadth * LANES):
        sums = tiling.load(state + c, partials.pitch, space.decays)
        for j in range(count):
            tiling.prefetch(next_keys[j], c)
            sums = tiling.add_value(sums, space.weights + j, values[j], c)
        tiling.store(sums, state + c, partials.pitch)


@routine
def _merge(first: int, last: int, problem: Problem, lists: Lists, partials: _Partials, shares: Pointer) -> None:
    """An item is a head of a query."""
    channels = partials.channels
    for item in range(first, last):
        token, begin, end, _, _ = lists.merges[item // problem.heads]
        head = item % problem.heads
        group, h = head // partials.sharing, head % partials.sharing
        peak, mass, seen = single(LOWEST), 0.0, False
        for part in range(begin, end):
            peak = maximum(partials.of(part, group, h)[channels + _PEAK], peak)
        for part in range(begin, end):
            state = partials.of(part, group, h) + channels
            shares[part - begin] = exp_of_negative(state[_PEAK] - peak)
            mass += shares[part - begin] * state[_MASS]
            seen |= state[_SEEN] > 0
        out = problem.out[token, head]
        for c in range(0, channels, PADDING):
            sums = zeros(PAIR)
            for part in range(begin, end):
                sums = fma(partials.of(part, group, h).load(c, PAIR), shares[part - begin], sums)
            out.store(c, sums * (1 / mass if seen else 0.0))


def plan(
    program: Program, problem: Problem, lists: Lists, parts: int, k: Spec, v: Spec, heads: int, sharing: int
) -> None:
    dim, tile_heads = k.shape[-1], -(-sharing // -(-sharing // 4))
    breadth = 4 if 5 * tile_heads < TARGET.registers else 2
    channels, padded = round_up(dim, breadth * LANES), round_up(sharing, tile_heads)
    is_readable = k.dtype == v.dtype and k.has_dense_rows and v.has_dense_rows and channels == dim
    tiling = _Tiling(tile_heads, breadth, k.dtype if is_readable else float32)
    pitch, groups = channels + LINE // 4, heads // sharing
    data = program.temp(parts * groups * padded * pitch)
    partials = _Partials(data, *map(variable, (channels, pitch, groups, sharing, padded)))
    space = _Space(
        q=program.scratch(padded * channels),
        tables=program.scratch(4 * KEYS, int64),
        widened=program.scratch(0 if is_readable else 2 * KEYS * channels),
        widens=variable(not is_readable),
        products=program.scratch(tile_heads * KEYS * LANES),
        weights=program.scratch(tile_heads * KEYS),
        decays=program.scratch(tile_heads),
    )
    program.launch(_decode, lists.parts.items, 4 * KEYS * dim, problem, lists, tiling, partials, space)
    program.launch(_merge, lists.merges.items, 4 * dim, problem, lists, partials, program.scratch(MAX_PARTS))
