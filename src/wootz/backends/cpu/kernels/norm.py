"""This is RMSNorm. An item is a row: one pass sums its squares, and a second, from the cache, scales it."""

import math
from typing import Any

from wootz.backends.cpu.jit import Record, routine
from wootz.backends.cpu.program import Kernel, Program, are_fast, row, rows, variable
from wootz.backends.cpu.simd.arrays import Row, Rows, rounded, type_code
from wootz.backends.cpu.simd.basics import STEP, WIDE, Float, Int, fma, zeros
from wootz.backends.cpu.simd.lanes import row_sum
from wootz.core.dtypes import STORAGE, DType
from wootz.core.spec import Spec

# Outside this range of mean squares, float32 has overflowed or lost bits, and the row is scaled first.
_SAFE_LOW, _SAFE_HIGH, _PRESCALE = 2.0**-100, 2.0**120, 2.0**90


class _Scaling(Record):
    weight: Row
    eps: Float
    offset: Float
    rounding: Int  # the type code of `round_normed`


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
    for r in range(first, last):
        a, b, summed = x[r], residual[r], sums[r]
        squares = zeros(WIDE)
        for i in range(0, a.size, STEP):
            v = summed.store(i, a.load(i) + b.load(i))
            squares = fma(v, v, squares)
        _scale(summed, row_sum(squares), scaling, out[r])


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
    scaling = _Scaling(
        row(weight, fast and are_fast(*specs, weight)), variable(eps), variable(weight_offset), variable(rounding)
    )
    *arrays, result = (rows(spec, fast=fast) for spec in specs)
    program.launch(kernel, out.size // width, 4 * width, *arrays, scaling, result)


def rms_norm(program: Program, x: Spec, **rest: Any) -> None:
    _launch(program, _rms_norm, (x,), **rest)


def add_rms_norm(program: Program, x: Spec, residual: Spec, sum_out: Spec, **rest: Any) -> None:
    _launch(program, _add_rms_norm, (x, residual, sum_out), **rest)
