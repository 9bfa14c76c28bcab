"""This kernel attends for many queries. An item is a tile of rows, each a query and a head, over one KV head.

Each row has a lane to itself, so the softmax never crosses lanes and a key's load serves all the heads that share
it. Blocks of keys start at multiples of their size, so a row's bits do not depend on the tile that it falls in.
"""

import math

from wootz.backends.cpu.isa import LANES, TARGET
from wootz.backends.cpu.jit import Record, routine, traced
from wootz.backends.cpu.jit.tile import Tile
from wootz.backends.cpu.kernels.attention.jobs import STRIP, TILE_ROWS, JobList, QueryTile
from wootz.backends.cpu.kernels.attention.problem import LOWEST, Problem
from wootz.backends.cpu.program import Program, variable
from wootz.backends.cpu.simd.arrays import as_row
from wootz.backends.cpu.simd.basics import VECTOR, Int, Shape, fma, full, maximum, where, zeros
from wootz.backends.cpu.simd.functions import exp_of_negative, softcap
from wootz.backends.cpu.simd.lanes import any_of, transposed
from wootz.backends.cpu.simd.memory import Pointer
from wootz.backends.cpu.simd.rowwise import PADDING, fill_row, narrow_row, widen_row
from wootz.core.dtypes import int32
from wootz.core.sizes import round_up

_KEYS = 96  # in a block of the online softmax
_HEIGHT = 8 if TARGET.registers == 32 else 6  # keys, or channels, in a register tile
_TILE, _COLUMN, _ROW, _SQUARE = Shape(_HEIGHT, STRIP), Shape(_HEIGHT, 1), Shape(1, STRIP), Shape(LANES, LANES)
_OVERHANG = Shape(1, 8)  # at least _HEIGHT channels


class _Strip(Record):
    """A strip holds the state of STRIP rows, which are the last axis of every field."""

    q: Pointer  # [channel]
    out: Pointer  # [channel]: the weighted sum of the values so far
    max: Pointer  # of the scores so far
    sum: Pointer  # of `exp(score - max)`
    seen: Pointer  # 1 once a key was visible
    begin: Pointer  # of the visible keys, counted from the tile's first
    end: Pointer


class _Scratch(Record):
    strips: _Strip  # the first of a tile's
    k: Pointer  # [key, channel]; queries and results are transposed through it too
    v: Pointer
    scores: Pointer  # [key, row]
    weights: Pointer
    channels: Int  # padded
    pitch: Int  # from one key to the next

    def strip(self, first_row: Int) -> _Strip:
        q, out, *others = vars(self.strips).values()
        offset = first_row * self.pitch
        return _Strip(q + offset, out + offset, *(field + first_row for field in others))


class _Job(Record):
    """A job is a tile of rows over one KV head."""

    tile: QueryTile
    kv_head: Int
    group: Int  # query heads per KV head

    @property
    def rows(self) -> Int:
        return self.tile.queries * self.group - self.tile.first_row

    def locate(self, r: Int) -> tuple[Int, Int]:
        """Returns the query and head of a row. Rows past the last repeat it."""
        row = self.tile.first_row + where(r < self.rows, r, self.rows - 1)
        return row // self.group, self.kv_head * self.group + row % self.group


class _Keys(Record):
    """These are the keys of one block."""

    first: Int  # counted from the sequence's first key
    at: Int  # the same key, counted from the first that the tile sees
    count: Int


_job, _keys = traced(_Job), traced(_Keys)


