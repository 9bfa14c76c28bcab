"""`linear` has four arithmetics. Each says how one block of 32 columns of x meets one block of a panel."""

import itertools
from abc import abstractmethod
from collections.abc import Callable, Iterable
from typing import Protocol, TypeVar

from wootz.backends.cpu.isa import TARGET
from wootz.backends.cpu.jit import Record, routine, traced
from wootz.backends.cpu.jit.tile import F32, I8, I32, Tile, as_tile
from wootz.backends.cpu.kernels.weights import (
    Block,
    CodedBlock,
    DenseBlock,
    FloatBlock,
    IntegerBlock,
    UnpackedBlock,
    unpacked_size,
)
from wootz.backends.cpu.panels import QUADS, ROWS, TINY_BITS, Codec
from wootz.backends.cpu.simd.arrays import Row
from wootz.backends.cpu.simd.basics import PAIR, STEP, Int, Shape, absolute, branch, fma, maximum, to_float32, where
from wootz.backends.cpu.simd.dot import code_offset, dot, dot_bfloat16
from wootz.backends.cpu.simd.functions import ROUNDER
from wootz.backends.cpu.simd.lanes import count_of, row_max, row_sum, split
from wootz.backends.cpu.simd.memory import Pointer
from wootz.core.dtypes import int32
from wootz.core.quantized import BLOCK

_UNROLLED = 4  # a whole block's instructions are a tenth slower on a core that shares its front end

Stored = TypeVar("Stored", contravariant=True)  # the blocks that an arithmetic can stage
Operand = TypeVar("Operand")  # the blocks that it multiplies


class Arithmetic(Protocol[Stored, Operand]):
    """An arithmetic encodes x, stages the weight, and multiplies the two, a block at a time."""

    @property
    def encoded_size(self) -> int:
        """An encoded block of one row of x takes so many 32-bit words."""

    @property
    def staged_size(self) -> int:
        """A staged block of a panel takes so many 32-bit words."""

    @property
    def heights(self) -> tuple[int, ...]:
        """A register tile has the last of these numbers of rows. The lower ones serve the last rows of x."""

    def survey(self, x: Row) -> Int:
        """Returns what `encode` needs to know of the whole row."""

    def encode(self, x: Tile, to: Pointer, survey: Int, /) -> None:
        """Stores a block of one row of x in the form that `accumulate` reads."""

    def stage(self, block: Stored, to: Pointer) -> None:
        """Decodes a block into a buffer, so that many tiles can use it."""

    def staged(self, at: Pointer) -> Operand:
        """Returns the block that `stage` has left there."""

    def accumulate(self, sums: tuple[Tile, ...], x: Pointer, blocks: tuple[Operand, ...]) -> tuple[Tile, ...]:
        """Adds to each tile of `sums` the product of its block with x, which has an encoded block per row."""


class Exact(Record):
    """Each output is one chain of float32 multiply-adds."""

    encoded_size = BLOCK
    staged_size = BLOCK * ROWS
    # LLVM keeps a register for each row's x, so a taller tile would spill.
    heights = (2, 4, 8) if TARGET.registers == 32 else (2, 4, 6)

    def survey(self, x: Row) -> Int:
        return 0

    def encode(self, x: Tile, to: Pointer, _: Int) -> None:
        to.store(0, x)

    def stage(self, block: Block, to: Pointer) -> None:
        block.widen(to)

    def staged(self, at: Pointer) -> DenseBlock:
        return DenseBlock(at)

    def accumulate(self, sums: tuple[Tile, ...], x: Pointer, blocks: tuple[FloatBlock, ...]) -> tuple[Tile, ...]:
        if isinstance(blocks[0], DenseBlock):
            return _dense_products(sums, x, blocks)
        return tuple(_add_columns(tile, x, block.columns()) for tile, block in zip(sums, blocks, strict=True))


def _add_columns(sums: Tile, x: Pointer, columns: Iterable[Tile]) -> Tile:
    for column, values in zip(columns, x.broadcasts(Shape(sums.rows, sums.width), Exact.encoded_size), strict=False):
        sums = fma(values, column, sums)
    return sums


@routine
def _dense_products(sums: tuple[Tile, ...], x: Pointer, blocks: tuple[DenseBlock, ...]) -> tuple[Tile, ...]:
    for k in range(0, BLOCK, _UNROLLED):
        sums = _dense_step(sums, x, blocks, k)
    return sums


@traced
def _dense_step(sums: tuple[Tile, ...], x: Pointer, blocks: tuple[DenseBlock, ...], k: Int) -> tuple[Tile, ...]:
    pairs = zip(sums, blocks, strict=True)
    return tuple(_add_columns(tile, x + k, block.columns(k, _UNROLLED)) for tile, block in pairs)


_PAIRS = BLOCK // 2


