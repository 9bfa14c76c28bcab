"""Kernels read and write the caller's arrays as rows.

A `Row` learns its type and stride at run time, so one compiled kernel serves every mix: a load tests the type once
per tile, and a row that is strided or ends within the tile goes element by element through a buffer. No access
strays past a row's end. A `FastRow` has the same methods without the tests, at the price of a variant per type.
"""

from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np

from wootz.backends.cpu.isa import LINE
from wootz.backends.cpu.jit import Record, routine, traced
from wootz.backends.cpu.jit.tile import F64, Tile, as_tile
from wootz.backends.cpu.simd.basics import (
    WIDE,
    Bool,
    Float,
    Int,
    Result,
    Shape,
    branch,
    fill_from,
    minimum,
    repeat,
    where,
    zeros,
)
from wootz.backends.cpu.simd.memory import Pointer, local, words
from wootz.backends.cpu.simd.storage import narrowed, widened
from wootz.core.dtypes import FLOATS, INDICES, STORAGE, DType, boolean, float16, float32, int8, int32

_TYPES: tuple[Any, ...] = (None, *FLOATS, *INDICES, boolean, int8)
BYTE, _SHORT = np.dtype(np.uint8), np.dtype(np.int16)


def type_code(dtype: DType | None) -> int:
    """Returns the number by which a kernel knows a type at run time."""
    return 0 if dtype is None else _TYPES.index(dtype, 1)


def _by_type(code: Int, dtypes: Sequence[DType], then: Callable[[DType], Result]) -> Result:
    """Emits `then(dtype)` for the type with this code. If only the run tells it, a branch picks among `dtypes`."""
    first, *others = [_TYPES[code]] if isinstance(code, int) and _TYPES[code] else dtypes
    if not others:
        return then(first)
    return branch(as_tile(code) == type_code(first), lambda: then(first), lambda: _by_type(code, others, then))


@traced
def rounded(x: Tile, code: Int) -> Tile:
    """Returns what `x` would be after being stored in the type with this code."""
    return _by_type(code, STORAGE, lambda dtype: widened(narrowed(x, dtype), dtype))


