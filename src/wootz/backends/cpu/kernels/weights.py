"""Kernels read every kind of weight as panels: `weight.block(panel, index)` is 32 columns of one panel.

The protocols at the top say what a kernel may ask of a weight and of a block. The records below them implement these
for float panels, quantized panels and plain arrays.
"""

from collections.abc import Iterator
from typing import Protocol

import numpy as np

from wootz.backends.cpu.isa import LANES, LINE, TARGET
from wootz.backends.cpu.jit import Record, routine
from wootz.backends.cpu.jit.tile import F32, I8, I32, Tile, stack
from wootz.backends.cpu.panels import QUADS, ROWS, Codec, CodedPanels, DensePanels
from wootz.backends.cpu.program import pointer, row, variable
from wootz.backends.cpu.simd.arrays import BYTE, Row
from wootz.backends.cpu.simd.basics import PAIR, Int, Shape, minimum
from wootz.backends.cpu.simd.dot import code_offset, shifted_bytes
from wootz.backends.cpu.simd.lanes import transposed
from wootz.backends.cpu.simd.memory import Pointer, local
from wootz.core.dtypes import int32
from wootz.core.quantized import BLOCK, whole_blocks
from wootz.core.spec import Spec

_INT8 = np.dtype(np.int8)
# Decoding leaves the processor too few loads in flight, so a stream fetches so many bytes ahead. The fetches are
# spread over a block: in bursts, or for float weights, they hinder the hardware's own prefetcher.
_AHEAD = TARGET.streaming.ahead
ROW_BLOCK, _PANEL_BLOCK, _SQUARE = Shape(1, BLOCK), Shape(ROWS, BLOCK), Shape(LANES, LANES)


class Scales(Record):
    """A block's values are `step * (code - zero) - min`, with a step for each of its groups."""

    steps: tuple[Tile, ...]
    zeros: Tile | None  # where the codec has no single zero
    mins: Tile | None


class Block(Protocol):
    """Any block can be widened to float32."""

    def widen(self, to: Pointer) -> None:
        """Stores its values as `[column, row]`."""


class FloatBlock(Protocol):
    """Such a block can be multiplied as floats straight from where it lies."""

    def columns(self) -> Iterator[Tile]:
        """Yields each column in float32, with a lane per row."""


class IntegerBlock(Protocol):
    """Such a block can be multiplied as integers."""

    def quads(self) -> Iterator[Tile]:
        """Yields the codes of each four columns, less `code_offset`, as `dot` takes them."""

    def scales(self) -> Scales: ...


class Matrix(Protocol):
    """This is a weight as a kernel reads it."""

    @property
    def fetches(self) -> int:
        """Prefetching one block takes so many calls of `prefetch`."""

    def block(self, panel: Int, index: Int) -> Block: ...

    def prefetch(self, panel: Int, index: Int, fetch: Int) -> None: ...


class DenseBlock(Record):
    """This block holds floats, as `[column, row]`."""

    values: Pointer

    def columns(self, first: Int = 0, count: int = BLOCK) -> Iterator[Tile]:
        return (self.values.load((first + k) * ROWS, PAIR) for k in range(count))

    def widen(self, to: Pointer) -> None:
        _store_columns(self, to)


def _store_columns(block: FloatBlock, to: Pointer) -> None:
    for k, column in enumerate(block.columns()):
        to.store(k * ROWS, column)


