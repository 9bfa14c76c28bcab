"""This is RMSNorm. An item is a row: one pass sums its squares, and a second, from the cache, scales it.

Along a strided axis an item is a tile of columns.
"""

import math
from typing import Any

from wootz.backends.cpu.jit import Record, routine, traced
from wootz.backends.cpu.jit.tile import F32, Tile
from wootz.backends.cpu.kernels.columns import Block, Columns, add_up, to_float64
from wootz.backends.cpu.program import Kernel, Program, are_fast, row, rows, variable
from wootz.backends.cpu.simd.arrays import Row, Rows, rounded, type_code
from wootz.backends.cpu.simd.basics import (
    STEP,
    WIDE,
    Bool,
    Float,
    Int,
    Shape,
    elementwise,
    fma,
    full,
    where,
    zeros,
)
from wootz.backends.cpu.simd.lanes import any_of, row_sum
from wootz.backends.cpu.simd.streaming import finish_writes, outgrow_cache, read_ahead, write
from wootz.core.dtypes import STORAGE, DType
from wootz.core.spec import Spec

# Outside this range of mean squares, float32 has overflowed or lost bits, and the row is scaled first.
_SAFE_LOW, _SAFE_HIGH, _PRESCALE = 2.0**-100, 2.0**120, 2.0**90


class _Scaling(Record):
    weight: Row
    eps: Float
    offset: Float
    rounding: Int  # the type code of `round_normed`
    is_large: Bool  # the call's arrays outgrow the cache


@routine
def _sum_of_squares(x: Row, scale: float) -> float:
    squares = zeros(WIDE)
    for i in range(0, x.size, STEP):
        v = x.load(i) * scale
        squares = fma(v, v, squares)
    return row_sum(squares)


@routine
def _scale(x: Row, squares: float, scaling: _Scaling, out: Row) -> None:
    """Normalizes a row, given the sum of its squares."""
    mean_square = squares / x.size + scaling.eps
    if not _SAFE_LOW < mean_square < _SAFE_HIGH:
        prescale = 1 / _PRESCALE if mean_square > 1 else _PRESCALE
        mean_square = _sum_of_squares(x, prescale) / x.size + scaling.eps * prescale * prescale
        _write(x, prescale, mean_square, scaling.weight, scaling.offset, scaling.rounding, out)
    elif scaling.offset or scaling.rounding:
        _write(x, 1.0, mean_square, scaling.weight, scaling.offset, scaling.rounding, out)
    else:  # the same, in a loop from which these constants drop out
        _write(x, 1.0, mean_square, scaling.weight, -0.0, 0, out)


@routine
def _write(x: Row, prescale: float, mean_square: float, weight: Row, offset: float, rounding: int, out: Row) -> None:
    inverse = 1 / math.sqrt(mean_square)
    for i in range(0, x.size, STEP):
        y = x.load(i) * prescale * inverse
        if weight.present:
            y = (rounded(y, rounding) if rounding else y) * (weight.load(i) + offset)
        out.store(i, y)


@routine
def _rms_norm(first: int, last: int, x: Rows, scaling: _Scaling, out: Rows) -> None:
    for r in range(first, last):
        _scale(x[r], _sum_of_squares(x[r], 1.0), scaling, out[r])


@routine
def _add_rms_norm(first: int, last: int, x: Rows, residual: Rows, sums: Rows, scaling: _Scaling, out: Rows) -> None:
    """In the usual case, a row is scaled within the next one's pass, so that all four arrays keep moving."""
    is_plain = scaling.weight.present and not scaling.offset and not scaling.rounding
    earlier, to, inverse = sums[first], out[first], 0.0  # of the row that waits, if `inverse` is not 0
    past_cache = scaling.is_large != 0 and to.address != x[first].address and to.address != residual[first].address
    for r in range(first, last):
        a, b, summed = x[r], residual[r], sums[r]
        squares = zeros(WIDE)
        for i in range(0, a.size, STEP):
            read_ahead(a, i)
            read_ahead(b, i)
            read_ahead(summed, i)
            v = summed.store(i, a.load(i) + b.load(i))
            squares = fma(v, v, squares)
            if inverse:
                write(to, i, earlier.load(i) * inverse * scaling.weight.load(i), past_cache)
        mean_square = row_sum(squares) / a.size + scaling.eps
        if is_plain and r + 1 < last and _SAFE_LOW < mean_square < _SAFE_HIGH:
            earlier, to, inverse = summed, out[r], 1 / math.sqrt(mean_square)
        else:
            inverse = 0.0
            _scale(summed, row_sum(squares), scaling, out[r])
    if past_cache:
        finish_writes()