class Paired(Record):
    """This gives the bits of `Exact` for bfloat16 times bfloat16, with two columns to an instruction.

    That instruction flushes subnormals, so a tile with a tiny value in one of its rows goes a column at a time.
    """

    encoded_size = _PAIRS + 1  # the last word tells of tiny values
    staged_size = _PAIRS * ROWS
    heights = Exact.heights

    def survey(self, x: Row) -> Int:
        return _count_tiny(x)

    def encode(self, x: Tile, to: Pointer, tiny_values: Int) -> None:
        to.cast(int32).store(0, _paired(x.take(range(0, BLOCK, 2)), x.take(range(1, BLOCK, 2))))
        to.cast(int32)[_PAIRS] = tiny_values != 0

    def stage(self, block: DenseBlock, to: Pointer) -> None:
        for pair in range(_PAIRS):
            to.cast(int32).store(pair * ROWS, _paired(*block.columns(2 * pair, 2)))

    def staged(self, at: Pointer) -> Pointer:
        return at.cast(int32)

    def accumulate(self, sums: tuple[Tile, ...], x: Pointer, blocks: tuple[Pointer, ...]) -> tuple[Tile, ...]:
        [tile], [block], words = sums, blocks, x.cast(int32)

        def pairs(multiply: Callable[[Tile, Tile, Tile], Tile]) -> Tile:
            result = tile
            for k in range(_PAIRS):
                result = multiply(
                    words.load(k, Shape(tile.rows, 1), self.encoded_size), block.load(k * ROWS, PAIR), result
                )
            return result

        def one_by_one(x: Tile, w: Tile, sums: Tile) -> Tile:
            sums = fma((x & -0x10000).view(F32), (w & -0x10000).view(F32), sums)
            return fma((x << 16).view(F32), (w << 16).view(F32), sums)

        tiny_values: Int = sum(words[r * self.encoded_size + _PAIRS] for r in range(tile.rows))
        return (branch(tiny_values == 0, lambda: pairs(dot_bfloat16), lambda: pairs(one_by_one), likely=True),)


def _paired(high: Tile, low: Tile) -> Tile:
    """Packs two bfloat16 values into each word."""
    return high.view(I32) | low.view(I32) >> 16 & 0xFFFF


@routine
def _count_tiny(x: Row) -> int:
    count = 0
    for i in range(0, x.size, STEP):
        count += _tiny_in(x.load(i))
    return count


@traced
def _tiny_in(x: Tile) -> Int:
    size = absolute(x).view(I32)
    return count_of((size > 0) & (size < TINY_BITS))


# The integer arithmetics round a block of x to `scale × q`, and encode it in these words:
#
#     q (32 bytes) | scale | minus the sum of q | for each group, the integer at which its dot product starts
#
# That start takes the codec's zero out of the product: it is the group's sum of q times minus the zero. If
# each of two groups has a min, the sum is the first group's, and the second's follows the starts.
_SCALE, _SUM, _STARTS = range(QUADS, QUADS + 3)


