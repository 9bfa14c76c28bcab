"""A user's kernel reaches memory only through these rows, so it cannot stray, whatever indices it computes.

Outside an array, a load gives zeros and a store is dropped. That costs nothing: a row tests for its end anyway.
"""

import numbers
from collections.abc import Callable
from typing import Any, Literal

from wootz.backends.cpu.custom.faults import Guard
from wootz.backends.cpu.jit import Record
from wootz.backends.cpu.jit.tile import I64, Tile, as_tile, stack
from wootz.backends.cpu.jit.tracing import emit
from wootz.backends.cpu.simd import arrays, basics
from wootz.backends.cpu.simd.basics import (
    SCALAR,
    WIDE,
    Bool,
    Float,
    Int,
    branch,
    fill_from,
    maximum,
    to_float32,
    where,
)
from wootz.backends.cpu.simd.memory import Pointer

Role = Literal["input", "indices", "output", "absent"]  # working memory is an output
_LARGEST_TILE = 4096  # eight times the largest register file


class Shape(basics.Shape):
    """This is a tile's shape: any number of rows, whose width is a power of two."""

    def __post_init__(self) -> None:
        if not all(isinstance(size, int) and size > 0 for size in (self.rows, self.width)):
            raise ValueError(f"a Shape needs positive Python integers, got ({self.rows}, {self.width})")
        if self.width.bit_count() != 1 or self.rows * self.width > _LARGEST_TILE:
            wanted = f"a width that is a power of two, and at most {_LARGEST_TILE} elements"
            raise ValueError(f"a Shape needs {wanted}, got ({self.rows}, {self.width})")


class FencedRow(arrays.Row):
    """A fenced row also keeps a tile at a negative index from being read or written."""

    def _is_whole(self, index: Int, width: int) -> Tile:
        return _is_below(index, maximum(self.dense_size - (width - 1), 0))

    def _each(self, index: Int, width: int, buffer: Pointer, move: Callable[..., None]) -> None:
        super()._each(where(index < 0, self.size, index), width, buffer, move)


class Row(Record):
    """A row is the last axis of an array, at one index of the others."""

    _row: FencedRow
    _role: Role
    _guard: Guard | None

    @property
    def size(self) -> Int:
        return self._row.size

    @property
    def present(self) -> Bool:
        return self._role != "absent"

    def load(self, index: Int, shape: basics.Shape = WIDE) -> Tile:
        """Loads a tile of one row as float32, with zeros past the row's end."""
        if _checked(shape).rows != 1:
            raise ValueError(f"a row loads a tile of one row, got {shape.rows}: use `rows.load(r, i, shape)`")
        if self._role == "indices":
            raise TypeError("indices are read with `integer`")
        return self._row.load(self._element("loads", index), shape)

    def load_or(self, index: Int, fill: Float, shape: basics.Shape = WIDE) -> Tile:
        """Loads a tile as float32, with `fill` past the row's end."""
        return fill_from(self.load(index, shape), self.size - index, fill)

    def number(self, index: Int) -> Float:
        return self.load(index, SCALAR)

    def integer(self, index: Int) -> Int:
        if self._role not in ("indices", "absent"):
            raise TypeError("floats are read with `load` or `number`")
        index = self._element("loads", index)
        return branch(_is_below(index, self.size), lambda: self._row.integer(index), lambda: as_tile(0), likely=True)

    def store(self, index: Int, tile: Tile | Float) -> Tile:
        """Stores a tile or a number, rounded to the row's type, and returns the rounded values."""
        if self._role != "output":
            raise TypeError("a kernel cannot store to an input")
        if (tile := to_float32(tile)).rows != 1:
            raise ValueError(f"a row stores a tile of one row, got {tile.rows}: use `rows.store(r, i, tile)`")
        return self._row.store(self._element("stores to", index), tile)

    def __getitem__(self, index: Any) -> None:
        raise TypeError("a row has no items: use `load`, `number` or `integer`")

    def __setitem__(self, index: Any, value: Any) -> None:
        raise TypeError("a row has no items: use `store`")

    def _element(self, access: str, index: Int) -> Tile:
        index = _as_index(index)
        if self._guard:
            self._guard.check(access, "column", index, self.size)
        return index


class Rows(Record):
    """These are the rows of an array, numbered as if all axes but the last were one."""

    _first: Row
    _leading: Int | None  # the table of those axes, as in `arrays.Rows`; None where one stride does
    _stride: Int
    count: Int

    @property
    def width(self) -> Int:
        return self._first.size

    @property
    def present(self) -> Bool:
        return self._first.present

    def __getitem__(self, index: Int) -> Row:
        return self._pick(self._row_number("takes", index), self._first._guard)

    def __setitem__(self, index: Any, value: Any) -> None:
        raise TypeError("a row cannot be assigned: use `rows[r].store(i, tile)`")

    def load(self, row: Int, index: Int, shape: basics.Shape) -> Tile:
        """Loads the tile whose first element is there, with zeros past the last row and column."""
        one = Shape(1, _checked(shape).width)
        return stack([each.load(index, one) for each in self._band("loads", row, shape.rows)])

    def store(self, row: Int, index: Int, tile: Tile | Float) -> Tile:
        """Stores the part of a tile that lies within the array, and returns the rounded values."""
        tile = to_float32(tile)
        return stack([each.store(index, tile[r]) for r, each in enumerate(self._band("stores to", row, tile.rows))])

    def _band(self, access: str, row: Int, height: int) -> list[Row]:
        """Returns a tile's rows. Only the first has to be in the array."""
        row = self._row_number(access, row)
        return [self._pick(row + r, None if r else self._first._guard) for r in range(height)]

    def _row_number(self, access: str, index: Int) -> Tile:
        index = _as_index(index)
        if (guard := self._first._guard) and self.present:
            guard.check(access, "row", index, self.count)
        return index

    def _pick(self, index: Tile, guard: Guard | None) -> Row:
        """Returns a row, which is empty if the array has no such one."""
        first, exists = self._first._row, _is_below(index, self.count)
        if self._leading is None:
            row = first.at(first.address + index * self._stride)
        else:
            row = first.at(arrays.Rows(first, self._leading, ())[index].address)
        row = row.replace(size=where(exists, first.size, 0), dense_size=where(exists, first.dense_size, 0))
        return Row(row, self._first._role, guard)


def _is_below(index: Tile, limit: Tile) -> Tile:
    """Tests `0 <= index < limit` with one comparison."""
    return Tile(emit().icmp_unsigned("<", index.value, limit.value))


def _as_index(value: Any) -> Tile:
    is_scalar = isinstance(value, Tile) and value.rows * value.width == 1
    if isinstance(value, numbers.Integral) or (is_scalar and not value.is_float):
        return as_tile(value, I64)
    raise TypeError(f"an index needs to be one integer, got {_kind_of(value)}")


def _checked(shape: Any) -> basics.Shape:
    if not isinstance(shape, basics.Shape):
        raise TypeError(f"shape needs to be a Shape, got {_kind_of(shape)}")
    return shape


def _kind_of(value: Any) -> str:
    return str(value) if isinstance(value, Tile) else type(value).__name__
