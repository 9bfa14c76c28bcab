"""A block type says where a file's block holds each part of a `Quantized`.

It says so once, in integer arithmetic on words. A word has 32 bits for each of many blocks: it is a NumPy array where
this module reads them, and a vector register where a kernel does.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from wootz.core.arrays import HostArray
from wootz.core.dtypes import DType, float16
from wootz.core.quantized import Quantized, Scheme

Word = Any  # it takes `+ - * & | ^ << >>`, wraps around, and shifts in zeros
EACH_BYTE = 0x01010101
_INT8 = np.dtype(np.int8)
_CHUNK = 1 << 19  # bytes at a time, so that they stay in the cache while each word is picked out


class Block(Protocol):
    def read(self, offset: int, size: int = 4) -> Word:
        """Returns the little-endian number in 1, 2 or 4 of the block's bytes."""

    def lookup(self, index: Word) -> Word:
        """Returns an entry of the type's table."""


@dataclass(frozen=True, eq=False, repr=False)
class BlockType:
    """A block holds one span of a row. The functions give the bits of its parts, and their higher bits are dropped."""

    scheme: Scheme
    size: int  # in bytes
    quad: Callable[[Block, int], Word]  # the codes of the four columns with this number, one in each byte
    scale: Callable[[Block], Word]
    factor: Callable[[Block, int], Word] | None = None  # of the group with this number
    min: Callable[[Block], Word] | None = None
    min_factor: Callable[[Block, int], Word] | None = None
    table: Callable[[], HostArray] | None = None  # uint32, with an entry for every index that any bytes can give
    scale_type: DType = float16
    factor_type: DType = _INT8

    def __repr__(self) -> str:
        return f"BlockType({self.scheme.format})"

    def empty(self) -> Quantized:
        """Returns a matrix without rows or columns, which has this type's scheme and fields."""
        return self.read(np.empty((0, 0), np.uint8))

    def row_bytes(self, columns: int) -> int:
        return columns // self.scheme.span * self.size

    def read(self, data: HostArray) -> Quantized:
        """Reads a matrix from its bytes, `[N, bytes of a row]`."""
        rows, spans, scheme = len(data), data.shape[1] // self.size, self.scheme
        blocks, groups = np.ascontiguousarray(data).reshape(-1, self.size), scheme.span // scheme.group
        # Each array of the Quantized: its function, its entries in a block, and their type.
        fields: dict[str, tuple[Any, int, DType]] = {
            "codes": (self.quad, scheme.span // 4, np.dtype(np.uint32)),
            "scales": (lambda block, _: self.scale(block), 1, self.scale_type),
        }
        if self.factor:
            fields["factors"] = self.factor, groups, self.factor_type
        if least := self.min:
            fields["mins"] = lambda block, _: least(block), 1, float16
        if self.min_factor:
            fields["min_factors"] = self.min_factor, groups, _INT8
        arrays: dict[str, Any] = {}
        for name, (function, entries, dtype) in fields.items():
            bits = np.empty((len(blocks), entries), f"u{dtype.itemsize}")
            for first in range(0, len(blocks), step := _CHUNK // self.size):
                block = _Blocks(self, blocks[first : first + step])
                bits[first : first + step] = np.array([function(block, index) for index in range(entries)]).T
            arrays[name] = bits.reshape(rows, spans * entries).view(np.uint8 if name == "codes" else dtype)
        return Quantized(scheme, spans * scheme.span, **arrays)


@dataclass(frozen=True)
class _Blocks:
    type: BlockType
    data: HostArray  # [block, byte]

    def read(self, offset: int, size: int = 4) -> Word:
        return self.data[:, offset : offset + size].view(f"<u{size}")[:, 0].astype(np.uint32)

    def lookup(self, index: Word) -> Word:
        assert self.type.table
        return self.type.table()[index]


def trits(word: Word, place: int) -> Word:
    """Reads each byte as a fraction of 256, and returns its digit at this place in base 3."""
    even, odd = word, word >> 8
    for _ in range(place + 1):
        even, odd = (even & 0x00FF00FF) * 3, (odd & 0x00FF00FF) * 3
    return even >> 8 & 0x00030003 | odd & 0x03000300


def from_trits(places: Sequence[Word]) -> Word:
    """Returns the word in which `trits` finds these five."""
    numbers, word = sum(digits * 3 ** (4 - place) for place, digits in enumerate(places)), 0
    for shift in range(0, 32, 8):
        word |= ((numbers >> shift & 255) * (2**24 // 243) + 0xFFFF) >> 16 << shift  # 256 / 243 times, rounded up
    return word
