"""An arithmetic says how one block of 32 columns of x meets one block of a panel.

The two here multiply floats, and `integers` has two that round x.
"""

from collections.abc import Callable, Iterable
from typing import Protocol, TypeVar

from wootz.backends.cpu.isa import TARGET
from wootz.backends.cpu.jit import Record, routine, traced
from wootz.backends.cpu.jit.tile import F32, I32, Tile
from wootz.backends.cpu.kernels.weights import ROW_BLOCK, Block, DenseBlock, FloatBlock
from wootz.backends.cpu.panels import ROWS, TINY_BITS
from wootz.backends.cpu.simd.arrays import Row
from wootz.backends.cpu.simd.basics import PAIR, STEP, Int, Shape, absolute, branch, fma, repeat
from wootz.backends.cpu.simd.dot import dot_bfloat16
from wootz.backends.cpu.simd.lanes import count_of
from wootz.backends.cpu.simd.memory import Pointer, local
from wootz.core.dtypes import int32
from wootz.core.quantized import BLOCK

_UNROLLED = 4  # a whole block's instructions are a tenth slower on a core that shares its front end

Stored = TypeVar("Stored", contravariant=True)  # the blocks that an arithmetic can stage
Operand = TypeVar("Operand")  # the blocks that it multiplies


class Run(Record):
    """A run is up to `LANES` successive blocks of one row of x, and the places for their encoded forms."""

    x: Row
    order: Row  # of a permuted weight's columns
    first: Int
    count: Int
    to: Pointer
    stride: Int

    def load(self, b: Int) -> Tile:
        k = (self.first + b) * BLOCK
        return branch(self.order.present, lambda: _gather(self.x, self.order, k), lambda: self.x.load(k, ROW_BLOCK))

    def place(self, b: Int) -> Pointer:
        return self.to + b * self.stride

    def claim(self, b: Int) -> None:
        """Prefetches a block's place, which the last product has left in every core, and one in the next run."""
        self.place(b).claim(0)
        self.place(b + self.count).claim(0)


@routine
def _gather(x: Row, order: Row, first: int) -> Tile:
    """Loads a block of x in the order of a permuted weight's columns."""
    values = local(ROW_BLOCK)
    for k in range(BLOCK):
        column = order.integer(first + k)
        values[k] = x.number(column) if 0 <= column < x.size else 0.0
    return values.load(0, ROW_BLOCK)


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

    def encode(self, run: Run, survey: Int, /) -> None:
        """Stores some blocks of x in the form that `accumulate` reads."""

    def stage(self, block: Stored, to: Pointer) -> Operand:
        """Decodes a block into a buffer, so that many tiles can use it, and returns it for the first of them."""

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

    def encode(self, run: Run, _: Int) -> None:
        repeat(run.count, lambda b: run.place(b).store(0, run.load(b)))

    def stage(self, block: Block, to: Pointer) -> DenseBlock:
        block.widen(to)
        return self.staged(to)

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

    def encode(self, run: Run, tiny_values: Int) -> None:
        def encode_block(b: Int) -> None:
            x, to = run.load(b), run.place(b).cast(int32)
            to.store(0, _paired(x.take(range(0, BLOCK, 2)), x.take(range(1, BLOCK, 2))))
            to[_PAIRS] = tiny_values != 0

        repeat(run.count, encode_block)

    def stage(self, block: DenseBlock, to: Pointer) -> Pointer:
        for pair in range(_PAIRS):
            to.cast(int32).store(pair * ROWS, _paired(*block.columns(2 * pair, 2)))
        return self.staged(to)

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
