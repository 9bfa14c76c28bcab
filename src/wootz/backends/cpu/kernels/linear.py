"""`linear` takes two launches: one encodes x, and the other multiplies it by panels of the weight.

As many rows as fit one register tile stream the weight through it. More rows keep a piece of a panel in the L1 cache,
decoded if that pays, and run register tiles of x over it. Both add the same terms in the same order, so a row's bits do
not depend on the batch.
"""

import itertools
from typing import Any, Protocol

from wootz.backends.cpu import panels
from wootz.backends.cpu.isa import LANES, TARGET
from wootz.backends.cpu.jit import Record, routine, traced
from wootz.backends.cpu.jit.tile import Tile, stack
from wootz.backends.cpu.kernels.integers import Int8, Integer, MxInt8
from wootz.backends.cpu.kernels.products import Arithmetic, Exact, Paired, Run
from wootz.backends.cpu.kernels.weights import Block, Matrix, Panels, Plain, column_order, reader, stored_columns
from wootz.backends.cpu.panels import ROWS, CodedPanels, DensePanels
from wootz.backends.cpu.program import Program, row, rows, variable
from wootz.backends.cpu.simd.arrays import Row, Rows
from wootz.backends.cpu.simd.basics import PAIR, Int, Shape, branch, fma, minimum, repeat, zeros
from wootz.backends.cpu.simd.lanes import row_sum
from wootz.backends.cpu.simd.memory import Pointer, local, spilled
from wootz.core.dtypes import bfloat16, float32
from wootz.core.quantized import BLOCK
from wootz.core.sizes import ceil_div, round_up
from wootz.core.spec import Spec
from wootz.core.weight import Layout

_STAGED = 4096  # float32 words of the weight in the L1 cache: half of the smallest
BAND = 264  # rows of x that pass over a staged piece; their share of x stays in the L2 cache
_GROUP = 8  # panels that use that share before the next is read
_TEMP_WORDS = 1 << 21  # more rows than fit are multiplied in several rounds
_DOT_ROWS, _DOTS = 3, 4  # up to so many rows of x meet a plain array's rows directly, so many at a time
_DOT_TILE, _DOT_SUMS = Shape(_DOTS, ROWS), Shape(_DOT_ROWS, ROWS)

_Arithmetic = Arithmetic[Any, Any]  # the planner picks one that takes the weight's kind of blocks


class Encoded(Record):
    """The encoded blocks of x lie in the order that the product reads them: `[piece of K, tile, block, row]`."""

    arithmetic: _Arithmetic
    data: Pointer
    start: Int  # the first row of x
    rows: Int
    padded_rows: Int
    tile_rows: Int
    blocks: Int
    depth: Int  # blocks in a piece of K

    def tile(self, first_row: Int, first_block: Int) -> Pointer:
        """Points to the tile of rows that starts at `first_row`, in the piece that starts at `first_block`."""
        depth = minimum(self.depth, self.blocks - first_block)
        return self.data + (first_block * self.padded_rows + first_row * depth) * self.arithmetic.encoded_size


class Output(Protocol):
    def write(self, r: Int, panel: Int, sums: Tile) -> None:
        """Stores one panel's sums for row r of x."""

    def prefetch(self, r: Int, panel: Int) -> None:
        """Starts to fetch the lines that `write` will fill."""


class _Output(Record):
    out: Rows
    bias: Row

    def write(self, r: Int, panel: Int, sums: Tile) -> None:
        """Adds the bias to one panel's sums for row r, and stores them."""
        biased = branch(self.bias.present, lambda: sums + self.bias.load(panel * ROWS, PAIR), lambda: sums)
        self.out[r].store(panel * ROWS, biased)

    def prefetch(self, r: Int, panel: Int) -> None:
        self.out[r].prefetch(panel * ROWS, PAIR)


_run = traced(Run)


@routine
def encode(first: int, last: int, x: Rows, order: Row, encoded: Encoded) -> None:
    """Encodes x for its arithmetic. An item is a row, and those that pad the last tile are zeros."""
    size = encoded.arithmetic.encoded_size
    for r in range(first, last):
        source = x[encoded.start + r] if r < encoded.rows else x.first.part(0, 0)
        in_tile, survey = r % encoded.tile_rows, encoded.arithmetic.survey(source)
        for start in range(0, encoded.blocks, encoded.depth):
            to, end = encoded.tile(r - in_tile, start) + in_tile * size, min(start + encoded.depth, encoded.blocks)
            for block in range(start, end, LANES):
                run = _run(source, order, block, min(LANES, end - block), to, encoded.tile_rows * size)
                encoded.arithmetic.encode(run, survey)
                to += LANES * encoded.tile_rows * size


