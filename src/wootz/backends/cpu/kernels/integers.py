"""These two arithmetics of `linear` round x to 8 bits, and multiply it by a quantized weight's levels as integers."""

import itertools
import operator
from abc import abstractmethod
from collections.abc import Iterable, Iterator

from wootz.backends.cpu.isa import LANES, TARGET
from wootz.backends.cpu.jit import Record
from wootz.backends.cpu.jit.tile import F32, I8, I32, Tile, as_tile
from wootz.backends.cpu.kernels.products import Run
from wootz.backends.cpu.kernels.weights import (
    ROW_BLOCK,
    CodedBlock,
    IntegerBlock,
    Scales,
    UnpackedBlock,
    UnpackingBlock,
    unpacked_size,
)
from wootz.backends.cpu.panels import QUADS, Codec
from wootz.backends.cpu.simd.arrays import Row
from wootz.backends.cpu.simd.basics import Int, Shape, absolute, fma, maximum, repeat, to_float32, where, zeros
from wootz.backends.cpu.simd.dot import code_offset, dot, pinned
from wootz.backends.cpu.simd.functions import ROUNDER
from wootz.backends.cpu.simd.lanes import join, reduce, reduce_across, split
from wootz.backends.cpu.simd.memory import Pointer, local, spilled
from wootz.core.dtypes import int32
from wootz.core.quantized import BLOCK

# They round a block of x to `scale × q`, and encode it in these words:
#
#     q (32 bytes) | scale | minus the sum of q | for each group, the integer at which its dot product starts
#
# That start takes the codec's zero out of the product: it is the group's sum of q times minus the zero. If
# each of two groups has a min, the sum is the first group's, and the second's follows the starts.
_SCALE, _SUM, _STARTS = range(QUADS, QUADS + 3)
_SQUARE = Shape(LANES, LANES)


class _Rounding(Record):
    """Each lane says how to round one block of x."""

    factors: tuple[Tile, ...]  # what `_rounded` takes
    scale: Tile  # as it is stored
    start: Tile | int  # from which the groups' starts are counted
    sum_scale: Tile | float  # by which the sums of q are multiplied


class _Half(Record):
    """This is one of the two vectors of a block's rows."""

    block: IntegerBlock
    number: int

    def _own(self, tile: Tile) -> Tile:
        return split(tile, LANES)[self.number]

    def quads(self) -> Iterator[Tile]:
        return map(self._own, self.block.quads())

    def scales(self) -> Scales:
        both = self.block.scales()
        own_zeros = None if both.zeros is None else self._own(both.zeros)
        return Scales(tuple(map(self._own, both.steps)), own_zeros, tuple(map(self._own, both.mins)))


