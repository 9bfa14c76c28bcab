"""This is RoPE. An item is a token: its row of each table is widened once, and serves all its heads."""

import math
from typing import Protocol

from wootz.backends.cpu.jit import Record, routine
from wootz.backends.cpu.jit.tile import Tile
from wootz.backends.cpu.program import Program, are_fast, per_row, rows, variable
from wootz.backends.cpu.simd.arrays import Row, Rows
from wootz.backends.cpu.simd.basics import PAIR, WIDE, Bool, Int, fma
from wootz.backends.cpu.simd.memory import Pointer
from wootz.backends.cpu.simd.rowwise import PADDING, copy_row, fill_row, widen_row
from wootz.backends.cpu.simd.streaming import finish_writes, outgrow_cache, write
from wootz.core.spec import Spec


def _rotated(a: Tile, b: Tile, cos: Tile, sin: Tile) -> tuple[Tile, Tile]:
    return fma(a, cos, -b * sin), fma(b, cos, a * sin)


class _Pairing(Protocol):
    """A pairing says which two channels of a head are rotated together."""

    def rotate(self, x: Row, to: Row, pairs: Int, i: Int, cos: Tile, sin: Tile, past_cache: Bool) -> None:
        """Rotates a tile of the head's `pairs` pairs, from pair i on."""


class _Halves(Record):
    """Pair i is channels i and `pairs + i`."""

    def rotate(self, x: Row, to: Row, pairs: Int, i: Int, cos: Tile, sin: Tile, past_cache: Bool) -> None:
        a, b = _rotated(x.part(0, pairs).load(i, PAIR), x.part(pairs, pairs).load(i, PAIR), cos, sin)
        write(to.part(0, pairs), i, a, past_cache)
        write(to.part(pairs, pairs), i, b, past_cache)


class _Interleaved(Record):
    """Pair i is channels 2i and 2i + 1."""

    def rotate(self, x: Row, to: Row, pairs: Int, i: Int, cos: Tile, sin: Tile, past_cache: Bool) -> None:
        both, width = x.part(0, 2 * pairs).load(2 * i, WIDE), WIDE.width
        a, b = _rotated(both.take(range(0, width, 2)), both.take(range(1, width, 2)), cos, sin)
        write(to.part(0, 2 * pairs), 2 * i, a.take([j // 2 + j % 2 * a.width for j in range(width)], b), past_cache)


class _Tables(Record):
    cos: Rows
    sin: Rows
    length: Int
    positions: Rows


@routine
def _rope(
    first: int,
    last: int,
    pairing: _Pairing,
    x: Rows,
    heads: int,
    tables: _Tables,
    out: Rows,
    cos: Pointer,
    sin: Pointer,
    is_large: bool,
) -> None:
    pairs, rest = tables.cos.width, x.width - 2 * tables.cos.width
    past_cache = is_large != 0 and out.first.address != x.first.address
    for token in range(first, last):
        position = tables.positions[token].integer(0)
        if not 0 <= position < tables.length:
            for head in range(heads):
                fill_row(out[token, head], math.nan)
            continue
        widen_row(tables.cos[position], cos)
        widen_row(tables.sin[position], sin)
        source, to = x[token, 0], out[token, 0]
        for _ in range(heads):
            for i in range(0, pairs, PADDING):
                pairing.rotate(source, to, pairs, i, cos.load(i, PAIR), sin.load(i, PAIR), past_cache)
            if rest:
                copy_row(source.part(2 * pairs, rest), to.part(2 * pairs, rest))
            source, to = x.next(source), out.next(to)
    if past_cache:
        finish_writes()


def rope(program: Program, x: Spec, cos: Spec, sin: Spec, positions: Spec, out: Spec, interleaved: bool) -> None:
    *tokens, heads, dim = x.shape
    tables = _Tables(rows(cos), rows(sin), variable(cos.shape[0]), per_row(positions, tuple(tokens)))
    buffers = (program.scratch(cos.shape[1] + PADDING) for _ in range(2))
    pairing: _Pairing = _Interleaved() if interleaved else _Halves()
    fast = are_fast(x, out, tile=PADDING) and cos.shape[1] % PADDING == 0
    arguments = pairing, rows(x, 2, fast), heads, tables, rows(out, 2, fast), *buffers, outgrow_cache(x, out)
    program.launch(_rope, math.prod(tokens), 4 * heads * dim, *arguments)
