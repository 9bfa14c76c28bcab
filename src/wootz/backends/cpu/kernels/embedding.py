"""This is `embedding`. An item is an id. One that is out of range, as it may be in a replay, gives NaN."""

import math

from wootz.backends.cpu.jit import routine
from wootz.backends.cpu.kernels.weights import Panels, column_order, reader, stored_columns
from wootz.backends.cpu.panels import ROWS
from wootz.backends.cpu.program import Program, per_row, rows
from wootz.backends.cpu.simd.arrays import Row, Rows
from wootz.backends.cpu.simd.memory import Pointer
from wootz.backends.cpu.simd.rowwise import copy_row, fill_row, narrow_row
from wootz.core.quantized import BLOCK
from wootz.core.spec import Spec


@routine
def _from_array(first: int, last: int, ids: Rows, count: int, out: Rows, table: Rows) -> None:
    for r in range(first, last):
        n = ids[r].integer(0)
        if 0 <= n < count:
            copy_row(table[n], out[r])
        else:
            fill_row(out[r], math.nan)


@routine
def _from_panels(
    first: int,
    last: int,
    ids: Rows,
    count: int,
    out: Rows,
    table: Panels,
    blocks: int,
    order: Row,
    staged: Pointer,
    values: Pointer,
) -> None:
    """Decodes the whole panel of each id, which costs little more than its row: they share their cache lines."""
    for r in range(first, last):
        n = ids[r].integer(0)
        if not 0 <= n < count:
            fill_row(out[r], math.nan)
            continue
        for block in range(blocks):
            table.block(n // ROWS, block).widen(staged)
            for k in range(BLOCK):
                column = order.integer(block * BLOCK + k, block * BLOCK + k)
                if column >= 0:
                    values[column] = staged[k * ROWS + n % ROWS]
        narrow_row(values, out[r])


def embedding(program: Program, table: Spec, ids: Spec, out: Spec) -> None:
    common, stored = (per_row(ids, ids.shape), table.shape[0], rows(out)), stored_columns(table)
    if table.layout is None:
        program.launch(_from_array, ids.size, 4 * stored, *common, rows(table))
        return
    buffers = program.scratch(BLOCK * ROWS), program.scratch(stored)
    program.launch(
        _from_panels,
        ids.size,
        ROWS * stored,
        *common,
        reader(table),
        stored // BLOCK,
        column_order(table),
        *buffers,
    )
