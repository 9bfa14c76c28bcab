"""`expert_linear` sorts its rows by expert, and runs `linear`'s kernels on each expert's, so a row has their bits.

A slot is an entry of `ids`, and a job is some slots of one expert. How many there are is known only at run time, so a
first launch lists the jobs, each in the lowest tier that holds its slots. A second encodes each row of x once. Then a
tier is a launch: the lower ones stream an expert through one register tile, and the last runs many tiles over it.
"""

import math
from dataclasses import replace

from wootz.backends.cpu import panels
from wootz.backends.cpu.jit import Record, routine, traced
from wootz.backends.cpu.jit.tile import Tile
from wootz.backends.cpu.kernels import linear
from wootz.backends.cpu.kernels.linear import BAND, Encoded, Scratch, Streams, encode, multiply, stream
from wootz.backends.cpu.kernels.weights import Panels, Plain, column_order, reader, stored_columns
from wootz.backends.cpu.panels import ROWS
from wootz.backends.cpu.program import Program, rows, table_of, temp_at, variable
from wootz.backends.cpu.simd.arrays import Rows
from wootz.backends.cpu.simd.basics import PAIR, Int, Shape, branch, maximum, minimum, where, zeros
from wootz.backends.cpu.simd.memory import Pointer, local
from wootz.backends.cpu.simd.rowwise import fill_row
from wootz.core.dtypes import int32, int64
from wootz.core.quantized import BLOCK
from wootz.core.sizes import round_up
from wootz.core.spec import Spec
from wootz.core.weight import Stack

_STREAMED = (1, 2, 4, 8)  # the most slots of a job in each tier that streams
_READING = 6  # reading a panel takes about as long as multiplying it by so many rows
# A tier has these words, and then its jobs. A job's items end where the next one's start.
_ITEMS, _JOB_COUNT, _HEIGHT, _ITEMS_PER_JOB, _JOBS = range(5)
_EXPERT, _FIRST_SLOT, _SLOTS, _END, _JOB = range(5)


class _Tiers(Record):
    words: Pointer
    count: Int
    size: Int  # in words

    def __getitem__(self, tier: Int) -> Pointer:
        return self.words + tier * self.size


@routine
def _sort(ids: Rows, tokens: int, experts: int, ends: Pointer, slots: Pointer, out: Rows) -> None:
    """Lists the slots by expert, and where each expert's end. It fills the rows of the slots that have no expert."""
    for expert in range(experts + 1):
        ends[expert] = 0
    for t in range(tokens):
        for j in range(ids.width):
            expert = ids[t].integer(j)
            if 0 <= expert < experts:
                ends[expert + 1] += 1
            else:
                fill_row(out[t * ids.width + j], 0.0 if expert == -1 else math.nan)
    for expert in range(experts):
        ends[expert + 1] += ends[expert]
    for t in range(tokens):
        for j in range(ids.width):
            expert = ids[t].integer(j)
            if 0 <= expert < experts:
                slots[ends[expert]] = t * ids.width + j
                ends[expert] += 1


@routine
def _add_job(tiers: _Tiers, expert: int, first_slot: int, slots: int) -> None:
    """Gives the job items in proportion to its work, so that equal shares of them take equally long."""
    tier = tiers[0]
    while tier[_HEIGHT] < slots:
        tier += tiers.size
    job = tier + (_JOBS + tier[_JOB_COUNT] * _JOB)
    tier[_JOB_COUNT] += 1
    tier[_ITEMS] += tier[_ITEMS_PER_JOB] * (slots + _READING)
    job[_EXPERT], job[_FIRST_SLOT], job[_SLOTS], job[_END] = expert, first_slot, slots, tier[_ITEMS]
    job[_JOB + _EXPERT] = expert  # until another follows, there is nothing new to prefetch


@routine
def _list_jobs(
    first: int,
    last: int,
    ids: Rows,
    tokens: int,
    experts: int,
    ends: Pointer,
    slots: Pointer,
    out: Rows,
    tiers: _Tiers,
    settings: Pointer,
) -> None:
    _sort(ids, tokens, experts, ends, slots, out)
    for number in range(tiers.count):
        tier = tiers[number]
        tier[_ITEMS], tier[_JOB_COUNT] = 0, 0
        tier[_HEIGHT], tier[_ITEMS_PER_JOB] = settings[2 * number], settings[2 * number + 1]
    start, most = 0, tiers[tiers.count - 1][_HEIGHT]
    for expert in range(experts):
        while start < ends[expert]:
            jobs = (ends[expert] - start + most - 1) // most
            size = (ends[expert] - start + jobs - 1) // jobs
            _add_job(tiers, expert, start, size)
            start += size


