"""A recoder turns a span of a stored matrix into a span of a panel, for a vector of rows at a time."""

import math
from collections.abc import Iterator
from typing import Protocol

import numpy as np

from wootz.backends.cpu.isa import LANES
from wootz.backends.cpu.jit import Record, routine
from wootz.backends.cpu.jit.tile import F32, I16, I32, Tile, as_tile
from wootz.backends.cpu.panels import QUADS, ROWS, TINY_BITS, Codec
from wootz.backends.cpu.simd.arrays import BYTE
from wootz.backends.cpu.simd.basics import (
    VECTOR,
    Bool,
    Int,
    absolute,
    elementwise,
    maximum,
    minimum,
    repeat,
    where,
)
from wootz.backends.cpu.simd.functions import ROUNDER
from wootz.backends.cpu.simd.lanes import any_of
from wootz.backends.cpu.simd.memory import Pointer, local
from wootz.backends.cpu.simd.storage import narrowed, widened
from wootz.core.blocks import BlockType, Word
from wootz.core.dtypes import DType, bfloat16, float16, float32, int32
from wootz.core.quantized import BLOCK

_SHORT = np.dtype(np.int16)
_BELOW_HALF = float(np.nextafter(np.float32(0.5), 0))


class Span(Record):
    """A span of a stored matrix lies among transposed words, `[word, row]`."""

    words: Pointer
    start: Int  # in bytes of a row
    blocks: Int  # that it has: a row's last span may be short

    def read(self, offset: int, size: int = 4) -> Tile:
        # Where the spans are whole words, LLVM knows the shift, and drops the load that is not needed.
        start = self.start + offset % 4
        low, high = (self.words.load((start // 4 + offset // 4 + i) * LANES, VECTOR) for i in range(2))
        word = elementwise("fshr", high, low, start % 4 * 8)
        return word if size == 4 else word & 256**size - 1

    def floats(self, block: Int, dtype: DType) -> Iterator[Tile]:
        """Yields each column of a block, if the span holds floats of this type."""
        count = BLOCK * dtype.itemsize // 4
        for index in range(count):
            word = self.words.load((self.start // 4 + block * count + index) * LANES, VECTOR)
            if dtype == float32:
                yield word.view(F32)
            elif dtype == bfloat16:
                yield from ((word << 16).view(F32), (word & -0x10000).view(F32))
            else:
                yield from (widened(half.astype(I16), dtype) for half in (word, word >> 16))


class Target(Record):
    """These are the rows from `row` on, in a span of a panel."""

    span: Pointer
    row: Int

    def store(self, offset: Int, dtype: DType, bits: Tile) -> None:
        """Stores the lowest bits of each lane in the field of this integer type that starts at a byte offset."""
        (self.span + offset).cast(dtype).store(self.row, bits)

    def store_block(self, codec: Codec, block: Int, quads: list[Word], *factors: list[Word]) -> None:
        start = codec.header_bytes + block * codec.block_bytes
        single_bytes, words = codec.encode(quads, *factors)
        for index, byte in enumerate(single_bytes):
            self.store(start + index * ROWS, BYTE, byte)
        for index, word in enumerate(words):
            self.store(start + codec.offset("codes") + 4 * index * ROWS, int32, word)


class Recoder(Protocol):
    @property
    def span_blocks(self) -> int: ...

    @property
    def source_bytes(self) -> int:
        """A whole span of one stored row takes so many bytes."""

    @property
    def target_bytes(self) -> int:
        """A whole span of a panel takes so many."""

    def recode(self, span: Span, to: Target) -> Bool:
        """Writes the span, and tells whether it has the kind of values that this recoder watches for."""


class FloatRecoder(Record):
    """This copies floats. It watches for bfloat16 values between 0 and TINY_BITS."""

    itemsize: int
    is_bfloat16: bool

    span_blocks = 1

    @property
    def source_bytes(self) -> int:
        return BLOCK * self.itemsize

    @property
    def target_bytes(self) -> int:
        return ROWS * self.source_bytes

    def recode(self, span: Span, to: Target) -> Bool:
        words = [span.read(offset) for offset in range(0, self.source_bytes, 4)]
        for index, word in enumerate(words):
            if self.itemsize == 4:
                to.store(4 * index * ROWS, int32, word)
            else:
                to.store(4 * index * ROWS, _SHORT, word)
                to.store((4 * index + 2) * ROWS, _SHORT, word >> 16)
        if not self.is_bfloat16:
            return as_tile(False)
        least = as_tile(0x7FFF, I16)
        for word in words:
            least = minimum(word.view(I16) - 1 & 0x7FFF, least)  # zero wraps around
        return any_of(least < (TINY_BITS >> 16) - 1)


class _Block(Record):
    """This is a block as a `BlockType` reads it."""

    span: Span
    table: Pointer

    def read(self, offset: int, size: int = 4) -> Tile:
        return self.span.read(offset, size)

    def lookup(self, index: Tile) -> Tile:
        lanes = local(VECTOR).cast(int32)
        lanes.store(0, index)
        repeat(as_tile(LANES), lambda lane: lanes.store(lane, self.table[lanes[lane]]))
        return lanes.load(0, VECTOR)


class BlockRecoder(Record):
    """This reads the blocks of a GGUF file. Any bits are valid."""

    type: BlockType
    codec: Codec
    table: Pointer

    @property
    def span_blocks(self) -> int:
        return self.codec.span_blocks

    @property
    def source_bytes(self) -> int:
        return self.type.size

    @property
    def target_bytes(self) -> int:
        return self.codec.span_bytes

    def recode(self, span: Span, to: Target) -> Bool:
        type, codec, source = self.type, self.codec, _Block(span, self.table)
        to.store(codec.offset("scales"), _SHORT, type.scale(source))
        if type.min:
            to.store(codec.offset("mins"), _SHORT, type.min(source))
        for block in range(codec.span_blocks):
            quads = [type.quad(source, block * QUADS + quad) for quad in range(QUADS)]
            groups = range(block * codec.groups, (block + 1) * codec.groups)
            factors = ([read(source, group) for group in groups] for read in (type.factor, type.min_factor) if read)
            to.store_block(codec, block, quads, *factors)
        return as_tile(False)


class _Extremes(Record):
    peak: Tile  # the first value of the largest size, or a NaN
    highest: Tile
    lowest: Tile


class Rounder(Record):
    """This quantizes floats, step for step as `ops/formats/rounding.py` does. It watches for values out of range."""

    format: str
    dtype: DType
    codec: Codec

    @property
    def span_blocks(self) -> int:
        return self.codec.span_blocks

    @property
    def source_bytes(self) -> int:
        return self.span_blocks * BLOCK * self.dtype.itemsize

    @property
    def target_bytes(self) -> int:
        return self.codec.span_bytes

    def recode(self, span: Span, to: Target) -> Bool:
        return _round_span(self, span, to)

    def first(self, span: Span) -> _Extremes:
        return _Extremes(*[next(span.floats(0, self.dtype))] * 3)

    def survey(self, span: Span, block: Int, so_far: _Extremes) -> _Extremes:
        peak, highest, lowest = so_far.peak, so_far.highest, so_far.lowest
        for x in span.floats(block, self.dtype):
            peak = where(absolute(x).view(I32) > absolute(peak).view(I32), x, peak)  # as integers, NaN is the largest
            highest, lowest = maximum(x, highest), minimum(x, lowest)
        return _Extremes(peak, highest, lowest)

    def scale(self, found: _Extremes) -> Tile:
        if self.format == "int4":
            return _as_half(maximum(found.highest / 7, found.lowest / -8))
        return {"q8_0": absolute(found.peak) / 127, "q4_0": found.peak / -8}[self.format]

    def store_scale(self, scale: Tile, found: _Extremes, to: Target) -> Bool:
        to.store(self.codec.offset("scales"), _SHORT, narrowed(scale, float16))
        return any_of(~((absolute(_as_half(scale)) < math.inf) & (found.peak == found.peak)))

    def store_block(self, span: Span, block: Int, scale: Tile, to: Target) -> None:
        inverse = where(absolute(1 / scale) < math.inf, 1 / scale, 0.0)
        codes = [self._code(x * inverse) for x in span.floats(block, self.dtype)]
        quads = [sum(codes[first + i] << 8 * i for i in range(4)) for first in range(0, BLOCK, 4)]
        to.store_block(self.codec, block, quads)

    def _code(self, steps: Tile) -> Tile:
        if self.format == "q8_0":
            return (steps + elementwise("copysign", _BELOW_HALF, steps)).astype(I32) + 128
        if self.format == "q4_0":
            return minimum(steps + 8.5, 15.0).astype(I32)
        return (minimum(maximum(steps, -8.0), 7.0) + ROUNDER).view(I32) + 8 & 15


def _as_half(x: Tile) -> Tile:
    return widened(narrowed(x, float16), float16)


@routine
def _round_span(rounder: Rounder, span: Span, to: Target) -> bool:
    found = rounder.first(span)
    for block in range(span.blocks):
        found = rounder.survey(span, block, found)
    scale = rounder.scale(found)
    for block in range(span.blocks):
        rounder.store_block(span, block, scale, to)
    return rounder.store_scale(scale, found, to)
