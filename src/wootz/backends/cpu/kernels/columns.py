"""A norm or softmax along a strided axis puts the adjacent axis in the lanes, and so works on a tile of columns.

    x[outer, i, column]     i runs along the op's axis, and an item is one tile's columns of one `outer`

An item is read once, into scratch space. Each column is summed in the order in which a row would be, so both ways give
the same bits: element i joins the partial sum `i % STEP`, and those are added by halves.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, Self

from wootz.backends.cpu.isa import LINE
from wootz.backends.cpu.jit import Record, routine, traced
from wootz.backends.cpu.jit.tile import F64, Tile
from wootz.backends.cpu.program import Program, rows, variable
from wootz.backends.cpu.simd.arrays import BYTE, Row, Rows
from wootz.backends.cpu.simd.basics import STEP, Int, Shape, branch, zeros
from wootz.backends.cpu.simd.memory import Pointer
from wootz.core.sizes import ceil_div
from wootz.core.spec import Spec, merge_axes

_WIDTHS = (STEP, 16, 8)  # of a tile. Each is a variant of the kernel.
_LONGEST = 1 << 16  # axis, for an item's scratch space
_AHEAD = 12  # rows. The processor's own prefetchers do not follow a long stride.


class Block(Record):
    """A block is the scratch space of an item: `length` tiles of values, and STEP of partial sums."""

    tile: Shape
    length: Int
    across: Int  # the items of one `outer`
    values: Pointer
    partials: Pointer

    def first_row(self, x: Rows, item: Int) -> Row:
        """Returns an item's columns at index 0 of the axis."""
        return x[item // self.across, 0].part(item % self.across * self.tile.width, self.tile.width)

    def next_row(self, x: Rows, row: Row) -> Row:
        """Returns the row after this one, and prefetches a later one."""
        later = Pointer(row.address + _AHEAD * x.strides[-1], BYTE)
        for element in range(0, self.tile.width, LINE // 4):
            later.prefetch(element * row.step)
        return x.next(row)

    def get(self, i: Int) -> Tile:
        return self.values.load(i * self.tile.width, self.tile)

    def put(self, i: Int, tile: Tile) -> None:
        self.values.store(i * self.tile.width, tile)

    def partial(self, i: Int) -> Tile:
        """Loads the sums that row i joins. The first rows start them."""
        return branch(i < STEP, lambda: zeros(self.tile), lambda: self.partials.load(self._partial_at(i), self.tile))

    def set_partial(self, i: Int, sums: Tile) -> None:
        self.partials.store(self._partial_at(i), sums)

    def _partial_at(self, i: Int) -> Int:
        return i % STEP * self.tile.width


@routine
def add_up(block: Block, count: int) -> Tile:
    """Returns the whole sums of so many rows, in float64."""
    partials, width = block.partials, block.tile.width
    count, half = min(count, STEP), STEP // 2
    while half:
        for at in range(0, (count - half) * width, width):
            partials.store(at, partials.load(at, block.tile) + partials.load(at + half * width, block.tile))
        count, half = min(count, half), half // 2
    return to_float64(partials.load(0, block.tile))


@traced
def to_float64(x: Tile) -> Tile:
    return x.astype(F64)


class Columns(NamedTuple):
    """These are a call's arrays as `[..., axis, columns]`, and the block in which a thread works on them."""

    arrays: list[Rows]
    block: Block
    items: int
    size: int  # the elements of an item

    @classmethod
    def plan(cls, program: Program, specs: Sequence[Spec], axis: int) -> Self | None:
        """Gives None unless these equally shaped arrays have enough adjacent columns."""
        along = [spec.axis_last(axis % spec.ndim) for spec in specs]
        others = merge_axes(*(replace(spec, shape=spec.shape[:-1], strides=spec.strides[:-1]) for spec in along))
        length, columns = along[0].shape[-1], others[0].shape[-1]
        width = next((width for width in _WIDTHS if width <= columns), 0)
        if not width or length > _LONGEST or not all(spec.has_dense_rows for spec in others):
            return None
        arrays = [rows(_with_axis(rest, length, spec.strides[-1]), 2) for spec, rest in zip(along, others, strict=True)]
        across, scratch = ceil_div(columns, width), (program.scratch(count * width) for count in (length, STEP))
        block = Block(Shape(1, width), variable(length), variable(across), *scratch)
        return cls(arrays, block, others[0].size // columns * across, length * width)


def _with_axis(spec: Spec, size: int, stride: int) -> Spec:
    """Returns a view with this axis before the last."""
    (*outer, last), (*steps, step) = spec.shape, spec.strides
    return replace(spec, shape=(*outer, size, last), strides=(*steps, stride, step))
