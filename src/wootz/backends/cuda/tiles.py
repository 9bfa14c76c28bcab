"""On CUDA a quantized Weight is stored in tiles, in the order in which a warp gives them to its tensor core.

A tile is 16 rows of 128 columns. Two tiles, one below the other, make a step, and the steps of 32 rows follow each
other. Lane 4g + q of a warp has the rows g and g + 8, and of each block the columns from 8q on; if a block has two
groups, then four of each, from 4q on. Four columns of both rows are a fragment, and a lane has eight fragments.

    tile       codes | high_bits | scales | mins | factors | min_factors | zeros     those that the format has
    codes      16 bytes for each lane, and again until all are there. A fragment is a word of nibbles, of which
               the rows take turns, and the columns come as 0 2 1 3. Narrower fragments share a word's nibbles,
               from the lowest bit up. With 8 bits, each row has a word.
    high_bits  the same, for the bits of a code beyond a power of two
    the rest   for each g, the entries of row g and then those of row g + 8
"""

from typing import Literal, NamedTuple

import numpy as np

from wootz.core.arrays import HostArray
from wootz.core.dtypes import DType, float16, float32, int32
from wootz.core.quantized import BLOCK, Quantized, Scheme, levels
from wootz.core.sizes import ceil_div, round_up

TILE_ROWS, STEP_ROWS, TILE_COLUMNS = 16, 32, 128
_LANES, _EACH_BYTE = 32, 0x01010101
_CHUNK = 1 << 18  # codes at a time, so that the intermediates stay in the cache
_WORD, _BYTE = np.dtype("<u4"), np.dtype(np.uint8)
_BY_SPAN, _BY_GROUP = ("scales", "mins", "zeros"), ("factors", "min_factors")


class Field(NamedTuple):
    name: str
    dtype: DType
    entries: int  # of one row of a tile


