"""A block is up to KEYS keys and values of one head. A table lists their addresses, whatever the pages."""

import math

from wootz.backends.cpu.isa import LANES, LINE
from wootz.backends.cpu.jit import Record, routine, traced
from wootz.backends.cpu.jit.tile import F32, I64, Tile
from wootz.backends.cpu.kernels.attention.jobs import KEYS, Item, Job, JobList, item_of
from wootz.backends.cpu.kernels.attention.problem import Cache, Problem
from wootz.backends.cpu.program import Program
from wootz.backends.cpu.simd.arrays import Row, Rows, as_row
from wootz.backends.cpu.simd.basics import PAIR, SCALAR, VECTOR, Int, Shape, iota, to_float32, zeros
from wootz.backends.cpu.simd.lanes import any_of
from wootz.backends.cpu.simd.memory import Pointer
from wootz.backends.cpu.simd.rowwise import fill_row, widen_row
from wootz.core.dtypes import float32, int8, int64

_AT_ONCE = LANES // 2  # the addresses in a vector
_ENTRIES = KEYS + LANES  # a vector of them may reach past the block's end
SCALES = _ENTRIES  # from a row's entry to that of its scales


class Table(Record):
    """A table lists a block's keys and their scales, and has room for `row_scales`. The same follows for the values."""

    keys: Pointer

    @property
    def values(self) -> Pointer:
        return self.keys + 3 * _ENTRIES

    @property
    def lost(self) -> Pointer:
        """This word says whether a page was out of range. The rows of such a page have the address 0."""
        return self.keys + 6 * _ENTRIES


def new_table(program: Program) -> Table:
    return Table(program.scratch(6 * _ENTRIES + 1, int64))


@traced
def _addresses(first: Int, step: Int) -> Tile:
    return iota(_AT_ONCE).astype(I64) * step + first


@routine
def list_block(problem: Problem, item: Item, first: int, end: int, table: Table) -> int:
    """Lists the keys from `first` to the end of its block, or to `end`, and returns their number."""
    count = min(KEYS - first % KEYS, end - first)
    j, index, offset = 0, first // problem.page_size, first % problem.page_size
    table.lost[0] = 0
    while j < count:
        page, run = problem.page(item.job.sequence, index), min(count - j, problem.page_size - offset)
        table.lost[0] |= page < 0
        _list_rows(problem.k.rows, page, offset, item.kv_head, run, table.keys + j)
        _list_rows(problem.v.rows, page, offset, item.kv_head, run, table.values + j)
        _list_rows(problem.k.scales, page, offset, item.kv_head, run, table.keys + (SCALES + j))
        _list_rows(problem.v.scales, page, offset, item.kv_head, run, table.values + (SCALES + j))
        j, index, offset = j + run, index + 1, 0
    return count


@routine
def list_following(problem: Problem, jobs: JobList[Job], index: int, first: int, end: int, table: Table) -> int:
    """Lists an item's next block. After its last comes the next item's first, to prefetch: it is likely ours too."""
    is_over = first == end and index + 1 < jobs.items[0]
    item = item_of(problem, jobs, index + 1 if is_over else index)
    first, end = (item.job.first_key, item.job.end_key) if is_over else (first, end)
    return list_block(problem, item, first, end, table)


@routine
def _list_rows(rows: Rows, page: int, offset: int, head: int, count: int, entries: Pointer) -> None:
    if rows.present:
        step = rows.strides[0] if page >= 0 else 0
        addresses = _addresses(rows[page, offset, head].address if page >= 0 else 0, step)
        for j in range(0, count, _AT_ONCE):
            entries.store(j, addresses)
            addresses += _AT_ONCE * step


@traced
def row_scales(entries: Pointer) -> Pointer:
    """Returns the place where `gather_row_scales` puts the scales of a table's keys, or of its values."""
    return (entries + 2 * _ENTRIES).cast(float32)


@routine
def gather_row_scales(cache: Cache, entries: Pointer, count: int) -> None:
    """Copies the listed rows' scales, if each has one. That of a lost row is NaN."""
    addresses, to = entries + SCALES, row_scales(entries)
    for first in range(0, count if cache.has_row_scales else 0, LANES):
        if first + LANES <= count and not any_of(addresses.load(first, VECTOR) != _adjacent_floats(addresses[first])):
            to.store(first, _load_floats(addresses[first], VECTOR))
        else:
            for j in range(first, min(first + LANES, count)):
                to[j] = _load_floats(addresses[j], SCALAR) if addresses[j] else to_float32(math.nan)


@traced
def _adjacent_floats(first: Int) -> Tile:
    return iota(LANES).astype(I64) * float32.itemsize + first


@traced
def _load_floats(address: Int, shape: Shape) -> Tile:
    return Pointer(address, float32).load(0, shape)


@traced
def bytes_at(address: Int) -> Pointer:
    return Pointer(address, int8)


@traced
def load_codes(address: Int, shape: Shape) -> Tile:
    """Loads int8 codes as float32."""
    return bytes_at(address).load(0, shape).astype(F32)


@routine
def prefetch_row(cache: Cache, entry: Pointer) -> None:
    """Prefetches the row that an entry of a table lists, if it is dense."""
    row = bytes_at(entry[0])
    for i in range(0, cache.rows.first.dense_size * cache.rows.first.step, LINE):
        row.prefetch(i)
    if cache.scales.present:
        bytes_at(entry[SCALES]).prefetch(0)


@routine
def widen(cache: Cache, entries: Pointer, count: int, to: Pointer, pitch: int) -> None:
    """Copies the listed rows to float32, with zeros up to a whole pair of vectors. A lost row becomes NaN.

    Row scales are left out.
    """
    for j in range(count):
        row, copy = cache.rows.first.at(entries[j]), to + j * pitch
        if row.address == 0:
            fill_row(as_row(copy, row.size), math.nan)
        elif cache.scales.present:
            _dequantize(row, cache.scales.first.at(entries[SCALES + j]), not cache.has_row_scales, copy)
        else:
            widen_row(row, copy)


@routine
def _dequantize(codes: Row, scales: Row, is_scaled: bool, to: Pointer) -> None:
    c, run = 0, codes.size // scales.size
    for g in range(scales.size):
        scale, end = to_float32(scales.number(g) if is_scaled else 1.0), c + run
        while c + LANES <= min(end, codes.dense_size):
            to.store(c, load_codes(codes.address + c, VECTOR) * scale)
            c += LANES
        while c < end:
            to[c] = load_codes(codes.address + c * codes.step, SCALAR) * scale
            c += 1
    if c % PAIR.width:
        to.store(c, zeros(PAIR))
