"""This is softmax and its logarithm. An item is a row, which stays in float32 scratch space between the passes."""

import math
from typing import Any

from wootz.backends.cpu.jit import routine
from wootz.backends.cpu.program import Program, rows
from wootz.backends.cpu.simd.arrays import Rows
from wootz.backends.cpu.simd.basics import STEP, WIDE, full, maximum, zeros
from wootz.backends.cpu.simd.functions import exp_of_negative
from wootz.backends.cpu.simd.lanes import row_max, row_sum
from wootz.backends.cpu.simd.memory import Pointer
from wootz.core.spec import Spec

_RUN = 64 * STEP  # values summed in float32 before their sum joins the others


@routine
def _softmax(first: int, last: int, x: Rows, out: Rows, values: Pointer, logarithm: bool) -> None:
    for r in range(first, last):
        source, to = x[r], out[r]
        maxes = full(WIDE, -math.inf)
        for i in range(0, source.size, STEP):
            v = source.load_or(i, -math.inf)
            values.store(i, v)
            maxes = maximum(v, maxes)
        x_max, exp_sum = row_max(maxes), 0.0
        for start in range(0, source.size, _RUN):
            sums = zeros(WIDE)
            for i in range(start, min(start + _RUN, source.size), STEP):
                shifted = values.load(i, WIDE) - x_max
                e = exp_of_negative(shifted)
                values.store(i, shifted if logarithm else e)
                sums += e
            exp_sum += row_sum(sums)
        factor, term = (1.0, -math.log(exp_sum)) if logarithm else (1 / exp_sum, 0.0)
        for i in range(0, source.size, STEP):
            to.store(i, values.load(i, WIDE) * factor + term)


def softmax(program: Program, x: Spec, out: Spec, axis: int, logarithm: bool = False) -> None:
    width = x.shape[axis]
    arrays = (rows(spec.axis_last(axis % x.ndim)) for spec in (x, out))
    program.launch(_softmax, x.size // width, 12 * width, *arrays, program.scratch(width + STEP), logarithm)


def log_softmax(program: Program, **call: Any) -> None:
    softmax(program, **call, logarithm=True)
