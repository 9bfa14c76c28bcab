"""This is `write_kv`. An item is a head, so that of two tokens with one slot, the same thread writes both, in order."""

import math

from wootz.backends.cpu.isa import LANES
from wootz.backends.cpu.jit import Record, routine, traced
from wootz.backends.cpu.jit.tile import I8, I32, Tile
from wootz.backends.cpu.program import Program, per_row, rows
from wootz.backends.cpu.simd.arrays import Row, Rows
from wootz.backends.cpu.simd.basics import VECTOR, Float, Int, absolute, maximum, minimum, to_float32, where, zeros
from wootz.backends.cpu.simd.functions import ROUNDER
from wootz.backends.cpu.simd.lanes import any_of, row_max
from wootz.backends.cpu.simd.memory import Pointer, local
from wootz.backends.cpu.simd.rowwise import copy_row
from wootz.core.dtypes import DType, float32, int8
from wootz.core.spec import Spec

_LARGEST_CODE = 127.0


class _Half(Record):
    """These are the arrays of the keys, or of the values."""

    new: Rows
    cache: Rows
    scales: Rows


class _Element(Record):
    """This gives a routine a pointer to an element of a row."""

    dtype: DType

    def of(self, row: Row, index: Int) -> Pointer:
        return Pointer(row.address + index * row.step, self.dtype)


_CODE, _SCALE = _Element(int8), _Element(float32)


@routine
def _write_kv(
    first: int, last: int, halves: tuple[_Half, _Half], slots: Rows, tokens: int, pages: int, page_size: int
) -> None:
    for half in halves:
        for token in range(tokens):
            slot = slots[token].integer(0)
            if 0 <= slot < pages * page_size:
                page, offset = slot // page_size, slot % page_size
                for head in range(first, last):
                    new, stored = half.new[token, head], half.cache[page, offset, head]
                    if half.scales.present:
                        _quantize(new, stored, half.scales[page, offset, head])
                    else:
                        copy_row(new, stored)


@routine
def _quantize(x: Row, codes: Row, scales: Row) -> None:
    size, buffer = x.size // scales.size, local(VECTOR).cast(_CODE.dtype)
    for g in range(scales.size):
        run, to = x.part(g * size, size), codes.part(g * size, size)
        largest, has_nan = zeros(VECTOR), False
        for c in range(0, size, LANES):
            values = run.load(c, VECTOR)
            largest, has_nan = maximum(absolute(values), largest), has_nan | any_of(values != values)
        scale = to_float32(math.nan) if has_nan else row_max(largest) / to_float32(_LARGEST_CODE)
        _SCALE.of(scales, g)[0] = scale
        for c in range(0, size, LANES):
            vector = _codes(run.load(c, VECTOR), scale)
            if c + LANES <= to.dense_size:
                _CODE.of(to, c).store(0, vector)
            else:
                buffer.store(0, vector)
                for i in range(min(LANES, size - c)):
                    _CODE.of(to, c + i)[0] = buffer[i]


@traced
def _codes(x: Tile, scale: Float) -> Tile:
    quotients = x / scale
    quotients = where(absolute(quotients) < math.inf, quotients, 0.0)
    return (maximum(minimum(quotients, _LARGEST_CODE), -_LARGEST_CODE) + ROUNDER).view(I32).astype(I8)


def write_kv(
    program: Program,
    k: Spec,
    v: Spec,
    k_cache: Spec,
    v_cache: Spec,
    slots: Spec,
    k_scales: Spec | None,
    v_scales: Spec | None,
) -> None:
    tokens, heads, dim = k.shape
    arrays = (k, k_cache, k_scales), (v, v_cache, v_scales)
    halves = tuple(_Half(rows(new, 2), rows(cache, 3), rows(scales, 3)) for new, cache, scales in arrays)
    cost = 4 * tokens * (dim + v.shape[2])
    program.launch(_write_kv, heads, cost, halves, per_row(slots, slots.shape), tokens, *k_cache.shape[:2])
