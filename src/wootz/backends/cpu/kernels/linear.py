"""`linear`. One launch encodes x, and a second multiplies it by panels of the weight.

One row streams the weight through registers. More rows keep a piece of a panel in the L1 cache, decoded if that
pays, and run register tiles of x over it. Both add the same terms in the same order, so a row's bits do not
depend on the batch.
"""

from typing import Any

from wootz.backends.cpu import panels
from wootz.backends.cpu.isa import TARGET
from wootz.backends.cpu.jit import Record, routine, traced
from wootz.backends.cpu.jit.tile import Tile, stack
from wootz.backends.cpu.kernels.products import Exact, Int8, Paired
from wootz.backends.cpu.kernels.weights import ROW_BLOCK, Panels, Plain, column_order, reader, stored_columns
from wootz.backends.cpu.panels import ROWS, CodedPanels, DensePanels
from wootz.backends.cpu.program import Program, row, rows, variable
from wootz.backends.cpu.simd.arrays import Row, Rows
from wootz.backends.cpu.simd.basics import PAIR, Int, Shape, branch, fma, minimum, zeros
from wootz.backends.cpu.simd.lanes import total
from wootz.backends.cpu.simd.memory import Pointer, local
from wootz.backends.sizes import round_up
from wootz.core.dtypes import bfloat16, float32
from wootz.core.quantized import BLOCK
from wootz.core.spec import Spec

_STAGED = 4096  # float32 words of the weight in the L1 cache: half of the smallest
_BAND = 192  # rows of x that pass over a staged piece; their share of x stays in the L2 cache
_GROUP = 8  # panels that use that share before the next is read
_PITCH = _GROUP * ROWS
_TEMP_WORDS = 1 << 21  # more rows than fit are multiplied in several rounds
_STREAMS = TARGET.streaming.streams
_DOT_ROWS, _DOTS = 3, 4  # up to so many rows of x meet a plain array's rows directly, so many at a time


class _Encoded(Record):
    """Rows of x as records, in the order that the product reads them: `[piece of K, tile, block, row]`."""

    arithmetic: Any
    data: Pointer
    start: Int  # the first row of x
    rows: Int
    padded_rows: Int
    tile_rows: Int
    blocks: Int
    depth: Int  # blocks in a piece of K

    def tile(self, first_row: Int, first_block: Int) -> Pointer:
        depth = minimum(self.depth, self.blocks - first_block)
        return self.data + (first_block * self.padded_rows + first_row * depth) * self.arithmetic.record


class _Output(Record):
    out: Rows
    bias: Row

    def write(self, r: Int, panel: Int, sums: Tile) -> None:
        biased = branch(self.bias.present, lambda: sums + self.bias.load(panel * ROWS, PAIR), lambda: sums)
        self.out[r].store(panel * ROWS, biased)


@routine
def _encode(first: int, last: int, x: Rows, order: Row, encoded: _Encoded) -> None:
    """An item is a row. Those that pad the last tile are zeros."""
    record = encoded.arithmetic.record
    for r in range(first, last):
        source = x[encoded.start + r] if r < encoded.rows else x.first.part(0, 0)
        in_tile, survey = r % encoded.tile_rows, encoded.arithmetic.survey(source)
        for start in range(0, encoded.blocks, encoded.depth):
            to = encoded.tile(r - in_tile, start) + in_tile * record
            for block in range(start, min(start + encoded.depth, encoded.blocks)):
                k = block * BLOCK
                values = _gather(source, order, k) if order.present else source.load(k, ROW_BLOCK)
                encoded.arithmetic.encode(values, to, survey)
                to += encoded.tile_rows * record


@routine
def _gather(x: Row, order: Row, first: int) -> Tile:
    values = local(ROW_BLOCK)
    for k in range(BLOCK):
        column = order.integer(first + k)
        values[k] = x.number(column) if 0 <= column < x.size else 0.0
    return values.load(0, ROW_BLOCK)


