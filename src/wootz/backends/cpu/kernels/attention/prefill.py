"""Attention for many queries. An item is a tile of rows, each a query and a head, over one KV head.

Each row has a lane to itself, so the softmax never crosses lanes and a key's load serves all the heads that share
it. Blocks of keys start at multiples of their size, so a row's bits do not depend on the tile that it falls in.
"""

import math

from wootz.backends.cpu.isa import LANES, TARGET
from wootz.backends.cpu.jit import Record, routine, traced
from wootz.backends.cpu.jit.tile import Tile
from wootz.backends.cpu.kernels.attention.jobs import STRIP, TILE_ROWS, List
from wootz.backends.cpu.kernels.attention.problem import LOWEST, Problem
from wootz.backends.cpu.program import Program, variable
from wootz.backends.cpu.simd.arrays import as_row
from wootz.backends.cpu.simd.basics import VECTOR, Int, Shape, fma, full, maximum, where, zeros
from wootz.backends.cpu.simd.functions import exp_of_negative, softcap
from wootz.backends.cpu.simd.lanes import any_of, transposed
from wootz.backends.cpu.simd.memory import Pointer
from wootz.backends.cpu.simd.rowwise import PADDING, fill_row, narrow_row, widen_row
from wootz.backends.sizes import round_up
from wootz.core.dtypes import int32

_KEYS = 96  # in a block of the online softmax
_HEIGHT = 8 if TARGET.registers == 32 else 6  # keys, or channels, in a register tile
_TILE, _COLUMN, _ROW, _SQUARE = Shape(_HEIGHT, STRIP), Shape(_HEIGHT, 1), Shape(1, STRIP), Shape(LANES, LANES)


_OVERHANG = Shape(1, 8)


class _Strip(Record):
    """The state of STRIP rows, which are the last axis of every field."""

    q: Pointer  # [channel]
    sums: Pointer  # [channel]
    peak: Pointer
    mass: Pointer
    seen: Pointer  # 1 once a key was visible
    begin: Pointer  # of the visible keys, counted from the tile's first
    end: Pointer


class _Space(Record):
    strips: _Strip  # the first of a tile's
    k: Pointer  # [key, channel]
    v: Pointer
    scores: Pointer  # [key, row]
    weights: Pointer
    channels: Int  # padded
    pitch: Int  # from one key to the next

    def strip(self, first_row: Int) -> _Strip:
        q, sums, *others = vars(self.strips).values()
        offset = first_row * self.pitch
        return _Strip(q + offset, sums + offset, *(field + first_row for field in others))


class _Job(Record):
    sequence: Int
    token: Int  # the sequence's first
    queries: Int
    keys: Int
    first_row: Int
    kv_head: Int
    group: Int  # query heads per KV head

    @property
    def rows(self) -> Int:
        return self.queries * self.group - self.first_row

    def locate(self, r: Int) -> tuple[Int, Int]:
        """The query and head of a row. Rows past the last repeat it."""
        row = self.first_row + where(r < self.rows, r, self.rows - 1)
        return row // self.group, self.kv_head * self.group + row % self.group


_job = traced(_Job)


