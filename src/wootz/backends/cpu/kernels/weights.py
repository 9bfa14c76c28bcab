"""Kernels read every kind of weight as panels: `weight.block(panel, index)` is 32 columns of one panel.

The protocols at the top say what a kernel may ask of a weight and of a block. The records below them implement these
for float panels, quantized panels and plain arrays.
"""

from collections.abc import Iterator
from typing import Protocol

import numpy as np

from wootz.backends.cpu.isa import LANES, LINE, TARGET
from wootz.backends.cpu.jit import Record, routine
from wootz.backends.cpu.jit.tile import F32, I8, I16, I32, Tile, stack
from wootz.backends.cpu.panels import QUADS, ROWS, Codec, CodedPanels, DensePanels
from wootz.backends.cpu.program import pointer, row, variable
from wootz.backends.cpu.simd.arrays import BYTE, Row
from wootz.backends.cpu.simd.basics import PAIR, Int, Shape, minimum
from wootz.backends.cpu.simd.dot import code_offset, looked_up, shifted_bytes
from wootz.backends.cpu.simd.lanes import transposed
from wootz.backends.cpu.simd.memory import Pointer, local
from wootz.backends.cpu.simd.storage import widened
from wootz.core.dtypes import float16, int32
from wootz.core.quantized import BLOCK, whole_blocks
from wootz.core.spec import Spec

_INT8 = np.dtype(np.int8)
# Decoding leaves the processor too few loads in flight, so a stream fetches so many bytes ahead. The fetches are
# spread over a block: in bursts, or for float weights, they hinder the hardware's own prefetcher.
_AHEAD = TARGET.streaming.ahead
ROW_BLOCK, _PANEL_BLOCK, _SQUARE = Shape(1, BLOCK), Shape(ROWS, BLOCK), Shape(LANES, LANES)