class Streams(Record):
    """So many panels, each from its own part of the weight, stream at once through tiles of so many rows."""

    count: int
    rows: int
    fetches: int  # the lines of each block that they prefetch into the L2 cache

    def items(self, panels: Int) -> Int:
        return (panels + self.count - 1) // self.count

    def panels(self, item: Int, panels: Int) -> tuple[Int, ...]:
        """Returns an item's panels. A stream that has run out repeats the last panel."""
        return tuple(minimum(item + number * self.items(panels), panels - 1) for number in range(self.count))

    def no_sums(self) -> tuple[Tile, ...]:
        return (zeros(Shape(self.rows, ROWS)),) * self.count

    def read(self, weight: Panels, chosen: tuple[Int, ...], span: Int, index: Int) -> tuple[Block, ...]:
        ahead = span * weight.span_blocks + index + TARGET.streaming.far // weight.block_bytes
        for panel, fetch in itertools.product(chosen, range(self.fetches)):
            weight.prefetch(panel, ahead, fetch)
        return tuple(weight.block_in_span(panel, span, index, streamed=not self.fetches) for panel in chosen)

    def spilled(self, sums: tuple[Tile, ...]) -> Pointer:
        """Stores the sums as `[stream, row, lane]`."""
        return spilled(stack(sums))


