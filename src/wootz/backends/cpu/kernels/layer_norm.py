"""This is `layer_norm`. An item is a row, with a pass each for its mean, its variance and its output."""

import math

from wootz.backends.cpu.jit import routine
from wootz.backends.cpu.program import Program, are_fast, row, rows
from wootz.backends.cpu.simd.arrays import Row, Rows
from wootz.backends.cpu.simd.basics import STEP, WIDE, fill_from, fma, zeros
from wootz.backends.cpu.simd.lanes import row_sum
from wootz.core.spec import Spec

# Outside this range of variances, float32 has overflowed or lost bits, and the row is scaled first.
_SAFE_LOW, _SAFE_HIGH, _PRESCALE = 2.0**-100, 2.0**120, 2.0**90


@routine
def _moments(x: Row, prescale: float, eps: float) -> tuple[float, float]:
    """Returns the mean of the scaled row, and its variance plus the scaled eps."""
    total, squares = zeros(WIDE), zeros(WIDE)
    for i in range(0, x.size, STEP):
        total += x.load(i) * prescale
    mean = row_sum(total) / x.size
    for i in range(0, x.size, STEP):
        centered = fill_from(x.load(i) * prescale - mean, x.size - i, 0.0)
        squares = fma(centered, centered, squares)
    return mean, row_sum(squares) / x.size + eps * prescale * prescale


@routine
def _layer_norm(first: int, last: int, xs: Rows, weight: Row, bias: Row, eps: float, out: Rows) -> None:
    for r in range(first, last):
        x, to, prescale = xs[r], out[r], 1.0
        mean, variance = _moments(x, 1.0, eps)
        # A row of large equal values has a tiny variance too, and must not grow.
        if not variance < _SAFE_HIGH or (variance < _SAFE_LOW and abs(mean) < 1):
            prescale = _PRESCALE if variance < 1 else 1 / _PRESCALE
            mean, variance = _moments(x, prescale, eps)
        inverse = 1 / math.sqrt(variance)
        for i in range(0, x.size, STEP):
            y = (x.load(i) * prescale - mean) * inverse
            y = y * weight.load(i) if weight.present else y
            to.store(i, y + bias.load(i) if bias.present else y)


def layer_norm(program: Program, x: Spec, weight: Spec | None, bias: Spec | None, out: Spec, eps: float) -> None:
    width, fast = x.shape[-1], are_fast(x, out)
    arguments = rows(x, fast=fast), row(weight), row(bias), eps, rows(out, fast=fast)
    program.launch(_layer_norm, x.size // width, 4 * width, *arguments)