class CodedBlock(Record):
    """This block is quantized, and lies where its codec puts it."""

    codec: Codec
    header: Pointer
    body: Pointer
    prefetches: bool

    def _codes(self) -> Iterator[Tile]:
        words = (self.body + self.codec.offset("codes")).cast(int32)
        lines = self.codec.lines if self.prefetches else 0
        for quad in range(QUADS):
            for line in range(quad * lines // QUADS, (quad + 1) * lines // QUADS):
                self.body.prefetch(_AHEAD + line * LINE, level=1)
            codes: Int = 0
            for part in self.codec.bit_fields(quad):
                shifted = shifted_bytes(words.load(part.word * ROWS, PAIR), part.in_code - part.in_byte)
                codes |= (shifted & (part.mask << part.in_code)) if part.bits < 8 else shifted
            yield codes

    def quads(self) -> Iterator[Tile]:
        return ((codes.view(I8) ^ -code_offset(self.codec.bits)).view(I32) for codes in self._codes())

    def scales(self) -> Scales:
        codec = self.codec
        header = {
            name: (self.header + codec.offset(name)).cast(dtype).load(0, PAIR).astype(F32)
            for name, dtype in codec.header
        }

        def times(value: Tile, factors: str, group: int) -> Tile:
            if not codec.has(factors):
                return value
            return value * self.body.cast(_INT8).load(codec.offset(factors) + group * ROWS, PAIR).astype(F32)

        steps = tuple(times(header["scales"], "factors", group) for group in range(codec.groups))
        return Scales(steps, header.get("zeros"), times(header["mins"], "min_factors", 0) if "mins" in header else None)

    def columns(self) -> Iterator[Tile]:
        scales = self.scales()
        zero = self.codec.zero if scales.zeros is None else scales.zeros
        for quad, codes in enumerate(self._codes()):
            step = scales.steps[quad * self.codec.groups // QUADS]
            for shift in range(0, 32, 8):
                values = ((codes >> shift & 255).astype(F32) - zero) * step
                yield values if scales.mins is None else values - scales.mins

    def widen(self, to: Pointer) -> None:
        _store_columns(self, to)

    def unpack(self, to: Pointer) -> None:
        """Stores it as an UnpackedBlock."""
        scales = self.scales()
        extras = [tile for tile in (scales.zeros, scales.mins) if tile is not None]
        for index, codes in enumerate(self.quads()):
            to.cast(int32).store(index * ROWS, codes)
        to.store(QUADS * ROWS, stack([*scales.steps, *extras]))


class UnpackedBlock(Record):
    """This quantized block has a byte per code and float32 scales, because it will be used many times."""

    codec: Codec
    values: Pointer

    def quads(self) -> Iterator[Tile]:
        return (self.values.cast(int32).load(quad * ROWS, PAIR) for quad in range(QUADS))

    def scales(self) -> Scales:
        tiles = (self.values.load(index * ROWS, PAIR) for index in range(QUADS, unpacked_size(self.codec) // ROWS))
        steps = tuple(next(tiles) for _ in range(self.codec.groups))
        return Scales(steps, *(next(tiles) if self.codec.has(name) else None for name in ("zeros", "mins")))


def unpacked_size(codec: Codec) -> int:
    """Returns the float32 words of an UnpackedBlock."""
    return ROWS * (QUADS + codec.groups + len(codec.header) - 1)


class Panels(Record):
    """This reads a Weight."""

    data: Pointer
    panel_size: Int  # in elements of `data`
    codec: Codec | None

    @property
    def block_bytes(self) -> int:
        if self.codec is None:
            return BLOCK * ROWS * self.data.dtype.itemsize
        return self.codec.span_bytes // self.codec.span_blocks  # with its share of a header

    @property
    def fetches(self) -> int:
        return self.block_bytes // LINE if self.codec is None else self.codec.lines

    def block(self, panel: Int, index: Int, streamed: bool = False) -> DenseBlock | CodedBlock:
        start, codec = self.data + panel * self.panel_size, self.codec
        if codec is None:
            return DenseBlock(start + index * (BLOCK * ROWS))
        header = start + index // codec.span_blocks * codec.span_bytes
        body = header + (codec.header_bytes + index % codec.span_blocks * codec.block_bytes)
        return CodedBlock(codec, header, body, streamed and _AHEAD > 0)

    def prefetch(self, panel: Int, index: Int, fetch: Int) -> None:
        (self.data + panel * self.panel_size).cast(BYTE).prefetch(index * self.block_bytes + fetch * LINE)


class PlainBlock(Record):
    matrix: "Plain"
    panel: Int
    index: Int

    def widen(self, to: Pointer) -> None:
        _transpose(self.matrix, self.panel, self.index, to)


class Plain(Record):
    """This reads a plain array as if it were panels."""

    first: Row
    stride: Int
    last_row: Int

    fetches = ROWS

    def row(self, n: Int) -> Row:
        """Returns row n. Past the end it is the last row, whose products are then dropped."""
        return self.first.at(self.first.address + minimum(n, self.last_row) * self.stride)

    def block(self, panel: Int, index: Int) -> PlainBlock:
        return PlainBlock(self, panel, index)

    def prefetch(self, panel: Int, index: Int, fetch: Int) -> None:
        self.row(panel * ROWS + fetch).prefetch(index * BLOCK, ROW_BLOCK)


@routine
def _transpose(matrix: Plain, panel: int, index: int, to: Pointer) -> None:
    rows = local(_PANEL_BLOCK)
    for r in range(ROWS):
        rows.store(r * BLOCK, matrix.row(panel * ROWS + r).load(index * BLOCK, ROW_BLOCK))
    for r in range(0, ROWS, LANES):
        for k in range(0, BLOCK, LANES):
            to.store(k * ROWS + r, transposed(rows.load(r * BLOCK + k, _SQUARE, BLOCK)), ROWS)


def reader(weight: Spec) -> Panels | Plain:
    layout = weight.layout
    if isinstance(layout, DensePanels):
        return Panels(pointer(weight, layout.dtype), variable(layout.stored * ROWS), None)
    if isinstance(layout, CodedPanels):
        return Panels(pointer(weight, BYTE), variable(layout.panel_bytes), layout.codec)
    return Plain(row(weight), variable(weight.strides[0]), variable(weight.shape[0] - 1))


def stored_columns(weight: Spec) -> int:
    """Returns the weight's columns with their padding."""
    return weight.layout.stored if isinstance(weight.layout, CodedPanels) else whole_blocks(weight.shape[1])


def column_order(weight: Spec) -> Row:
    """Returns the matrix column of each stored one, or -1 for padding. The row is absent if they are the same."""
    layout = weight.layout
    if isinstance(layout, CodedPanels) and layout.permuted:
        return row(Spec.dense((layout.stored,), int32, weight.slot, layout.order_offset))
    return row(None)