class CodedTiles(NamedTuple):
    """The scales include the scheme's unit. Any `order` follows the last tile."""

    shape: tuple[int, int]
    scheme: Scheme
    stored: int  # columns of the `Quantized`, with its padding
    fields: tuple[Field, ...]  # all but the codes
    has_order: bool
    fits_float16: bool  # whether every value is certain to lie in its range

    @property
    def format(self) -> str:
        return self.scheme.format

    @property
    def dtype(self) -> DType:
        return float32

    @property
    def steps(self) -> int:
        return ceil_div(self.stored, TILE_COLUMNS)

    @property
    def groups(self) -> Literal[1, 2]:
        """Tells how many a block has."""
        return 2 if any(field.entries * BLOCK > TILE_COLUMNS for field in self.fields) else 1

    @property
    def tile_bytes(self) -> int:
        """They are whole sectors of a GPU's memory."""
        row = TILE_COLUMNS * self.scheme.bits // 8 + sum(f.entries * f.dtype.itemsize for f in self.fields)
        return round_up(TILE_ROWS * row, 32)

    @property
    def order_offset(self) -> int:
        return round_up(self.shape[0], STEP_ROWS) // TILE_ROWS * self.steps * self.tile_bytes

    def unpack(self, data: HostArray) -> Quantized:
        (rows, columns), scheme, parts = self.shape, self.scheme, self._parts(data)
        quads = sum(_spread(parts[name], width) << shift for name, width, shift in _code_planes(scheme.bits))
        codes = np.empty((round_up(rows, STEP_ROWS), self.steps * TILE_COLUMNS), _BYTE)
        target = self._as_quads(codes)
        target[...] = _swapped(np.asarray(quads)).reshape(target.shape)
        arrays: dict[str, HostArray] = {"codes": np.ascontiguousarray(codes[:rows, : self.stored])}
        for name, _, entries in self.fields:
            table = parts[name].transpose(0, 2, 4, 3, 1, 5).reshape(len(codes), self.steps * entries)
            starts = np.arange(0, self.stored, scheme.span if name in _BY_SPAN else scheme.group)
            arrays[name] = table[:rows].take(starts * entries // TILE_COLUMNS, axis=1)
        if scheme.unit != 1:
            arrays["scales"] = _narrowed(arrays["scales"] / scheme.unit)
        if scheme.factor_bits == 4:
            arrays["factors"], arrays["min_factors"] = arrays["factors"] & 15, arrays["factors"] >> 4 & 15
        if self.has_order:
            arrays["order"] = data[self.order_offset :].view(int32)
        return Quantized(scheme, columns, **arrays)

    def _parts(self, data: HostArray) -> dict[str, HostArray]:
        """Views each part of the tiles. Their axes begin with [32 rows, step, tile]."""
        outer = ceil_div(self.shape[0], STEP_ROWS), self.steps, 2
        tiles, parts, start = data[: self.order_offset].reshape(*outer, self.tile_bytes), {}, 0
        shapes: dict[str, tuple[DType, tuple[int, ...]]] = {
            name: (_WORD, (ceil_div(width, 2), _LANES, min(2 * width, 4)))
            for name, width, _ in _code_planes(self.scheme.bits)
        }
        shapes |= {name: (dtype, (8, 2, entries)) for name, dtype, entries in self.fields}
        for name, (dtype, shape) in shapes.items():
            end = start + int(np.prod(shape)) * dtype.itemsize
            parts[name], start = tiles[..., start:end].view(dtype).reshape(*outer, *shape), end
        return parts

    def _as_quads(self, codes: HostArray) -> HostArray:
        """Views padded codes, four to a word, as [32 rows, step, tile, g, q, block, half, row]."""
        outer = len(codes) // STEP_ROWS, 2, 2, 8, self.steps, TILE_COLUMNS // BLOCK
        words = codes.view(_WORD)
        quads = words.reshape(*outer, 2, 4).swapaxes(-1, -2) if self.groups == 2 else words.reshape(*outer, 4, 2)
        return quads.transpose(0, 4, 1, 3, 6, 5, 7, 2)


def pack_tiles(matrix: Quantized) -> tuple[CodedTiles, HostArray]:
    scheme, arrays, (rows, stored) = matrix.scheme, matrix.arrays(), matrix.codes.shape
    if scheme.unit != 1:
        arrays["scales"] = matrix.scales.astype(float32) * scheme.unit
    if scheme.factor_bits == 4:
        arrays["factors"] = arrays["factors"] | arrays.pop("min_factors") << 4
    spans = 1 if scheme.span % TILE_COLUMNS == 0 or scheme.span >= stored else TILE_COLUMNS // BLOCK
    fields = tuple(
        Field(name, arrays[name].dtype, TILE_COLUMNS // scheme.group if name in _BY_GROUP else spans)
        for name in ("scales", "mins", *_BY_GROUP, "zeros")
        if name in arrays
    )
    layout = CodedTiles(matrix.shape, scheme, stored, fields, "order" in arrays, _fits_float16(matrix))
    data = np.zeros(layout.order_offset + (4 * stored if layout.has_order else 0), _BYTE)
    parts, more_rows = layout._parts(data), (0, round_up(rows, STEP_ROWS) - rows)

    count = max(1, _CHUNK // max(1, STEP_ROWS * stored))
    for first in range(0, ceil_div(rows, STEP_ROWS), count):
        own = matrix.codes[first * STEP_ROWS : (first + count) * STEP_ROWS]
        codes = np.zeros((round_up(len(own), STEP_ROWS), layout.steps * TILE_COLUMNS), _BYTE)
        codes[: len(own), :stored] = own
        quads = _swapped(np.ascontiguousarray(layout._as_quads(codes)))
        for name, width, shift in _code_planes(scheme.bits):
            bits = quads if width == scheme.bits else quads >> shift & (2**width - 1) * _EACH_BYTE
            _squeeze(bits, width, parts[name][first : first + count])
    for name, _, entries in fields:
        columns = np.arange(layout.steps * entries) * (TILE_COLUMNS // entries)
        table = arrays[name].take(columns // (scheme.span if name in _BY_SPAN else scheme.group), axis=1, mode="clip")
        target = parts[name].transpose(0, 2, 4, 3, 1, 5)
        target[...] = np.pad(table, (more_rows, (0, 0))).reshape(target.shape)
    if matrix.order is not None:
        data[layout.order_offset :].view(int32)[:] = matrix.order
    return layout, data


def _code_planes(bits: int) -> list[tuple[str, int, int]]:
    """Returns the name of each, its bits, and the first of them in a code."""
    low = 1 << bits.bit_length() - 1
    return [("codes", low, 0), *([("high_bits", bits - low, low)] if bits > low else [])]


def _swapped(quads: HostArray) -> HostArray:
    """Exchanges the two middle bytes of each word."""
    return quads ^ ((quads ^ quads >> 8) & 0xFF00) * 0x101


def _squeeze(quads: HostArray, width: int, plane: HostArray) -> None:
    *outer, vectors, _, words = plane.shape
    if width < 8:
        nibbles = (quads[..., 0] | quads[..., 1] << 4).reshape(-1, 4 // width)
        quads = np.asarray(sum(nibbles[:, n] << n * width for n in range(4 // width)))
    plane[...] = quads.reshape(*outer, _LANES, vectors, words).swapaxes(-2, -3)


def _spread(plane: HostArray, width: int) -> HostArray:
    """Undoes `_squeeze`, but gives the quads end to end."""
    words, mask = plane.swapaxes(-2, -3).ravel(), (2**width - 1) * _EACH_BYTE
    shifts = [first + 4 * row for first in range(0, 4, width) for row in range(2)] if width < 8 else [0]
    return np.stack([words >> shift & mask for shift in shifts], axis=-1).ravel()


def _narrowed(scales: HostArray) -> HostArray:
    """Returns float32 scales in float16, if that loses nothing."""
    with np.errstate(over="ignore"):
        narrow = scales.astype(float16)
    return narrow if np.array_equal(narrow, scales, equal_nan=True) else scales


def _fits_float16(matrix: Quantized) -> bool:
    def peak(array: HostArray | None, absent: float = 1) -> float:
        return absent if array is None else float(np.abs(array.astype(float32)).max(initial=0))

    level = max(float(np.nanmax(levels(matrix.scheme))), peak(matrix.zeros, matrix.scheme.zero))
    scaled = level * matrix.scheme.unit * peak(matrix.scales) * peak(matrix.factors)
    return scaled + peak(matrix.mins, 0) * peak(matrix.min_factors) <= float(np.finfo(float16).max)