@routine
def stream(first: int, last: int, streams: Streams, x: Encoded, weight: Panels, output: Output, count: int) -> None:
    """Multiplies one tile of x by `count` panels. An item is a panel from each stream."""
    for item in range(first, last):
        chosen, sums = streams.panels(item, count), streams.no_sums()
        encoded, per_span = x.data, weight.span_blocks
        for span in range((x.blocks + per_span - 1) // per_span):  # so that LLVM converts a header only once
            for index in range(min(per_span, x.blocks - span * per_span)):
                sums = x.arithmetic.accumulate(sums, encoded, streams.read(weight, chosen, span, index))
                encoded += streams.rows * x.arithmetic.encoded_size
        kept = streams.spilled(sums)
        for panel in range(item, count, streams.items(count)):
            for r in range(x.rows):
                output.write(x.start + r, panel, kept.load(r * ROWS, PAIR))
            kept += streams.rows * ROWS


class Scratch(Record):
    staged: Pointer | None  # a piece of a panel, decoded; None if each tile decodes it for itself
    sums: Pointer  # [panel of the group, row of the band, lane]


class _Piece(Record):
    """A piece is `depth` successive blocks of one panel, which stay in the L1 cache while tiles of x pass over them."""

    arithmetic: _Arithmetic
    weight: Matrix
    staged: Pointer | None
    panel: Int
    first_block: Int
    depth: Int
    is_staging: bool = False  # whether reading a block stages it

    @property
    def stages_late(self) -> bool:
        """Tells whether the first tile stages the piece as it goes. With floats, x may have too few rows to fill it."""
        return self.staged is not None and isinstance(self.arithmetic, Integer)

    def stage(self) -> None:
        if self.staged is not None and not self.stages_late:
            repeat(self.depth, self.replace(is_staging=True).block)

    def block(self, b: Int) -> object:
        """Returns block b in a form that the arithmetic multiplies."""
        stored = self.weight.block(self.panel, self.first_block + b)
        if self.staged is None:
            return stored
        at = self.staged + b * self.arithmetic.staged_size
        return self.arithmetic.stage(stored, at) if self.is_staging else self.arithmetic.staged(at)


class _Prefetch(Record):
    """The tiles of a band take turns to fetch the next piece, so that memory works while they do."""

    panel: Int
    first_block: Int
    turn: Int
    turns: Int


_piece, _prefetch = traced(_Piece), traced(_Prefetch)


@routine
def multiply(
    first: int, last: int, x: Encoded, weight: Matrix, output: Output, count: int, band: int, scratch: Scratch
) -> None:
    """Multiplies many rows of x by `count` panels. An item is a panel times a band of rows."""
    while first < last:
        top, left = first // count * band, first % count
        height, group = min(band, x.rows - top), min(_GROUP, count - left, last - first)
        tiles = (height + x.tile_rows - 1) // x.tile_rows
        for start in range(0, max(1, x.blocks), x.depth):
            depth = min(x.depth, x.blocks - start)
            for p in range(group):
                piece = _piece(x.arithmetic, weight, scratch.staged, left + p, start, depth)
                piece.stage()
                if p + 1 < group:
                    next_panel, next_block = left + p + 1, start
                elif start + depth < x.blocks:
                    next_panel, next_block = left, start + depth
                else:
                    next_panel, next_block = left + group, 0
                for t in range(tiles):
                    r, ahead = t * x.tile_rows, _prefetch(next_panel, next_block, t, tiles)
                    sums, top_row = scratch.sums + (p * tiles * x.tile_rows + r) * ROWS, x.start + top + r
                    # A tile writes what it finishes, so that the next one's products hide the stores' misses.
                    finished = min(x.tile_rows, height - r) if start + depth == x.blocks else 0
                    for i in range(finished):
                        output.prefetch(top_row + i, left + p)
                    _fitting_tile(height - r, x.tile(top + r, start), piece, sums, ahead)
                    for i in range(finished):
                        output.write(top_row + i, left + p, sums.load(i * ROWS, PAIR))
        first += group


@traced
def _fitting_tile(rows: Int, x: Pointer, piece: _Piece, sums: Pointer, ahead: _Prefetch) -> None:
    """Runs the lowest register tile that covers the rows, or the tallest if it is the one that stages the piece."""

    def choose(height: int, *taller: int) -> None:
        def run() -> None:
            _tile(Shape(height, ROWS), x, piece, sums, ahead)

        if taller:
            branch(rows <= height, run, lambda: choose(*taller))
        else:
            run()

    def stage() -> None:
        _tile(Shape(heights[-1], ROWS), x, piece.replace(is_staging=True), sums, ahead)

    heights = piece.arithmetic.heights
    if piece.stages_late:
        branch(ahead.turn == 0, stage, lambda: choose(*heights))
    else:
        choose(*heights)


@routine
def _tile(shape: Shape, x: Pointer, piece: _Piece, sums: Pointer, ahead: _Prefetch) -> None:
    """Adds the product of a tile of x and a piece of a panel to `sums`, which it holds in registers meanwhile."""
    arithmetic, weight = piece.arithmetic, piece.weight
    tile: tuple[Tile, ...] = (sums.load(0, shape) if piece.first_block else zeros(shape),)
    for b in range(piece.depth):
        fetch = ahead.turn
        while fetch < weight.fetches:
            weight.prefetch(ahead.panel, ahead.first_block + b, fetch)
            fetch += ahead.turns
        block = piece.block(b)
        tile = arithmetic.accumulate(tile, x + b * arithmetic.heights[-1] * arithmetic.encoded_size, (block,))
    sums.store(0, tile[0])


@routine
def _dots(first: int, last: int, x: Encoded, weight: Plain, output: _Output) -> None:
    """Multiplies a few rows of x by a plain array, which it would not pay to transpose.

    An item is a panel's worth of the array's rows.
    """
    sums = local(_DOT_SUMS)
    for panel in range(first, last):
        for n in range(0, ROWS, _DOTS):
            for r in range(x.rows):
                values, tile = x.tile(r, 0), zeros(_DOT_TILE)
                for k in range(0, x.blocks * BLOCK, ROWS):
                    tile = fma(_some_rows(weight, panel * ROWS + n, k), values.load(k, PAIR), tile)
                sums.store(r * ROWS + n, row_sum(tile))
        for r in range(x.rows):
            output.write(r, panel, sums.load(r * ROWS, PAIR))


@traced
def _some_rows(weight: Plain, first: Int, k: Int) -> Tile:
    """Loads a tile of `_DOTS` rows, and prefetches the rows after them."""
    for n in range(_DOTS):
        weight.row(first + _DOTS + n).prefetch(k, PAIR)
    return stack([weight.row(first + n).load(k, PAIR) for n in range(_DOTS)])


def linear(program: Program, x: Spec, weight: Spec, bias: Spec | None, out: Spec, activations: str) -> None:
    m, count = out.size // out.shape[-1], panels.count(out.shape[-1])
    matrix, order, blocks = reader(weight), column_order(weight), stored_columns(weight) // BLOCK
    output = _Output(rows(out), row(bias))

    arithmetic = choose_arithmetic(x, weight.layout, m, activations)
    streams = choose_streams(matrix, arithmetic, m) if isinstance(matrix, Panels) else None
    is_tiled = m > _DOT_ROWS if isinstance(matrix, Plain) else streams is None
    tile_rows = arithmetic.heights[-1] if is_tiled else streams.rows if streams else 1
    depth = piece_depth(blocks, arithmetic) if is_tiled else max(1, blocks)

    row_words = max(1, blocks) * arithmetic.encoded_size
    per_round = min(round_up(m, tile_rows), max(1, _TEMP_WORDS // (row_words * BAND)) * BAND)
    data = program.temp(per_round * row_words)
    scratch = new_scratch(program, weight, arithmetic, min(per_round, BAND), ceil_div(m, tile_rows))
    for start in range(0, m, per_round):
        height = min(per_round, m - start)
        encoded = Encoded(
            arithmetic,
            data,
            start=variable(start),
            rows=variable(height),
            padded_rows=variable(round_up(height, tile_rows)),
            tile_rows=variable(tile_rows),
            blocks=variable(blocks),
            depth=variable(depth),
        )
        program.launch(encode, round_up(height, tile_rows), 2 * BLOCK * blocks, rows(x), order, encoded)
        if is_tiled:
            band = round_up(_even_share(height, BAND), tile_rows)
            items, cost = count * ceil_div(height, band), panel_bytes(weight) * band // 4
            program.launch(multiply, items, cost, encoded, matrix, output, count, band, scratch)
        elif streams:
            cost = streams.count * panel_bytes(weight)
            program.launch(stream, streams.items(count), cost, streams, encoded, matrix, output, count)
        else:
            program.launch(_dots, count, panel_bytes(weight), encoded, matrix, output)


def choose_arithmetic(x: Spec, layout: Layout | None, rows: int, activations: str) -> _Arithmetic:
    # Permuted columns would group x into other blocks than those that the caller allowed to be rounded.
    if isinstance(layout, CodedPanels) and layout.codec.has_integers and not layout.permuted and activations != "exact":
        return Int8(layout.codec) if activations == "int8" else MxInt8(layout.codec)
    if isinstance(layout, DensePanels) and layout.pairs and x.dtype == bfloat16 and rows > Paired.heights[-1]:
        return Paired()
    return Exact()


def choose_streams(matrix: Panels, arithmetic: _Arithmetic, rows: int) -> Streams | None:
    """Returns how to stream the weight, or None if x has too many rows for that."""
    heights = arithmetic.lone_heights if isinstance(arithmetic, Integer) else (1,)
    if rows > heights[-1]:
        return None
    if rows == 1:
        return Streams(TARGET.streaming.streams, 1, TARGET.streaming.far_lines if matrix.codec else 0)
    # The arithmetic of several rows leaves the processor too few loads in flight to fetch ahead by itself.
    return Streams(1, min(height for height in heights if height >= rows), matrix.fetches)


def new_scratch(program: Program, weight: Spec, arithmetic: _Arithmetic, band: int, tiles: int) -> Scratch:
    """Reserves what `multiply` works in, for bands of so many rows, when about so many tiles use each piece."""
    staged = program.scratch(_STAGED) if _staging_pays(weight, arithmetic, tiles) else None
    return Scratch(staged, program.scratch(_GROUP * band * ROWS))


def _staging_pays(weight: Spec, arithmetic: _Arithmetic, tiles: int) -> bool:
    """Tells whether to decode each piece once for all its tiles. Otherwise every tile decodes it for itself."""
    if isinstance(weight.layout, DensePanels):
        return isinstance(arithmetic, Paired) or (weight.dtype != float32 and tiles > 6)
    return isinstance(arithmetic, Exact) or tiles > 2


def panel_bytes(weight: Spec) -> int:
    matrix = reader(weight)
    block_bytes = matrix.block_bytes if isinstance(matrix, Panels) else BLOCK * ROWS * weight.dtype.itemsize
    return stored_columns(weight) // BLOCK * block_bytes


def piece_depth(blocks: int, arithmetic: _Arithmetic) -> int:
    return _even_share(blocks, _STAGED // arithmetic.staged_size)


def _even_share(total: int, most: int) -> int:
    """Returns the size of the fewest equal parts of `total` that are at most `most`."""
    return ceil_div(total, ceil_div(total, most)) if total else 1
