"""This is softmax and its logarithm. An item is a row, which stays in float32 scratch space between the passes.

Along a strided axis an item is a tile of columns.
"""

import math
from typing import Any

from wootz.backends.cpu.jit import routine, traced
from wootz.backends.cpu.jit.tile import F32, Tile
from wootz.backends.cpu.kernels.columns import Block, Columns, add_up, to_float64
from wootz.backends.cpu.program import Program, rows
from wootz.backends.cpu.simd.arrays import Rows
from wootz.backends.cpu.simd.basics import STEP, WIDE, full, maximum, zeros
from wootz.backends.cpu.simd.functions import exp_of_negative
from wootz.backends.cpu.simd.lanes import row_max, row_sum
from wootz.backends.cpu.simd.memory import Pointer
from wootz.core.dtypes import float64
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


@traced
def _reciprocal(exp_sums: Tile) -> Tile:
    return (1 / exp_sums).astype(F32)


@traced
def _stored(exp_sums: Tile, room: Pointer) -> Pointer:
    room.cast(float64).store(0, exp_sums)
    return room.cast(float64)


@routine
def _negative_log(exp_sums: Tile, block: Block) -> Tile:
    """Works in the block's partial sums, which are no longer needed."""
    wide, logs = _stored(exp_sums, block.partials + block.tile.width), block.partials
    for column in range(block.tile.width):
        logs[column] = -math.log(wide[column])
    return logs.load(0, block.tile)


@routine
def _softmax_of_columns(first: int, last: int, x: Rows, out: Rows, block: Block, logarithm: bool) -> None:
    for item in range(first, last):
        source, to = block.first_row(x, item), block.first_row(out, item)
        x_max = full(block.tile, -math.inf)
        for i in range(block.length):
            v = source.load(0, block.tile)
            block.put(i, v)
            x_max, source = maximum(v, x_max), block.next_row(x, source)
        exp_sums = to_float64(zeros(block.tile))
        for start in range(0, block.length, _RUN):
            count = min(_RUN, block.length - start)
            for i in range(count):
                shifted = block.get(start + i) - x_max
                e = exp_of_negative(shifted)
                block.put(start + i, shifted if logarithm else e)
                block.set_partial(i, block.partial(i) + e)
            exp_sums += add_up(block, count)
        factor = full(block.tile, 1.0) if logarithm else _reciprocal(exp_sums)
        term = _negative_log(exp_sums, block) if logarithm else zeros(block.tile)
        for i in range(block.length):
            to.store(0, block.get(i) * factor + term)
            to = block.next_row(out, to)


def softmax(program: Program, x: Spec, out: Spec, axis: int, logarithm: bool = False) -> None:
    if columns := Columns.plan(program, (x, out), axis):
        program.launch(_softmax_of_columns, columns.items, 12 * columns.size, *columns.arrays, columns.block, logarithm)
        return
    width = x.shape[axis]
    arrays = (rows(spec.axis_last(axis % x.ndim)) for spec in (x, out))
    program.launch(_softmax, x.size // width, 12 * width, *arrays, program.scratch(width + STEP), logarithm)


def log_softmax(program: Program, **call: Any) -> None:
    softmax(program, **call, logarithm=True)