class Row(Record):
    """A row is the last axis of an array, at one index of the others."""

    address: Int
    code: Int  # of its type; 0 if the array is absent
    step: Int  # bytes from one element to the next
    size: Int
    dense_size: Int  # `size` if the elements are adjacent, else 0

    @property
    def present(self) -> Bool:
        return self.code != 0

    def at(self, address: Int) -> Self:
        """Returns a row like this one at another address."""
        return self.replace(address=address)

    def part(self, start: Int, size: Int) -> Self:
        """Returns the `size` elements from `start` on, or as many as there are."""
        size = minimum(size, self.size - start)
        dense_size = minimum(size, self.dense_size)
        return self.replace(address=self.address + start * self.step, size=size, dense_size=dense_size)

    def load(self, index: Int, shape: Shape = WIDE) -> Tile:
        """Loads a tile as float32, with zeros past the row's end."""

        def gather() -> Tile:
            buffer = local(shape)
            buffer.store(0, zeros(shape))
            self._each(index, shape.width, buffer, lambda ours, theirs, i: theirs.store(i, ours[0]))
            return buffer.address

        address = branch(self._is_whole(index, shape.width), lambda: self._at(index), gather, likely=True)
        return _by_type(self.code, STORAGE, lambda dtype: Pointer(address, dtype).load(0, shape))

    def load_or(self, index: Int, fill: Float) -> Tile:
        """Loads a tile as float32, with `fill` past the row's end."""
        return fill_from(self.load(index), self.size - index, fill)

    def store(self, index: Int, tile: Tile) -> Tile:
        """Stores a tile, rounded to the row's type, and returns the rounded values.

        What falls past the end is dropped.
        """
        whole, buffer = self._is_whole(index, tile.width), local(Shape(1, tile.width))
        address = where(whole, self._at(index), buffer.address)

        def scatter() -> None:
            self._each(index, tile.width, buffer, lambda ours, theirs, i: ours.store(0, theirs[i]))

        written = _by_type(self.code, STORAGE, lambda dtype: Pointer(address, dtype).store_rounded(0, tile))
        branch(whole, lambda: None, scatter, likely=True)
        return written

    def prefetch(self, index: Int, shape: Shape = WIDE) -> None:
        for offset in range(0, 4 * shape.width, LINE):
            Pointer(self._at(index), BYTE).prefetch(offset)

    def integer(self, index: Int, default: Int = 0) -> Int:
        """Reads one integer, or gives `default` if the array is absent."""
        return self._scalar(index, INDICES, as_tile(default))

    def number(self, index: Int, default: Float = 0.0) -> Float:
        """Reads one float as float64, or gives `default` if the array is absent."""
        return self._scalar(index, FLOATS, as_tile(default, F64))

    def flag(self, index: Int) -> Bool:
        return Pointer(self._at(index), BYTE)[0] != 0

    def set_integer(self, index: Int, value: Int) -> None:
        _by_type(self.code, INDICES, lambda dtype: Pointer(self._at(index), dtype).store(0, value))

    def set_float32(self, index: Int, value: Float) -> None:
        """Writes one element of a row that is known to hold float32."""
        Pointer(self._at(index), float32).store(0, value)

    def _scalar(self, index: Int, dtypes: Sequence[DType], default: Tile) -> Tile:
        def read(dtype: DType) -> Tile:
            return Pointer(self._at(index), dtype)[0].astype(default.element)

        return branch(as_tile(self.present), lambda: _by_type(self.code, dtypes, read), lambda: default)

    def _at(self, index: Int) -> Tile:
        return self.address + index * self.step

    def _is_whole(self, index: Int, width: int) -> Tile:
        return index + width <= self.dense_size

    def _each(self, index: Int, width: int, buffer: Pointer, move: Callable[..., None]) -> None:
        """Calls `move(element, buffer, i)` for the elements of a tile, as integers of their size."""

        def loop(dtype: DType) -> None:
            raw = int32 if dtype == float32 else _SHORT
            count = minimum(self.size - index, width)
            repeat(count, lambda i: move(Pointer(self._at(index + i), raw), buffer.cast(raw), i))

        _by_type(self.code, (float32, float16), loop)


class FastRow(Row):
    """A fast row is whole tiles of adjacent elements. Its code and step are compile-time constants."""

    def load(self, index: Int, shape: Shape = WIDE) -> Tile:
        return _by_type(self.code, (float32,), lambda dtype: Pointer(self.address, dtype).load(index, shape))

    def load_or(self, index: Int, fill: Float) -> Tile:
        return self.load(index)

    def store(self, index: Int, tile: Tile) -> Tile:
        return _by_type(self.code, (float32,), lambda dtype: Pointer(self.address, dtype).store_rounded(index, tile))


class Rows(Record):
    """Indexing picks a row of an array.

    The first index runs over any number of leading axes, as if they were flattened.
    """

    first: Row
    leading: Int  # the address of their (size, stride) pairs, innermost first; the outermost has size 0
    strides: tuple[Int, ...]  # of the axes that have an index of their own

    @property
    def present(self) -> Bool:
        return self.first.present

    @property
    def width(self) -> Int:
        return self.first.size

    def __getitem__(self, index: Int | tuple[Int, ...]) -> Row:
        flat, *others = index if isinstance(index, tuple) else (index,)
        offset = sum((i * step for i, step in zip(others, self.strides, strict=True)), _offset(self.leading, flat))
        return self.first.at(self.first.address + offset)

    def next(self, row: Row) -> Row:
        """Returns the row whose last index is one higher."""
        return row.at(row.address + self.strides[-1])


@routine
def _offset(leading: int, index: int) -> int:
    """Returns the byte offset of a flat index into the leading axes."""
    axes, offset = words(leading), 0
    while axes[0] != 0:
        offset += index % axes[0] * axes[1]
        index //= axes[0]
        axes += 2
    return offset + index * axes[1]


@traced
def as_row(values: Pointer, size: Int) -> Row:
    """Views memory that is padded to whole tiles as a row."""
    return FastRow(values.address, type_code(values.dtype), values.dtype.itemsize, size, size)
