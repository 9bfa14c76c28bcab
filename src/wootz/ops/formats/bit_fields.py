"""These are the ways in which GGUF's block types pack their numbers."""

from collections.abc import Callable, Sequence
from typing import Any

from wootz.core.blocks import EACH_BYTE, Block, Word
from wootz.core.quantized import Scheme


def half_at(offset: int) -> Callable[[Block], Word]:
    return lambda block: block.read(offset, 2)


def bits(block: Block, start: int, width: int, index: int) -> Word:
    """Returns one of the numbers of `width` bits that fill each byte from `start` on, lowest first."""
    byte, shift = divmod(index * width, 8)
    return block.read(start + byte, 1) >> shift & 2**width - 1


def runs(block: Block, start: int, width: int, run: int, quad: int) -> Word:
    """Returns four numbers of `width` bits, one in each byte.

    They fill the lowest bits of a run of bytes, then its next higher ones, and so on, and then the next run.
    """
    earlier_runs, place = divmod(4 * quad, run * 8 // width)
    field, byte = divmod(place, run)
    return block.read(start + earlier_runs * run + byte) >> field * width & (2**width - 1) * EACH_BYTE


def spread(word: Word) -> Word:
    """Gives each of the lowest four bits a byte."""
    return (word & 15) * 0x00204081 & EACH_BYTE


def with_table(format: str, values: Sequence[int], **others: Any) -> Scheme:
    """Returns the scheme whose codes stand for these integers."""
    zero = 128 if max(values) - min(values) > 127 else -min(values)  # as for Q8_0, where products take signed bytes
    return Scheme(format, (len(values) - 1).bit_length(), zero, table=tuple(v + zero for v in values), **others)