class _Output(Record):
    """This writes a job's rows. Its first `skipped` lanes belong to the expert before, with which it shares a panel."""

    out: Rows
    bias: Rows
    slots: Pointer
    expert: Int
    skipped: Int

    def write(self, r: Int, panel: Int, sums: Tile) -> None:
        start = maximum(panel * ROWS - self.skipped, 0)
        lanes = minimum(start - (panel * ROWS - self.skipped), ROWS)

        def shifted() -> Tile:
            buffer = local(Shape(2, ROWS))
            buffer.store(0, sums)
            buffer.store(ROWS, zeros(PAIR))
            return buffer.load(lanes, PAIR)

        own = branch(lanes == 0, lambda: sums, shifted, likely=True)
        biased = branch(self.bias.present, lambda: own + self.bias[self.expert].load(start, PAIR), lambda: own)
        self.out[self.slots[r]].part(start, ROWS - lanes).store(0, biased)

    def prefetch(self, r: Int, panel: Int) -> None:
        self.out[self.slots[r]].prefetch(panel * ROWS - self.skipped, PAIR)


class _Expert(Panels):
    """This reads one expert. Past its end it prefetches the next job's expert, not the one next in memory."""

    size: Int  # in elements of `data`
    gap: Int  # from its end to that expert

    def prefetch(self, panel: Int, index: Int, fetch: Int) -> None:
        is_past = panel * self.panel_size + index * self.block_bytes // self.data.dtype.itemsize >= self.size
        Panels(self.data + where(is_past, self.gap, 0), self.panel_size, self.codec).prefetch(panel, index, fetch)