class Scales(Record):
    """A block's values are `step * (level - zero) - min`, with a step and a min for each of its groups."""

    steps: tuple[Tile, ...]
    zeros: Tile | None  # less `code_offset`, where the codec has no single zero
    mins: tuple[Tile, ...]  # empty if the codec has none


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
        """Yields the levels of each four columns, less `code_offset`, as `dot` takes them."""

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

    def _byte(self, offset: int) -> Tile:
        return self.body.load(offset, PAIR).astype(I32, signed=False)

    def _word(self, index: int) -> Tile:
        return (self.body + self.codec.offset("codes")).cast(int32).load(index * ROWS, PAIR)

    def _levels(self, offset: int = 0) -> Iterator[Tile]:
        """Yields the levels of each quad, less an offset of 0 or 128."""
        codec, lines = self.codec, self.codec.lines if self.prefetches else 0
        for quad in range(QUADS):
            for line in range(quad * lines // QUADS, (quad + 1) * lines // QUADS):
                self.body.prefetch(_AHEAD + line * LINE, level=1)
            codes = codec.quad(quad, self._word, self._byte, shifted_bytes, _trits)
            if codec.table:
                yield looked_up([level ^ offset for level in codec.table], codes)
            else:
                yield (codes.view(I8) ^ -offset).view(I32)

    def quads(self) -> Iterator[Tile]:
        return self._levels(code_offset(self.codec.bits))

    def _times(self, value: Tile, factors: str, group: int) -> Tile:
        if not self.codec.has(factors):
            return value
        bits = self.codec.factor(factors, group, self._byte)
        if factors == "factors" and self.codec.factor_type != _INT8:
            return value * 2.0**7 * widened(bits.astype(I16) << 7, float16)  # their exponents' biases are 8 and 15
        return value * bits.astype(I8).astype(F32)

    def scales(self) -> Scales:
        codec, groups = self.codec, range(self.codec.groups)
        header = {
            name: (self.header + codec.offset(name)).cast(dtype).load(0, PAIR).astype(F32, signed=dtype != BYTE)
            for name, dtype in codec.header
        }
        return Scales(
            steps=tuple(self._times(header["scales"] * codec.unit, "factors", group) for group in groups),
            zeros=header["zeros"] - code_offset(codec.bits) if "zeros" in header else None,
            mins=tuple(self._times(header["mins"], "min_factors", group) for group in groups if "mins" in header),
        )

    def columns(self) -> Iterator[Tile]:
        codec, scales = self.codec, self.scales()
        zero = codec.zero if scales.zeros is None else scales.zeros + code_offset(codec.bits)
        for quad, levels in enumerate(self._levels()):
            group = quad * codec.groups // QUADS
            if not codec.has_integers:
                yield from (column * (scales.steps[group] * 2.0**8) for column in _e4m3_over_256(levels))
                continue
            for shift in range(0, 32, 8):
                values = ((levels >> shift & 255).astype(F32) - zero) * scales.steps[group]
                yield values - scales.mins[group] if scales.mins else values

    def widen(self, to: Pointer) -> None:
        _store_columns(self, to)


def _trits(word: Tile, place: int) -> Tile:
    """Does what `core.blocks.trits` does, by comparing each fraction with 1/3 and 2/3."""
    fractions = word.view(I8) ^ -128  # comparisons are signed, and tripling keeps this offset
    for _ in range(place):
        fractions = fractions + fractions + fractions
    return ((fractions > 85 - 128).astype(I8) + (fractions > 170 - 128).astype(I8)).view(I32)


def _e4m3_over_256(quad: Tile) -> Iterator[Tile]:
    """Yields a quad's four columns. In float16's places, an E4M3's bits are its value over 256, even if subnormal."""
    for half in range(2):
        pairs = quad.view(I16).take(range(half, 2 * ROWS, 2))
        for high in (pairs << 8, pairs):
            yield widened(high.signed_shift(1) & -0x4080, float16)


class UnpackedBlock(Record):
    """This quantized block has a byte per code and float32 scales, because it will be used many times."""

    codec: Codec
    values: Pointer

    def quads(self) -> Iterator[Tile]:
        return (self.values.cast(int32).load(quad * ROWS, PAIR) for quad in range(QUADS))

    def scales(self) -> Scales:
        tiles = (self.values.load(index * ROWS, PAIR) for index in range(QUADS, unpacked_size(self.codec) // ROWS))
        steps = tuple(next(tiles) for _ in range(self.codec.groups))
        mins = tuple(next(tiles) for _ in steps if self.codec.has("mins"))
        return Scales(steps, next(tiles, None), mins)


class UnpackingBlock(Record):
    """Multiplying this block leaves an UnpackedBlock behind, so that its stores overlap with the products."""

    block: CodedBlock
    to: Pointer

    def quads(self) -> Iterator[Tile]:
        for index, codes in enumerate(self.block.quads()):
            self.to.cast(int32).store(index * ROWS, codes)
            yield codes

    def scales(self) -> Scales:
        scales = self.block.scales()
        extras = scales.mins if scales.zeros is None else (*scales.mins, scales.zeros)
        self.to.store(QUADS * ROWS, stack([*scales.steps, *extras]))
        return scales


def unpacked_size(codec: Codec) -> int:
    """Returns the float32 words of an UnpackedBlock."""
    per_group = 2 if codec.has("mins") else 1
    return ROWS * (QUADS + per_group * codec.groups + (1 if codec.has("zeros") else 0))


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
        return self.block_in_span(panel, index // self.span_blocks, index % self.span_blocks, streamed)

    @property
    def span_blocks(self) -> int:
        return 1 if self.codec is None else self.codec.span_blocks

    def block_in_span(self, panel: Int, span: Int, index: Int, streamed: bool) -> DenseBlock | CodedBlock:
        start, codec = self.data + panel * self.panel_size, self.codec
        if codec is None:
            return DenseBlock(start + span * (BLOCK * ROWS))
        header = start + span * codec.span_bytes
        body = header + (codec.header_bytes + index * codec.block_bytes)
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