class Integer(Record):
    """The sums within a block are exact integers, and a chain of float32 multiply-adds runs over the blocks."""

    codec: Codec

    heights = (2, 4, 6) if TARGET.registers == 32 else (2, 4)

    @property
    def lone_heights(self) -> tuple[int, ...]:
        """A lone tile may be taller: spilling some sums costs less than staging the weight."""
        if TARGET.registers < 32:
            return 1, *self.heights
        return (1, *self.heights, 8, 10, 12) if TARGET.folds_broadcasts else (1, *self.heights, 8)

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

    def encode(self, run: Run, _: Int) -> None:
        """Works out each block's scale and sums in a lane of its own. One by one, they are long chains of latency."""
        values, groups = local(Shape(LANES, BLOCK)), range(self.codec.groups)
        peaks, totals = local(_SQUARE).cast(int32), [local(_SQUARE).cast(int32) for _ in groups]
        for square in (peaks, *totals):
            square.store(0, zeros(_SQUARE).view(I32))

        def measure(b: Int) -> None:
            run.claim(b)
            values.store(b * BLOCK, x := run.load(b))
            peaks.store(b * LANES, reduce(maximum, absolute(x).view(I32), LANES))  # as integers, NaN is the largest

        repeat(run.count, measure)
        rounding = self._rounding(reduce_across(maximum, peaks.load(0, _SQUARE)).view(F32))
        factors = [spilled(factor) for factor in rounding.factors]

        def store_codes(b: Int) -> None:
            q = self._rounded(values.load(b * BLOCK, ROW_BLOCK), [factor[b] for factor in factors])
            run.place(b).cast(int32).store(0, q.astype(I8).view(I32))
            for total, group in zip(totals, split(q, BLOCK // len(groups)), strict=True):
                total.store(b * LANES, reduce(operator.add, group, LANES))

        repeat(run.count, store_codes)
        sums = [reduce_across(operator.add, total.load(0, _SQUARE)) for total in totals]
        words = {word: spilled(lanes).cast(int32) for word, lanes in self._other_words(rounding, sums)}

        def store_other_words(b: Int) -> None:
            for word, lanes in words.items():
                run.place(b).cast(int32)[word] = lanes[b]

        repeat(run.count, store_other_words)

    def _other_words(self, rounding: _Rounding, sums: list[Tile]) -> Iterator[tuple[int, Tile]]:
        """Yields each word that follows q, with its bits as float32, from each group's sum of q."""
        yield _SCALE, rounding.scale
        for group, group_sum in enumerate(sums):
            yield _STARTS + group, (rounding.start - group_sum * self._zero).view(F32)
        totals = sums if len(self._sum_words) == 2 else [sum(sums[1:], sums[0])]
        for word, total in zip(self._sum_words, totals, strict=True):
            yield word, -total.astype(F32) * rounding.sum_scale

    def stage(self, block: CodedBlock, to: Pointer) -> UnpackingBlock:
        return UnpackingBlock(block, to)

    def staged(self, at: Pointer) -> UnpackedBlock:
        return UnpackedBlock(self.codec, at)

    def accumulate(self, sums: tuple[Tile, ...], x: Pointer, blocks: tuple[IntegerBlock, ...]) -> tuple[Tile, ...]:
        is_tall = sums[0].rows > self.heights[-1]
        add = self._by_halves if is_tall and TARGET.folds_broadcasts else self._accumulate
        return tuple(add(tile, x, block) for tile, block in zip(sums, blocks, strict=True))

    def _by_halves(self, sums: Tile, x: Pointer, block: IntegerBlock) -> Tile:
        """Multiplies one vector of rows after the other, so that only half of the dot products need registers."""
        left, right = split(sums, LANES)
        left = self._accumulate(left, x, _Half(block, 0))
        return join([left, self._accumulate(right, x.afresh(), _Half(block, 1))])

    @abstractmethod
    def _rounding(self, abs_max: Tile) -> _Rounding: ...

    @abstractmethod
    def _rounded(self, x: Tile, factors: list[Tile]) -> Tile:
        """Returns a block's q, given its own lane of each of `_Rounding.factors`."""

    @abstractmethod
    def _accumulate(self, sums: Tile, x: Pointer, block: IntegerBlock) -> Tile: ...

    @property
    def _zero(self) -> int:
        """This is the code that `dot` should count as 0, unless a header has one."""
        return 0 if self.codec.has("zeros") else self.codec.zero - code_offset(self.codec.bits)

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


def _settled(sums: Tile) -> Tile:
    """Has a half finish one group before it starts the next, which LLVM would otherwise do at once, and spill."""
    return pinned(sums) if sums.width == LANES else sums


class Int8(Integer):
    """A block's scale is `max|x| / 127`."""

    def _rounding(self, abs_max: Tile) -> _Rounding:
        boost = where(abs_max < 2.0**-100, to_float32(2.0**64), 1.0)  # else the reciprocal could overflow
        inverse = where(abs_max > 0, 127 / (abs_max * boost), 0.0)
        scale = abs_max / 127 + (abs_max - abs_max)  # NaN for an infinite value too, which leaves q meaningless
        return _Rounding((boost, inverse), scale, start=0, sum_scale=1.0)

    def _rounded(self, x: Tile, factors: list[Tile]) -> Tile:
        boost, inverse = factors
        return fma(x * boost, inverse, ROUNDER).view(I32) - to_float32(ROUNDER).view(I32)

    def _accumulate(self, sums: Tile, x: Pointer, block: IntegerBlock) -> Tile:
        dots = (products.astype(F32) for products in self._dots(x, block, sums.rows, self._zero == 0))
        first, scales = next(dots), block.scales()
        if scales.zeros is not None:
            first = fma(self._column(x, _SUM, sums.rows), scales.zeros, first)
        value = _settled(first * scales.steps[0])
        for products, step in zip(dots, scales.steps[1:], strict=True):
            value = _settled(fma(products, step, value))
        return fma(self._less_mins(value, x, scales.mins), self._column(x, _SCALE, sums.rows), sums)


_EXPONENT, _ONE_EXPONENT = 0x7F800000, 1 << 23  # the bits of float32


class MxInt8(Integer):
    """A block's scale is the least power of two that brings it within ±127, and then costs no multiplication.

    In the place of the scale stands the float `1.5 × 2^23 × scale`, whose last bit is worth one scale. A dot product
    that starts at that float's bits is therefore, read as a float, that float plus the scaled product. The sum of q
    is stored scaled too.
    """

    def _rounding(self, abs_max: Tile) -> _Rounding:
        bits = abs_max.view(I32)
        # 127 is 2^6 × (2 - 2^-6), so a larger mantissa than that has to carry into the exponent.
        exponent = (bits + (_ONE_EXPONENT // 64 - 1) & _EXPONENT) - 6 * _ONE_EXPONENT
        scale = maximum(exponent, _ONE_EXPONENT)
        rounder = scale + (23 * _ONE_EXPONENT + _ONE_EXPONENT // 2)
        stored = where(bits <= to_float32(127 * 2.0**104).view(I32), rounder.view(F32), float("nan"))
        return _Rounding((rounder.view(F32),), stored, start=rounder, sum_scale=scale.view(F32))

    def _rounded(self, x: Tile, factors: list[Tile]) -> Tile:
        [rounder] = factors
        return (x + rounder).view(I32) - rounder.view(I32)

    def _accumulate(self, sums: Tile, x: Pointer, block: IntegerBlock) -> Tile:
        scales, minus_sum = block.scales(), self._column(x, _SUM, sums.rows)
        for products, step in zip(self._dots(x, block, sums.rows), scales.steps, strict=True):
            scaled = products.view(F32) - self._column(x, _SCALE, sums.rows)
            sums = fma(scaled if scales.zeros is None else fma(minus_sum, scales.zeros, scaled), step, sums)
            sums = _settled(sums)
        return self._less_mins(sums, x, scales.mins)