class _Experts(Record):
    """Each expert is `count` panels of this matrix."""

    matrix: Panels | Plain
    rows: Int  # of an expert
    count: Int
    last_start: Int  # the last panel at which so many begin
    stride: Int  # bytes from one expert to the next, in a plain array

    def _start(self, expert: Int) -> Int:
        return minimum(expert * self.rows // ROWS, self.last_start)

    def weight(self, expert: Int, following: Int) -> Panels | Plain:
        matrix = self.matrix
        if isinstance(matrix, Plain):
            return matrix.replace(first=matrix.first.at(matrix.first.address + expert * self.stride))
        start, size = self._start(expert) * matrix.panel_size, self.count * matrix.panel_size
        gap = self._start(following) * matrix.panel_size - (start + size)
        return _Expert(matrix.data + start, matrix.panel_size, matrix.codec, size, gap)

    def skipped(self, expert: Int) -> Int:
        return 0 if isinstance(self.matrix, Plain) else expert * self.rows - self._start(expert) * ROWS


class _Call(Record):
    """All tiers of a call work on these."""

    x: Pointer  # encoded, a row after another
    sharing: Int  # slots that share a row of x
    slots: Pointer  # sorted by expert
    experts: _Experts
    out: Rows
    bias: Rows

    def output(self, job: Pointer) -> _Output:
        expert = job[_EXPERT]
        return _Output(self.out, self.bias, self.slots + job[_FIRST_SLOT], expert, self.experts.skipped(expert))


@traced
def _for_rows(tiles: Encoded, count: Int) -> Encoded:
    return tiles.replace(rows=count, padded_rows=(count + tiles.tile_rows - 1) // tiles.tile_rows * tiles.tile_rows)


@traced
def _copy_block(size: Shape, source: Pointer, to: Pointer) -> None:
    done = 0
    while done < size.width:
        width = 1 << (size.width - done).bit_length() - 1
        to.cast(int32).store(done, source.cast(int32).load(done, Shape(1, width)))
        done += width


@routine
def _gather(call: _Call, job: Pointer, tiles: Encoded, size: Shape) -> Encoded:
    """Copies the job's rows of x into tiles, in the thread's own cache. The last row pads the last tile."""
    x = _for_rows(tiles, job[_SLOTS])
    for r in range(x.padded_rows):
        slot, in_tile = call.slots[job[_FIRST_SLOT] + min(r, x.rows - 1)], r % x.tile_rows
        source = call.x + slot // call.sharing * x.blocks * size.width
        for start in range(0, x.blocks, x.depth):
            to = x.tile(r - in_tile, start) + in_tile * size.width
            for block in range(start, min(start + x.depth, x.blocks)):
                _copy_block(size, source + block * size.width, to)
                to += x.tile_rows * size.width
    return x


@traced
def _product(first: Int, last: Int, how: Streams | Scratch, x: Encoded, call: _Call, job: Pointer) -> None:
    weight, output, count = call.experts.weight(job[_EXPERT], job[_JOB + _EXPERT]), call.output(job), call.experts.count
    if isinstance(how, Streams):
        stream(first, last, how, x, weight, output, count)
    else:
        multiply(first, last, x, weight, output, count, x.rows, how)


@routine
def _run_tier(
    first: int, last: int, tier: Pointer, call: _Call, tiles: Encoded, size: Shape, how: Streams | Scratch
) -> None:
    """Runs the panels whose first item lies in the range."""
    job, start = tier + _JOBS, 0
    while start < last:
        end, per_panel = job[_END], job[_SLOTS] + _READING
        if first < end:
            low = (max(first, start) - start + per_panel - 1) // per_panel
            high = (min(last, end) - start + per_panel - 1) // per_panel
            if low < high:
                _product(low, high, how, _gather(call, job, tiles, size), call, job)
        job, start = job + _JOB, end


def expert_linear(
    program: Program, x: Spec, weight: Spec, ids: Spec, bias: Spec | None, out: Spec, activations: str
) -> None:
    (tokens, top_k), count = ids.shape, weight.shape[0]
    flat, experts, panel_count = _as_one_matrix(weight)
    blocks = stored_columns(flat) // BLOCK
    arithmetic = linear.choose_arithmetic(x, flat.layout, 1, activations)
    row_words = max(1, blocks) * arithmetic.encoded_size

    # An expert has more slots than there are tokens only if a token repeats it, and then takes several jobs.
    streams: list[Streams] = []
    for height in _STREAMED:
        if isinstance(experts.matrix, Panels) and (not streams or streams[-1].rows < tokens):
            streams += filter(None, [linear.choose_streams(experts.matrix, arithmetic, height)])
    tiers: list[tuple[int, int, Streams | Scratch]] = [(how.rows, how.items(panel_count), how) for how in streams]
    if not streams or streams[-1].rows < tokens:
        band = min(BAND, round_up(tokens, arithmetic.heights[-1]))
        tiers.append((band, panel_count, linear.new_scratch(program, flat, arithmetic, band, tiles=3)))

    tier_size = _JOBS + _JOB * (min(count, ids.size) + ids.size // tiers[-1][0] + 1)
    words, slots = program.temp(len(tiers) * tier_size, int64), program.temp(ids.size, int64)
    settings = table_of(tuple(number for height, items, _ in tiers for number in (height, items)))
    sorting = rows(ids), tokens, count, program.temp(count + 1, int64), slots, rows(out)
    program.launch(_list_jobs, 1, 1, *sorting, _Tiers(words, variable(len(tiers)), variable(tier_size)), settings)

    def encoded(data: Pointer, height: int, tile_rows: int, depth: int) -> Encoded:
        return Encoded(arithmetic, data, *map(variable, (0, height, height, tile_rows, blocks, depth)))

    height = math.prod(x.shape[:-1])
    by_row = encoded(program.temp(height * row_words), height, 1, max(1, blocks))
    program.launch(encode, height, 2 * BLOCK * blocks, rows(x), column_order(flat), by_row)

    call = _Call(by_row.data, variable(top_k if x.ndim == 2 else 1), slots, experts, rows(out), rows(bias))
    gathered, cost = program.scratch(tiers[-1][0] * row_words), linear.panel_bytes(flat) // _READING
    for number, (height, _, how) in enumerate(tiers):
        if isinstance(how, Streams):
            tiles = encoded(gathered, height, height, max(1, blocks))
        else:
            tiles = encoded(gathered, height, arithmetic.heights[-1], linear.piece_depth(blocks, arithmetic))
        tier = temp_at(words, number * tier_size)
        program.launch(_run_tier, tier, cost, tier, call, tiles, Shape(1, arithmetic.encoded_size), how)


def _as_one_matrix(weight: Spec) -> tuple[Spec, _Experts, int]:
    """Returns all of a Weight's rows or a plain array's first expert, its reader, and the panels of an expert."""
    _, height, width = weight.shape
    count = total = panels.count(height)
    if isinstance(weight.layout, Stack):
        flat = replace(weight, shape=weight.layout.flat.shape, layout=weight.layout.flat)
        total = panels.count(flat.shape[0])
        count = min(total, count + 1) if height % ROWS else count
    else:
        flat = replace(weight, shape=(height, width), strides=weight.strides[1:])
    return flat, _Experts(reader(flat), *map(variable, (height, count, total - count, weight.strides[0]))), count