class Integer(Record):
    """The sums within a block are exact integers, and a chain of float32 multiply-adds runs over the blocks."""

    codec: Codec

    heights = (2, 4, 6) if TARGET.registers == 32 else (2, 4)
    # A lone tile may be taller: spilling some sums costs less than decoding the weight twice.
    lone_heights = (1, *heights, 8) if TARGET.registers == 32 else (1, *heights)

    @property
    def _sum_words(self) -> tuple[int, ...]:
        return (_SUM, _STARTS + 2) if self.codec.has("mins") and self.codec.groups == 2 else (_SUM,)

    @property
    def encoded_size(self) -> int:
        return _STARTS + 1 + len(self._sum_words)

    @property
    def staged_size(self) -> int:
        return unpacked_size(self.codec)

    def survey(self, x: Row) -> Int:
        return 0

    def stage(self, block: CodedBlock, to: Pointer) -> None:
        block.unpack(to)

    def staged(self, at: Pointer) -> UnpackedBlock:
        return UnpackedBlock(self.codec, at)

    def accumulate(self, sums: tuple[Tile, ...], x: Pointer, blocks: tuple[IntegerBlock, ...]) -> tuple[Tile, ...]:
        return tuple(self._accumulate(tile, x, block) for tile, block in zip(sums, blocks, strict=True))

    @abstractmethod
    def _accumulate(self, sums: Tile, x: Pointer, block: IntegerBlock) -> Tile: ...

    @property
    def _zero(self) -> int:
        """This is the code that `dot` should count as 0, unless a header has one."""
        return 0 if self.codec.has("zeros") else self.codec.zero - code_offset(self.codec.bits)

    def _store_codes(self, q: Tile, to: Pointer, start: Int, sum_scale: Tile | float = 1.0) -> None:
        """Stores q, the groups' starts counted from `start`, and minus the sums of q times `sum_scale`."""
        words = to.cast(int32)
        words.store(0, q.astype(I8).view(I32))
        sums = [row_sum(group) for group in split(q, BLOCK // self.codec.groups)]
        for group, group_sum in enumerate(sums):
            words[_STARTS + group] = start - group_sum * self._zero
        totals = sums if len(self._sum_words) == 2 else [sum(sums[1:], sums[0])]
        for word, total in zip(self._sum_words, totals, strict=True):
            to[word] = -total.astype(F32) * sum_scale

    def _less_mins(self, values: Tile, x: Pointer, mins: tuple[Tile, ...]) -> Tile:
        for word, group_min in zip(self._sum_words, mins, strict=False):
            values = fma(self._column(x, word, values.rows), group_min, values)
        return values

    def _column(self, x: Pointer, word: int, rows: int) -> Tile:
        return x.load(word, Shape(rows, 1), self.encoded_size)

    def _dots(self, x: Pointer, block: IntegerBlock, rows: int, start_at_zero: bool = False) -> Iterable[Tile]:
        """Yields each group's integer products."""
        words, quads, per_group = x.cast(int32), block.quads(), QUADS // self.codec.groups
        for group in range(self.codec.groups):
            starts = as_tile(0, I32).expand(rows, 1) if start_at_zero else self._column(words, _STARTS + group, rows)
            codes = itertools.islice(quads, per_group)
            yield dot(codes, words + group * per_group, self.encoded_size, self.codec.bits, starts)


class Int8(Integer):
    """A block's scale is `max|x| / 127`."""

    def encode(self, x: Tile, to: Pointer, _: Int) -> None:
        abs_max = row_max(absolute(x).view(I32)).view(F32)  # as integers, NaN is the largest, and so spreads
        boost = where(abs_max < 2.0**-100, to_float32(2.0**64), 1.0)  # else the reciprocal could overflow
        inverse = where(abs_max > 0, 127 / (abs_max * boost), 0.0)
        q = fma(x * boost, inverse, ROUNDER).view(I32) - to_float32(ROUNDER).view(I32)
        self._store_codes(q, to, 0)
        to[_SCALE] = abs_max / 127 + (abs_max - abs_max)  # NaN for an infinite value too, which leaves q meaningless

    def _accumulate(self, sums: Tile, x: Pointer, block: IntegerBlock) -> Tile:
        dots = [products.astype(F32) for products in self._dots(x, block, sums.rows, self._zero == 0)]
        scales, minus_sum = block.scales(), self._column(x, _SUM, sums.rows)
        if scales.zeros is not None:
            dots[0] = fma(minus_sum, scales.zeros, dots[0])
        value = dots[0] * scales.steps[0]
        for products, step in zip(dots[1:], scales.steps[1:], strict=True):
            value = fma(products, step, value)
        return fma(self._less_mins(value, x, scales.mins), self._column(x, _SCALE, sums.rows), sums)


_EXPONENT, _ONE_EXPONENT = 0x7F800000, 1 << 23  # the bits of float32


class MxInt8(Integer):
    """A block's scale is the least power of two that brings it within ±127, and then costs no multiplication.

    In the place of the scale stands the float `1.5 × 2^23 × scale`, whose last bit is worth one scale. A dot product
    that starts at that float's bits is therefore, read as a float, that float plus the scaled product. The sum of q
    is stored scaled too.
    """

    def encode(self, x: Tile, to: Pointer, _: Int) -> None:
        abs_max = row_max(absolute(x).view(I32))  # as integers, NaN is the largest
        # 127 is 2^6 × (2 - 2^-6), so a larger mantissa than that has to carry into the exponent.
        exponent = (abs_max + (_ONE_EXPONENT // 64 - 1) & _EXPONENT) - 6 * _ONE_EXPONENT
        scale = maximum(exponent, _ONE_EXPONENT)
        rounder = scale + (23 * _ONE_EXPONENT + _ONE_EXPONENT // 2)
        q = (x + rounder.view(F32)).view(I32) - rounder
        self._store_codes(q, to, rounder, scale.view(F32))
        to[_SCALE] = where(abs_max <= to_float32(127 * 2.0**104).view(I32), rounder.view(F32), float("nan"))

    def _accumulate(self, sums: Tile, x: Pointer, block: IntegerBlock) -> Tile:
        scales, minus_sum = block.scales(), self._column(x, _SUM, sums.rows)
        for products, step in zip(self._dots(x, block, sums.rows), scales.steps, strict=True):
            scaled = products.view(F32) - self._column(x, _SCALE, sums.rows)
            sums = fma(scaled if scales.zeros is None else fma(minus_sum, scales.zeros, scaled), step, sums)
        return self._less_mins(sums, x, scales.mins)