@traced
def _prescales(mean_squares: Tile) -> Tile:
    """Returns for each column the float32 factor that `_scale` would give a row."""
    ones = full(Shape(1, mean_squares.width), 1.0)
    is_safe = (mean_squares > _SAFE_LOW) & (mean_squares < _SAFE_HIGH)
    return where(is_safe, ones, where(mean_squares > 1, ones / _PRESCALE, ones * _PRESCALE))


@traced
def _inverse_root(mean_squares: Tile) -> Tile:
    return (1 / elementwise("sqrt", mean_squares)).astype(F32)


@routine
def _norm_of_columns(
    first: int, last: int, x: Rows, residual: Rows, sums: Rows, scaling: _Scaling, out: Rows, block: Block
) -> None:
    weight, rounding = scaling.weight, scaling.rounding
    offset = scaling.offset if scaling.offset or rounding else -0.0
    for item in range(first, last):
        a, b, summed = block.first_row(x, item), block.first_row(residual, item), block.first_row(sums, item)
        for i in range(block.length):
            v, a = a.load(0, block.tile), block.next_row(x, a)
            if residual.present:
                v = summed.store(0, v + b.load(0, block.tile))
                b, summed = block.next_row(residual, b), block.next_row(sums, summed)
            block.put(i, v)
            block.set_partial(i, fma(v, v, block.partial(i)))
        mean_squares = add_up(block, block.length) / block.length + scaling.eps
        prescales = _prescales(mean_squares)
        if any_of(prescales != 1.0):
            for i in range(block.length):
                v = block.get(i) * prescales
                block.put(i, v)
                block.set_partial(i, fma(v, v, block.partial(i)))
            wide = to_float64(prescales)
            mean_squares = add_up(block, block.length) / block.length + wide * scaling.eps * wide
        inverses, to = _inverse_root(mean_squares), block.first_row(out, item)
        for i in range(block.length):
            y = block.get(i) * inverses
            if weight.present:
                y = (rounded(y, rounding) if rounding else y) * (full(block.tile, weight.number(i)) + offset)
            to.store(0, y)
            to = block.next_row(out, to)


def _launch(
    program: Program,
    kernel: Kernel,
    inputs: tuple[Spec, ...],
    weight: Spec | None,
    out: Spec,
    eps: float,
    axis: int,
    weight_offset: float,
    round_normed: DType | None,
) -> None:
    width = out.shape[axis]
    rounding = type_code(round_normed) if round_normed is not None and round_normed in STORAGE else 0
    specs = [spec.axis_last(axis % out.ndim) for spec in (*inputs, out)]
    fast = are_fast(*specs)
    numbers = map(variable, (eps, weight_offset, rounding, outgrow_cache(*specs)))
    scaling = _Scaling(row(weight, fast and are_fast(*specs, weight)), *numbers)
    if not fast and (columns := Columns.plan(program, (*inputs, out), axis)):
        x, *added, result = columns.arrays
        arguments = x, *(added or [rows(None, 2)] * 2), scaling, result, columns.block
        program.launch(_norm_of_columns, columns.items, 4 * columns.size, *arguments)
        return
    *arrays, result = (rows(spec, fast=fast) for spec in specs)
    program.launch(kernel, out.size // width, 4 * width, *arrays, scaling, result)


def rms_norm(program: Program, x: Spec, **rest: Any) -> None:
    _launch(program, _rms_norm, (x,), **rest)


def add_rms_norm(program: Program, x: Spec, residual: Spec, sum_out: Spec, **rest: Any) -> None:
    _launch(program, _add_rms_norm, (x, residual, sum_out), **rest)
