"""These are the register tiles of `decode`, which read keys and values where they lie.

For the scores, a vector holds four adjacent channels of each of several keys. With AVX2:

    key 0: c0 c1 c2 c3 | key 1: c0 c1 c2 c3     times     q: c0 c1 c2 c3 | c0 c1 c2 c3

For the weighted sums, it holds adjacent channels of one value.
"""

import numpy as np

from wootz.backends.cpu.isa import LANES, LINE
from wootz.backends.cpu.jit import Record
from wootz.backends.cpu.jit.tile import F32, I16, I32, I64, Tile
from wootz.backends.cpu.kernels.attention.blocks import SCALES, bytes_at
from wootz.backends.cpu.kernels.attention.jobs import KEYS
from wootz.backends.cpu.kernels.attention.problem import QUAD
from wootz.backends.cpu.simd.basics import VECTOR, Int, Shape, fma, where, zeros
from wootz.backends.cpu.simd.dot import pinned
from wootz.backends.cpu.simd.lanes import join
from wootz.backends.cpu.simd.memory import Pointer
from wootz.backends.cpu.simd.storage import widened
from wootz.core.dtypes import DType, bfloat16, float16, float32, int8

_IN_VECTOR = LANES // QUAD  # keys
_MOST_KEYS = 8  # whose addresses fit the registers
_PIECE = 16  # the bytes that one load takes of a key
Sums = tuple[Tile, ...]