@routine
def _stream(first: int, last: int, x: _Encoded, weight: Panels, output: _Output, count: int) -> None:
    """An item is a panel from each of the weight's `_STREAMS` parts."""
    for item in range(first, last):
        chosen = _one_per_stream(item, count)
        sums = _no_sums()
        for block in range(x.blocks):
            sums = x.arithmetic.accumulate(sums, x.data + block * x.arithmetic.record, _read(weight, chosen, block))
        for stream in range(_STREAMS):
            if stream * ((count + _STREAMS - 1) // _STREAMS) + item < count:
                output.write(x.start, chosen[stream], sums[stream])


@traced
def _one_per_stream(item: Int, count: Int) -> tuple[Int, ...]:
    return tuple(minimum(item + stream * ((count + _STREAMS - 1) // _STREAMS), count - 1) for stream in range(_STREAMS))


@traced
def _no_sums() -> tuple[Tile, ...]:
    return (zeros(PAIR),) * _STREAMS


@traced
def _read(weight: Panels, chosen: tuple[Int, ...], block: Int) -> tuple[Any, ...]:
    return tuple(weight.block(panel, block, streamed=True) for panel in chosen)


@routine
def _multiply(
    first: int,
    last: int,
    x: _Encoded,
    weight: Any,
    output: _Output,
    count: int,
    band: int,
    staged: Pointer | None,
    sums: Pointer,
) -> None:
    """An item is a panel times a band of rows."""
    arithmetic = x.arithmetic
    while first < last:
        top, left = first // count * band, first % count
        height, group = min(band, x.rows - top), min(_GROUP, count - left, last - first)
        tiles = (height + x.tile_rows - 1) // x.tile_rows
        for r in range(tiles * x.tile_rows):
            for p in range(group):
                sums.store(r * _PITCH + p * ROWS, zeros(PAIR))
        for start in range(0, x.blocks, x.depth):
            depth = min(x.depth, x.blocks - start)
            for p in range(group):
                for b in range(depth):
                    _stage(arithmetic, weight, left + p, start, b, staged)
                if p + 1 < group:
                    following = left + p + 1, start
                elif start + depth < x.blocks:
                    following = left, start + depth
                else:
                    following = left + group, 0
                for t in range(tiles):
                    r = t * x.tile_rows
                    work = x.tile(top + r, start), staged, left + p, start, depth, sums + (r * _PITCH + p * ROWS)
                    _fitting_tile(arithmetic, height - r, work, (weight, following, t, tiles))
        for r in range(height):
            for p in range(group):
                output.write(x.start + top + r, left + p, sums.load(r * _PITCH + p * ROWS, PAIR))
        first += group


@traced
def _stage(arithmetic: Any, weight: Any, panel: Int, start: Int, b: Int, staged: Pointer | None) -> None:
    if staged is not None:
        arithmetic.stage(weight.block(panel, start + b), staged + b * arithmetic.staged_size)


@traced
def _block(arithmetic: Any, weight: Any, panel: Int, start: Int, b: Int, staged: Pointer | None) -> Any:
    return weight.block(panel, start + b) if staged is None else arithmetic.staged(staged + b * arithmetic.staged_size)


@traced
def _fitting_tile(arithmetic: Any, rows: Int, work: tuple[Any, ...], ahead: tuple[Any, ...], choice: int = 0) -> None:
    """Run the lowest register tile that covers the rows."""
    height = arithmetic.heights[choice]

    def run() -> None:
        _tile(arithmetic, Shape(height, ROWS), arithmetic.heights[-1], *work, *ahead)

    if height == arithmetic.heights[-1]:
        run()
    else:
        branch(rows <= height, run, lambda: _fitting_tile(arithmetic, rows, work, ahead, choice + 1))


@routine
def _tile(
    arithmetic: Any,
    shape: Shape,
    tile_rows: int,
    x: Pointer,
    staged: Pointer | None,
    panel: int,
    start: int,
    depth: int,
    sums: Pointer,
    weight: Any,
    following: tuple[int, int],
    turn: int,
    turns: int,
) -> None:
    tile = (sums.load(0, shape, _PITCH),)
    for b in range(depth):
        # The tiles take turns to fetch the next piece, so that memory works while they do.
        piece = turn
        while piece < weight.pieces:
            weight.prefetch(following[0], following[1] + b, piece)
            piece += turns
        block = _block(arithmetic, weight, panel, start, b, staged)
        tile = arithmetic.accumulate(tile, x + b * tile_rows * arithmetic.record, (block,))
    sums.store(0, tile[0], _PITCH)


_DOT_TILE = Shape(_DOTS, ROWS)


@routine
def _dots(first: int, last: int, x: _Encoded, weight: Plain, output: _Output) -> None:
    """An item is a panel's worth of a plain array's rows. For few rows of x, transposing them would not pay."""
    sums = local(_DOT_SUMS)
    for panel in range(first, last):
        for n in range(0, ROWS, _DOTS):
            for r in range(x.rows):
                values, tile = x.tile(r, 0), zeros(_DOT_TILE)
                for k in range(0, x.blocks * BLOCK, ROWS):
                    tile = fma(_some_rows(weight, panel * ROWS + n, k), values.load(k, PAIR), tile)
                sums.store(r * ROWS + n, total(tile))
        for r in range(x.rows):
            output.write(r, panel, sums.load(r * ROWS, PAIR))


_DOT_SUMS = Shape(_DOT_ROWS, ROWS)


@traced
def _some_rows(weight: Plain, first: Int, k: Int) -> Tile:
    for n in range(_DOTS):
        weight.row(first + _DOTS + n).prefetch(k, PAIR)
    return stack([weight.row(first + n).load(k, PAIR) for n in range(_DOTS)])


def linear(program: Program, x: Spec, weight: Spec, bias: Spec | None, out: Spec, activations: str) -> None:
    layout, order, matrix = weight.layout, column_order(weight), reader(weight)
    m, count, blocks = out.size // out.shape[-1], panels.count(out.shape[-1]), stored_columns(weight) // BLOCK
    arithmetic = _arithmetic(x, layout, m, activations)
    is_tiled = m > (_DOT_ROWS if layout is None else 1)
    tile_rows = arithmetic.heights[-1] if is_tiled else 1
    depth = _evenly(blocks, _STAGED // arithmetic.staged_size) if is_tiled else max(1, blocks)
    words = max(1, blocks) * arithmetic.record
    per_round = min(round_up(m, tile_rows), max(1, _TEMP_WORDS // (words * _BAND)) * _BAND)
    data, output = program.temp(per_round * words), _Output(rows(out), row(bias))
    staged = program.scratch(_STAGED) if _staging_pays(weight, arithmetic, -(-m // tile_rows)) else None
    buffers = staged, program.scratch(min(per_round, _BAND) * _PITCH)
    panel_bytes = blocks * (matrix.block_bytes if isinstance(matrix, Panels) else BLOCK * ROWS * weight.dtype.itemsize)
    for start in range(0, m, per_round):
        height = min(per_round, m - start)
        padded = round_up(height, tile_rows)
        encoded = _Encoded(arithmetic, data, *map(variable, (start, height, padded, tile_rows, blocks, depth)))
        program.launch(_encode, padded, 2 * BLOCK * blocks, rows(x), order, encoded)
        if is_tiled:
            band = round_up(_evenly(height, _BAND), tile_rows)
            items, cost = count * -(-height // band), panel_bytes * band // 4
            program.launch(_multiply, items, cost, encoded, matrix, output, count, band, *buffers)
        elif layout is None:
            program.launch(_dots, count, panel_bytes, encoded, matrix, output)
        else:
            program.launch(_stream, -(-count // _STREAMS), _STREAMS * panel_bytes, encoded, matrix, output, count)


def _arithmetic(x: Spec, layout: Any, rows: int, activations: str) -> Any:
    # Permuted columns would group x into other blocks than those that the caller allowed to be rounded.
    if isinstance(layout, CodedPanels) and not layout.permuted and activations == "int8":
        return Int8(layout.codec)
    if isinstance(layout, DensePanels) and layout.pairs and x.dtype == bfloat16 and rows > Paired.heights[-1]:
        return Paired()
    return Exact()


def _staging_pays(weight: Spec, arithmetic: Any, tiles: int) -> bool:
    """Or else every tile decodes the weight for itself, which overlaps better with waiting for memory."""
    if isinstance(weight.layout, DensePanels):
        return isinstance(arithmetic, Paired) or (weight.dtype != float32 and tiles > 6)
    return isinstance(arithmetic, Exact) or tiles > 2


def _evenly(total: int, most: int) -> int:
    """The size of the fewest equal parts of at most `most`."""
    return -(-total // -(-total // most)) if total else 1