@routine
def _prefill(first: int, last: int, problem: Problem, tiles: List, space: _Space) -> None:
    for item in range(first, last):
        sequence, token, queries, keys, first_row = tiles[item // problem.kv_heads]
        job = _job(
            sequence,
            token,
            queries,
            keys,
            first_row,
            item % problem.kv_heads,
            problem.heads // problem.kv_heads,
        )
        rows = min(job.rows, TILE_ROWS)
        origin = problem.visible(job.locate(0)[0], queries, keys)[0]
        end = problem.visible(job.locate(rows - 1)[0], queries, keys)[1]
        for r in range(0, rows, STRIP):
            _start(problem, job, r, origin, space)
        key = origin
        while key < end:
            count = min(_KEYS - key % _KEYS, end - key)
            _widen_keys(problem, job, key, count, space)
            for r in range(0, rows, STRIP):
                _attend(problem, job, r, key, key - origin, count, space)
            key += count
        for r in range(0, rows, STRIP):
            _finish(problem, job, r, space)


@routine
def _start(problem: Problem, job: _Job, first: int, origin: int, space: _Space) -> None:
    strip = space.strip(first)
    for r in range(STRIP):
        query, head = job.locate(first + r)
        widen_row(problem.q[job.token + query, head], space.k + r * space.pitch)
        begin, end = problem.visible(query, job.queries, job.keys)
        strip.begin[r], strip.end[r] = begin - origin, end - origin
    for r in range(0, STRIP, LANES):
        for c in range(0, space.channels, LANES):
            strip.q.store(c * STRIP + r, transposed(space.k.load(r * space.pitch + c, _SQUARE, space.pitch)), STRIP)
    for c in range(space.pitch):
        strip.sums.store(c * STRIP, zeros(_ROW))
    strip.peak.store(0, full(_ROW, LOWEST))
    strip.mass.store(0, zeros(_ROW))
    strip.seen.store(0, zeros(_ROW))


@routine
def _widen_keys(problem: Problem, job: _Job, first: int, count: int, space: _Space) -> None:
    j = 0
    while j < count:
        page, offset = problem.page(job.sequence, first + j), (first + j) % problem.page_size
        for slot in range(offset, min(problem.page_size, offset + count - j)):
            k, v = space.k + j * space.pitch, space.v + j * space.pitch
            if page < 0:
                fill_row(as_row(k, space.channels), math.nan)
                fill_row(as_row(v, space.channels), 0.0)
            else:
                widen_row(problem.k[page, slot, job.kv_head], k)
                widen_row(problem.v[page, slot, job.kv_head], v)
            v.store(space.channels, zeros(_OVERHANG))  # the last tile of channels reaches past them
            j += 1


@routine
def _attend(problem: Problem, job: _Job, first_row: int, first_key: int, at: int, count: int, space: _Space) -> None:
    """Bring one strip up to date with a block of keys, which is `at` keys from the tile's first."""
    strip = space.strip(first_row)
    count = min(count, strip.end[STRIP - 1] - at)
    if count <= 0 or at + count <= strip.begin[0]:
        return
    for j in range(0, count, _HEIGHT):
        products = _product(zeros(_TILE), space.k + j * space.pitch, space.pitch, 1, strip.q, space.channels)
        space.scores.store(j * STRIP, products * problem.scale)
    for j in range(count if problem.softcap else 0):
        space.scores.store(j * STRIP, softcap(space.scores.load(j * STRIP, _ROW), problem.softcap))
    is_partial = problem.mask.present or at < strip.begin[STRIP - 1] or at + count > strip.end[0]
    if is_partial:
        _hide(problem, job, first_row, first_key, at, count, space)
    else:
        strip.seen.store(0, full(_ROW, 1.0))

    peak = old_peak = strip.peak.load(0, _ROW)
    for j in range(count):
        peak = maximum(space.scores.load(j * STRIP, _ROW), peak)
    decay, mass = exp_of_negative(old_peak - peak), zeros(_ROW)
    for j in range(count):
        weights = exp_of_negative(space.scores.load(j * STRIP, _ROW) - peak)
        space.weights.store(j * STRIP, weights)
        mass += weights
    strip.peak.store(0, peak)
    strip.mass.store(0, fma(strip.mass.load(0, _ROW), decay, mass))

    # A weight of 0 does not keep out a hidden value that is infinite or NaN.
    is_unsafe = is_partial and not _is_finite(space, count)
    for c in range(0, space.channels, _HEIGHT):
        sums = strip.sums.load(c * STRIP, _TILE) * decay
        if is_unsafe:
            for j in range(count):
                added = fma(space.v.load(j * space.pitch + c, _COLUMN), space.weights.load(j * STRIP, _ROW), sums)
                sums = where(space.scores.load(j * STRIP, _ROW) == -math.inf, sums, added)
        else:
            sums = _product(sums, space.v + c, 1, space.pitch, space.weights, count)
        strip.sums.store(c * STRIP, sums)


@routine
def _product(sums: Tile, a: Pointer, row_step: int, step: int, b: Pointer, count: int) -> Tile:
    """`sums[i, r]` plus the sum over j of `a[i * row_step + j * step] * b[j, r]`."""
    for j in range(0, count - 1, 2):
        sums = fma(a.load(j * step, _COLUMN, row_step), b.load(j * STRIP, _ROW), sums)
        sums = fma(a.load((j + 1) * step, _COLUMN, row_step), b.load((j + 1) * STRIP, _ROW), sums)
    if count % 2:
        sums = fma(a.load((count - 1) * step, _COLUMN, row_step), b.load((count - 1) * STRIP, _ROW), sums)
    return sums


@routine
def _hide(problem: Problem, job: _Job, first_row: int, first_key: int, at: int, count: int, space: _Space) -> None:
    """Set the scores of hidden keys to -inf."""
    strip, shown = space.strip(first_row), space.weights
    has_mask = problem.mask.present
    for r in range(STRIP if has_mask else 0):
        query, head = job.locate(first_row + r)
        mask = problem.mask[job.sequence, head, query]
        for j in range(count):
            shown[j * STRIP + r] = mask.flag(first_key + j)
    begin, end, seen = strip.begin.load(0, _ROW), strip.end.load(0, _ROW), strip.seen.load(0, _ROW)
    for j in range(count):
        flags = shown.load(j * STRIP, _ROW) if has_mask else full(_ROW, 1.0)
        visible = (begin <= at + j) & (end > at + j) & (flags > 0.0)
        space.scores.store(j * STRIP, where(visible, space.scores.load(j * STRIP, _ROW), -math.inf))
        seen = where(visible, 1.0, seen)
    strip.seen.store(0, seen)


@routine
def _is_finite(space: _Space, count: int) -> bool:
    poison = zeros(VECTOR)
    for j in range(count):
        of_key = zeros(VECTOR)
        for c in range(0, space.channels, LANES):
            of_key = fma(space.v.load(j * space.pitch + c, VECTOR), 0.0, of_key)
        poison += of_key
    return not any_of(poison != 0.0)


@routine
def _finish(problem: Problem, job: _Job, first: int, space: _Space) -> None:
    strip = space.strip(first)
    for r in range(0, STRIP, LANES):
        inverse = where(strip.seen.load(r, VECTOR) > 0.0, 1.0 / strip.mass.load(r, VECTOR), 0.0)
        for c in range(0, space.channels, LANES):
            results = transposed(strip.sums.load(c * STRIP + r, _SQUARE, STRIP) * inverse)
            space.k.store(r * space.pitch + c, results, space.pitch)
    for r in range(min(STRIP, job.rows - first)):
        query, head = job.locate(first + r)
        narrow_row(space.k + r * space.pitch, problem.out[job.token + query, head])


def plan(program: Program, problem: Problem, tiles: List, dim: int) -> None:
    channels = round_up(dim, PADDING)
    pitch = channels + 16  # a power of two would crowd a block's keys into few sets of the cache
    strips = _Strip(
        *(program.scratch(TILE_ROWS * pitch) for _ in ("q", "sums")),
        *(program.scratch(TILE_ROWS) for _ in ("peak", "mass", "seen")),
        *(program.scratch(TILE_ROWS, int32) for _ in ("begin", "end")),
    )
    blocks = (program.scratch(_KEYS * width) for width in (pitch, pitch, STRIP, STRIP))
    space = _Space(strips, *blocks, *map(variable, (channels, pitch)))
    program.launch(_prefill, tiles.items, TILE_ROWS * _KEYS * dim, problem, tiles, space)