@routine
def _prefill(first: int, last: int, problem: Problem, tiles: JobList[QueryTile], scratch: _Scratch) -> None:
    for item in range(first, last):
        tile = tiles[item // problem.kv_heads]
        job = _job(tile, item % problem.kv_heads, problem.heads // problem.kv_heads)
        rows = min(job.rows, TILE_ROWS)
        origin = problem.visible(job.locate(0)[0], tile.queries, tile.keys)[0]
        end = problem.visible(job.locate(rows - 1)[0], tile.queries, tile.keys)[1]
        for r in range(0, rows, STRIP):
            _start(problem, job, r, origin, scratch)
        key = origin
        while key < end:
            count = min(_KEYS - key % _KEYS, end - key)
            _widen_keys(problem, job, key, count, scratch)
            for r in range(0, rows, STRIP):
                _attend(problem, job, r, _keys(key, key - origin, count), scratch)
            key += count
        for r in range(0, rows, STRIP):
            _finish(problem, job, r, scratch)


@routine
def _start(problem: Problem, job: _Job, first: int, origin: int, scratch: _Scratch) -> None:
    """Loads the queries of the strip that starts at row `first`, transposed, and clears its state."""
    strip = scratch.strip(first)
    for r in range(STRIP):
        query, head = job.locate(first + r)
        widen_row(problem.q[job.tile.token + query, head], scratch.k + r * scratch.pitch)
        begin, end = problem.visible(query, job.tile.queries, job.tile.keys)
        strip.begin[r], strip.end[r] = begin - origin, end - origin
    for r in range(0, STRIP, LANES):
        for c in range(0, scratch.channels, LANES):
            square = scratch.k.load(r * scratch.pitch + c, _SQUARE, scratch.pitch)
            strip.q.store(c * STRIP + r, transposed(square), STRIP)
    for c in range(scratch.pitch):
        strip.out.store(c * STRIP, zeros(_ROW))
    strip.max.store(0, full(_ROW, LOWEST))
    strip.sum.store(0, zeros(_ROW))
    strip.seen.store(0, zeros(_ROW))


@routine
def _widen_keys(problem: Problem, job: _Job, first: int, count: int, scratch: _Scratch) -> None:
    """Copies a block of keys and values to float32. A page that is out of range gives keys of NaN."""
    j = 0
    while j < count:
        page, offset = problem.page(job.tile.sequence, first + j), (first + j) % problem.page_size
        for slot in range(offset, min(problem.page_size, offset + count - j)):
            k, v = scratch.k + j * scratch.pitch, scratch.v + j * scratch.pitch
            if page < 0:
                fill_row(as_row(k, scratch.channels), math.nan)
                fill_row(as_row(v, scratch.channels), 0.0)
            else:
                widen_row(problem.k[page, slot, job.kv_head], k)
                widen_row(problem.v[page, slot, job.kv_head], v)
            v.store(scratch.channels, zeros(_OVERHANG))  # the last tile of channels reaches past them
            j += 1


@routine
def _attend(problem: Problem, job: _Job, first_row: int, keys: _Keys, scratch: _Scratch) -> None:
    """Brings one strip up to date with a block of keys."""
    strip = scratch.strip(first_row)
    at = keys.at
    count = min(keys.count, strip.end[STRIP - 1] - at)
    if count <= 0 or at + count <= strip.begin[0]:
        return
    for j in range(0, count, _HEIGHT):
        products = _product(zeros(_TILE), scratch.k + j * scratch.pitch, scratch.pitch, 1, strip.q, scratch.channels)
        scratch.scores.store(j * STRIP, products * problem.scale)
    for j in range(count if problem.softcap else 0):
        scratch.scores.store(j * STRIP, softcap(scratch.scores.load(j * STRIP, _ROW), problem.softcap))
    is_partial = problem.mask.present or at < strip.begin[STRIP - 1] or at + count > strip.end[0]
    if is_partial:
        _apply_mask(problem, job, first_row, _keys(keys.first, at, count), scratch)
    else:
        strip.seen.store(0, full(_ROW, 1.0))

    new_max = old_max = strip.max.load(0, _ROW)
    for j in range(count):
        new_max = maximum(scratch.scores.load(j * STRIP, _ROW), new_max)
    rescale, block_sum = exp_of_negative(old_max - new_max), zeros(_ROW)
    for j in range(count):
        weights = exp_of_negative(scratch.scores.load(j * STRIP, _ROW) - new_max)
        scratch.weights.store(j * STRIP, weights)
        block_sum += weights
    strip.max.store(0, new_max)
    strip.sum.store(0, fma(strip.sum.load(0, _ROW), rescale, block_sum))

    # A weight of 0 does not keep out a hidden value that is infinite or NaN.
    is_unsafe = is_partial and not _is_finite(scratch, count)
    for c in range(0, scratch.channels, _HEIGHT):
        sums = strip.out.load(c * STRIP, _TILE) * rescale
        if is_unsafe:
            for j in range(count):
                added = fma(scratch.v.load(j * scratch.pitch + c, _COLUMN), scratch.weights.load(j * STRIP, _ROW), sums)
                sums = where(scratch.scores.load(j * STRIP, _ROW) == -math.inf, sums, added)
        else:
            sums = _product(sums, scratch.v + c, 1, scratch.pitch, scratch.weights, count)
        strip.out.store(c * STRIP, sums)


@routine
def _product(sums: Tile, a: Pointer, row_step: int, step: int, b: Pointer, count: int) -> Tile:
    """Adds to `sums[i, r]` the sum over j of `a[i * row_step + j * step] * b[j, r]`."""
    for j in range(0, count - 1, 2):
        sums = fma(a.load(j * step, _COLUMN, row_step), b.load(j * STRIP, _ROW), sums)
        sums = fma(a.load((j + 1) * step, _COLUMN, row_step), b.load((j + 1) * STRIP, _ROW), sums)
    if count % 2:
        sums = fma(a.load((count - 1) * step, _COLUMN, row_step), b.load((count - 1) * STRIP, _ROW), sums)
    return sums


@routine
def _apply_mask(problem: Problem, job: _Job, first_row: int, keys: _Keys, scratch: _Scratch) -> None:
    """Sets the scores of hidden keys to -inf."""
    strip, shown = scratch.strip(first_row), scratch.weights
    has_mask, at, count = problem.mask.present, keys.at, keys.count
    for r in range(STRIP if has_mask else 0):
        query, head = job.locate(first_row + r)
        mask = problem.mask[job.tile.sequence, head, query]
        for j in range(count):
            shown[j * STRIP + r] = mask.flag(keys.first + j)
    begin, end, seen = strip.begin.load(0, _ROW), strip.end.load(0, _ROW), strip.seen.load(0, _ROW)
    for j in range(count):
        flags = shown.load(j * STRIP, _ROW) if has_mask else full(_ROW, 1.0)
        visible = (begin <= at + j) & (end > at + j) & (flags > 0.0)
        scratch.scores.store(j * STRIP, where(visible, scratch.scores.load(j * STRIP, _ROW), -math.inf))
        seen = where(visible, 1.0, seen)
    strip.seen.store(0, seen)


@routine
def _is_finite(scratch: _Scratch, count: int) -> bool:
    """Tells whether all of the block's values are finite."""
    poison = zeros(VECTOR)
    for j in range(count):
        of_key = zeros(VECTOR)
        for c in range(0, scratch.channels, LANES):
            of_key = fma(scratch.v.load(j * scratch.pitch + c, VECTOR), 0.0, of_key)
        poison += of_key
    return not any_of(poison != 0.0)


@routine
def _finish(problem: Problem, job: _Job, first: int, scratch: _Scratch) -> None:
    """Divides a strip's results by their sums, and stores them."""
    strip = scratch.strip(first)
    for r in range(0, STRIP, LANES):
        inverse = where(strip.seen.load(r, VECTOR) > 0.0, 1.0 / strip.sum.load(r, VECTOR), 0.0)
        for c in range(0, scratch.channels, LANES):
            results = transposed(strip.out.load(c * STRIP + r, _SQUARE, STRIP) * inverse)
            scratch.k.store(r * scratch.pitch + c, results, scratch.pitch)
    for r in range(min(STRIP, job.rows - first)):
        query, head = job.locate(first + r)
        narrow_row(scratch.k + r * scratch.pitch, problem.out[job.tile.token + query, head])


def plan(program: Program, problem: Problem, tiles: JobList[QueryTile], dim: int) -> None:
    channels = round_up(dim, PADDING)
    pitch = channels + 16  # a power of two would crowd a block's keys into few sets of the cache
    strips = _Strip(
        q=program.scratch(TILE_ROWS * pitch),
        out=program.scratch(TILE_ROWS * pitch),
        max=program.scratch(TILE_ROWS),
        sum=program.scratch(TILE_ROWS),
        seen=program.scratch(TILE_ROWS),
        begin=program.scratch(TILE_ROWS, int32),
        end=program.scratch(TILE_ROWS, int32),
    )
    scratch = _Scratch(
        strips,
        k=program.scratch(_KEYS * pitch),
        v=program.scratch(_KEYS * pitch),
        scores=program.scratch(_KEYS * STRIP),
        weights=program.scratch(_KEYS * STRIP),
        channels=variable(channels),
        pitch=variable(pitch),
    )
    program.launch(_prefill, tiles.items, TILE_ROWS * _KEYS * dim, problem, tiles, scratch)