class Tiling(Record):
    """A register tile has `rows` rows, and at most `breadth` vectors for each."""

    rows: int
    breadth: int
    dtype: DType  # of the keys and values as the tiles read them
    has_runs: bool  # whether the codes have several scales a row, which the tiles then apply

    @property
    def keys(self) -> int:
        """A tile of scores has so many keys."""
        return min(self.breadth * _IN_VECTOR, _MOST_KEYS)

    @property
    def step(self) -> int:
        """A piece of a key has so many channels."""
        return _PIECE // self.dtype.itemsize

    def zeros(self) -> Sums:
        """Starts a tile of scores."""
        return (zeros(Shape(self.rows, LANES)),) * (self.keys // _IN_VECTOR)

    def key_scales(self, keys: Pointer, run: Int) -> Sums | None:
        """Gives each listed key's lanes its scale for a run of channels, if it has runs."""
        if not self.has_runs:
            return None
        scales = [Pointer(keys[SCALES + j], float32)[run].expand(1, QUAD) for j in range(self.keys)]
        return tuple(join(scales[j : j + _IN_VECTOR]) for j in range(0, self.keys, _IN_VECTOR))

    def add_scores(self, sums: Sums, q: Pointer, pitch: Int, keys: Pointer, scales: Sums | None, c: Int) -> Sums:
        """Adds the products of the queries and a piece of each listed key, from channel c on."""
        stored = self.dtype if self.dtype == float32 else np.dtype(f"i{self.dtype.itemsize}")
        pieces = [Pointer(keys[j], stored).load(c, Shape(1, self.step)) for j in range(self.keys)]
        for first in range(0, self.step, QUAD):
            queries = q.load(c + first, Shape(self.rows, QUAD), pitch).take([*range(QUAD)] * _IN_VECTOR)
            quads = [self._quads(pieces[j : j + _IN_VECTOR], first) for j in range(0, self.keys, _IN_VECTOR)]
            if scales is not None:
                quads = [codes * scale for codes, scale in zip(quads, scales, strict=True)]
            sums = tuple(fma(queries, vector, tile) for vector, tile in zip(quads, sums, strict=True))
            if self.rows > 4:  # or else LLVM loads the next queries early, and spills
                sums = tuple(map(pinned, sums))
        return sums

    def _quads(self, pieces: list[Tile], first: int) -> Tile:
        """Makes a vector of the four channels from `first` on of each piece."""
        joined = join(pieces)
        columns = [key * self.step + first + i for key in range(len(pieces)) for i in range(QUAD)]
        if self.dtype == bfloat16:  # putting zeros below them takes one shuffle, and none across the pieces
            return joined.take([at for column in columns for at in (joined.width, column)], joined & 0).view(F32)
        if self.dtype == int8:  # likewise: a code fills all bytes of its word, and a shift leaves it once
            return joined.take([column for column in columns for _ in range(4)]).view(I32).signed_shift(24).astype(F32)
        if self.dtype == float16 and len(pieces) == 4:  # two halves interleave without crossing the pieces either
            even, odd, half = join(pieces[::2]).view(I64), join(pieces[1::2]).view(I64), first // QUAD
            return widened(even.take([half, half + 4, half + 2, half + 6], odd).view(I16), float16)
        return widened(joined.take(columns), self.dtype)

    def scores(self, sums: Sums) -> Tile:
        """Adds up each key's four sums."""
        tile = join(sums)
        for _ in range(2):
            tile = tile.take(range(0, tile.width, 2)) + tile.take(range(1, tile.width, 2))
        return tile

    @property
    def turn_words(self) -> int:
        """A turn is a piece's first channel, and then the key and byte offset of each line of values to prefetch."""
        return 1 + 2 * max(1, self.keys * _PIECE // LINE)

    def turns(self, key_channels: int, value_channels: int) -> tuple[int, ...]:
        """Lists a turn for each piece of the keys. The lines go in order of address, which memory serves fastest.

        Reading the channel from a list also keeps LLVM from advancing a pointer for every key, all on the stack.
        """
        starts, per_turn = range(0, key_channels, self.step), self.turn_words // 2
        row_bytes = max(1, value_channels) * self.dtype.itemsize
        lines = [(key, offset) for key in range(self.keys) for offset in range(0, row_bytes, LINE)]
        words: list[int] = []
        for turn, c in enumerate(starts):
            words.append(c)
            for i in range(turn * per_turn, (turn + 1) * per_turn):
                words += lines[i * len(lines) // (len(starts) * per_turn)]
        return tuple(words)

    def prefetch_values(self, values: Pointer, turn: Pointer) -> None:
        for i in range(1, self.turn_words, 2):
            bytes_at(values[turn[i]]).prefetch(turn[i + 1])

    def prefetch_scales(self, *entries: Pointer) -> None:
        """Prefetches the scales of a tile's rows, taking it that those of four share a line."""
        for first in entries if self.dtype == int8 else ():
            for j in range(0, self.keys, QUAD):
                bytes_at(first[SCALES + j]).prefetch(0)

    def prefetch(self, key: Pointer, c: Int) -> None:
        """Prefetches as much of a listed key as `add_value` reads of a value, from channel c on."""
        for i in range(0, self.breadth * LANES, LINE // self.dtype.itemsize):
            Pointer(key[0], self.dtype).prefetch(c + i)

    def runs(self, c: Int, run: Int) -> tuple[Int, ...] | None:
        """Says which scale each vector from channel c on has, if the values have runs."""
        return tuple((c + i * LANES) // run for i in range(self.breadth)) if self.has_runs else None

    def add_value(self, sums: Sums, weights: Pointer, value: Pointer, runs: tuple[Int, ...] | None, c: Int) -> Sums:
        """Adds a listed value, from channel c on, times each row's weight for it."""
        vectors = [Pointer(value[0], self.dtype).load(c + i * LANES, VECTOR).astype(F32) for i in range(self.breadth)]
        if runs is not None:
            vectors = [codes * Pointer(value[SCALES], float32)[run] for codes, run in zip(vectors, runs, strict=True)]
        column = weights.load(0, Shape(self.rows, 1), KEYS)
        return tuple(fma(column, vector, tile) for vector, tile in zip(vectors, sums, strict=True))

    def where_shown(self, shown: Pointer, added: Sums, sums: Sums) -> Sums:
        is_shown = shown.load(0, Shape(self.rows, 1), KEYS).expand(self.rows, LANES) > 0.0
        return tuple(where(is_shown, new, old) for new, old in zip(added, sums, strict=True))

    def load(self, source: Pointer, pitch: Int, rescales: Pointer) -> Sums:
        """Loads the sums so far, rescaled."""
        column = rescales.load(0, Shape(self.rows, 1))
        return tuple(source.load(i * LANES, Shape(self.rows, LANES), pitch) * column for i in range(self.breadth))

    def store(self, sums: Sums, to: Pointer, pitch: Int) -> None:
        for i, tile in enumerate(sums):
            to.store(i * LANES, tile, pitch)
