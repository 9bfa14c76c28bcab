"""Readers of each kind of weight. `weight.block(panel, index)` is 32 columns of one panel.

A block gives its `columns()` in float32. A quantized one also gives its `quads()` of codes, and their `scales()`.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from wootz.backends.cpu.isa import LANES, LINE, TARGET
from wootz.backends.cpu.jit import Record, routine
from wootz.backends.cpu.jit.tile import F32, I8, I32, Tile, stack
from wootz.backends.cpu.panels import QUADS, ROWS, Codec, CodedPanels, DensePanels, in_each_byte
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


class DenseBlock(Record):
    values: Pointer

    def columns(self, first: Int = 0, count: int = BLOCK) -> Iterator[Tile]:
        return (self.values.load((first + k) * ROWS, PAIR) for k in range(count))

    def widen(self, to: Pointer) -> None:
        _store_columns(self, to)


def _store_columns(block: Any, to: Pointer) -> None:
    for k, column in enumerate(block.columns()):
        to.store(k * ROWS, column)


class Scales(Record):
    """A block's values are `step * (code - zero) - min`, with a step for each of its groups."""

    steps: tuple[Tile, ...]
    zeros: Tile | None  # where the codec has no single zero
    mins: Tile | None


class CodedBlock(Record):
    codec: Codec
    header: Pointer
    body: Pointer
    prefetches: bool

    def _codes(self) -> Iterator[Tile]:
        words, lines = (self.body + self.codec.offset("codes")).cast(int32), self.codec.lines * self.prefetches
        for quad in range(QUADS):
            for line in range(quad * lines // QUADS, (quad + 1) * lines // QUADS):
                self.body.prefetch(_AHEAD + line * LINE, level=1)
            codes: Any = 0
            for word, there, here, bits in self.codec.places(quad):
                piece = words.load(word * ROWS, PAIR)
                piece = shifted_bytes(piece, here - there)
                codes |= piece & in_each_byte(2**bits - 1 << here) if bits < 8 else piece
            yield codes

    def quads(self) -> Iterator[Tile]:
        """The codes less `code_offset`, as `dot` takes them."""
        return ((codes.view(I8) ^ -code_offset(self.codec.bits)).view(I32) for codes in self._codes())

    def scales(self) -> Scales:
        codec = self.codec
        header = {
            name: (self.header + codec.offset(name)).cast(dtype).load(0, PAIR).astype(F32)
            for name, dtype in codec.header
        }

        def times(value: Tile, factors: str, group: int) -> Tile:
            if factors not in codec.per_group:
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
        """Store it as an UnpackedBlock."""
        scales = self.scales()
        extras = [tile for tile in (scales.zeros, scales.mins) if tile is not None]
        for index, codes in enumerate(self.quads()):
            to.cast(int32).store(index * ROWS, codes)
        to.store(QUADS * ROWS, stack([*scales.steps, *extras]))


class UnpackedBlock(Record):
    """A quantized block with a byte per code and float32 scales, to be used many times."""

    codec: Codec
    values: Pointer

    def quads(self) -> Iterator[Tile]:
        return (self.values.cast(int32).load(quad * ROWS, PAIR) for quad in range(QUADS))

    def scales(self) -> Scales:
        tiles = (self.values.load(index * ROWS, PAIR) for index in range(QUADS, unpacked_size(self.codec) // ROWS))
        steps = tuple(next(tiles) for _ in range(self.codec.groups))
        return Scales(steps, *(next(tiles) if name in dict(self.codec.header) else None for name in ("zeros", "mins")))


def unpacked_size(codec: Codec) -> int:
    return ROWS * (QUADS + codec.groups + len(codec.header) - 1)


class Panels(Record):
    """A Weight."""

    data: Pointer
    panel_size: Int  # in elements of `data`
    codec: Codec | None

    @property
    def block_bytes(self) -> int:
        """With its share of a header."""
        if self.codec is None:
            return BLOCK * ROWS * self.data.dtype.itemsize
        return self.codec.span_bytes // self.codec.span_blocks

    @property
    def pieces(self) -> int:
        return self.block_bytes // LINE if self.codec is None else self.codec.lines

    def block(self, panel: Int, index: Int, streamed: bool = False) -> DenseBlock | CodedBlock:
        start, codec = self.data + panel * self.panel_size, self.codec
        if codec is None:
            return DenseBlock(start + index * (BLOCK * ROWS))
        header = start + index // codec.span_blocks * codec.span_bytes
        body = header + (codec.header_bytes + index % codec.span_blocks * codec.block_bytes)
        return CodedBlock(codec, header, body, streamed and _AHEAD > 0)

    def prefetch(self, panel: Int, index: Int, piece: Int) -> None:
        """One of the block's `pieces`."""
        (self.data + panel * self.panel_size).cast(BYTE).prefetch(index * self.block_bytes + piece * LINE)


class PlainBlock(Record):
    matrix: Any
    panel: Int
    index: Int

    def widen(self, to: Pointer) -> None:
        _transpose(self.matrix, self.panel, self.index, to)


class Plain(Record):
    """An array, read as if it were panels."""

    first: Row
    stride: Int
    last_row: Int

    pieces = ROWS

    def row(self, n: Int) -> Row:
        """Past the end it is the last row, whose products are then dropped."""
        return self.first.at(self.first.address + minimum(n, self.last_row) * self.stride)

    def block(self, panel: Int, index: Int) -> PlainBlock:
        return PlainBlock(self, panel, index)

    def prefetch(self, panel: Int, index: Int, piece: Int) -> None:
        self.row(panel * ROWS + piece).prefetch(index * BLOCK, ROW_BLOCK)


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
    return getattr(weight.layout, "stored", None) or whole_blocks(weight.shape[1])


def column_order(weight: Spec) -> Row:
    """For each stored column, that of the matrix or -1. Absent if they are the same."""
    layout = weight.layout
    if isinstance(layout, CodedPanels) and layout.permuted:
        return row(Spec.dense((layout.stored,), int32, weight.slot, layout.order_offset))
    return row(None)
