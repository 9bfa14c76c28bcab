"""This kernel attends for few rows, which is bound by reading the cache. Each block is read once for all of them."""

import math

from wootz.backends.attention import AttentionCall
from wootz.backends.cpu.isa import LANES, TARGET
from wootz.backends.cpu.jit import Record, routine, traced
from wootz.backends.cpu.jit.tile import Tile
from wootz.backends.cpu.kernels.attention.blocks import (
    SCALES,
    Table,
    gather_row_scales,
    list_block,
    list_following,
    new_table,
    prefetch_row,
    row_scales,
    widen,
)
from wootz.backends.cpu.kernels.attention.jobs import DECODE_ROWS, KEYS, Item, Job, JobList, item_of, split_end
from wootz.backends.cpu.kernels.attention.problem import QUAD, Cache, Problem, has_row_scales
from wootz.backends.cpu.kernels.attention.states import (
    MAX,
    SEEN,
    SUM,
    State,
    States,
    clear,
    deliver,
    fold_in,
    new_states,
)
from wootz.backends.cpu.kernels.attention.tiling import Tiling
from wootz.backends.cpu.program import Program, table_of, variable
from wootz.backends.cpu.simd.basics import PAIR, VECTOR, Int, Shape, fill_from, fma, full, maximum, where, zeros
from wootz.backends.cpu.simd.functions import exp_of_negative, softcap
from wootz.backends.cpu.simd.lanes import row_max, row_sum, split
from wootz.backends.cpu.simd.memory import Pointer
from wootz.backends.cpu.simd.rowwise import PADDING, widen_row
from wootz.core.dtypes import float32, int32
from wootz.core.sizes import ceil_div, round_up
from wootz.core.spec import Spec

_QUAD = Shape(1, QUAD)
_HEAD_START = 8  # the rows that are prefetched at once before a step that reads no memory


class _Runs(Record):
    """A row's channels, as the tiles read them, are `count` runs that each have a scale, or else one run."""

    count: Int
    size: Int


class _Scratch(Record):
    q: Pointer  # [row, channel]
    pitch: Int  # of q, and of `widened`
    k_runs: _Runs
    v_runs: _Runs
    tables: tuple[Table, Table]  # of this block and the next
    turns: Pointer  # as `Tiling.turns` lists them
    widens: Int  # whether the tiles cannot read this cache
    widened: Pointer  # [key, channel], and then the values
    ones: Pointer  # stands in for a lost row
    weights: Pointer  # [row of a tile, key]
    shown: Pointer  # [row, key]: 1 if the row sees the key
    rescales: Pointer  # [row of a tile]: what the sums so far are multiplied by, now that the max has risen
    states: States  # of each row, over this split
    totals: States  # and over the splits before it


class _Block(Record):
    table: Table
    following: Table
    count: Int
    is_partial: Int  # whether a key is hidden from a row


_block = traced(_Block)


@routine
def _decode(
    first: int, last: int, problem: Problem, jobs: JobList[Job], tiling: Tiling, partials: States, scratch: _Scratch
) -> None:
    for index in range(first, last):
        item = item_of(problem, jobs, index)
        rows, key, end = item.rows, item.job.first_key, item.job.end_key
        padded = rows + -rows % tiling.rows
        table, following = scratch.tables
        count = list_block(problem, item, key, end, table)
        for r in range(padded):
            query, head = item.locate(r)
            widen_row(problem.q[item.job.token + query, head], scratch.q + r * scratch.pitch)
            clear(scratch.totals[r])
        while key < end:
            stop = min(end, split_end(key, problem.window))
            for r in range(padded):
                clear(scratch.states[r])
            while key < stop:
                next_count = list_following(problem, jobs, index, key + count, end, following)
                shown = _show(problem, item, key, count, padded, scratch.shown)
                if shown:
                    _attend(problem, tiling, _block(table, following, count, shown < padded * count), padded, scratch)
                key, table, following, count = key + count, following, table, next_count
            for r in range(rows):
                fold_in(scratch.totals[r], scratch.states[r])
        for r in range(rows):
            deliver(problem, item, r, scratch.totals[r], partials)


@routine
def _show(problem: Problem, item: Item, key: int, count: int, rows: int, shown: Pointer) -> int:
    """Counts the pairs of a row and a key that it sees. Unless those are all, it marks them in `shown`."""
    if not problem.mask.present and item.visible(problem, rows)[0] <= key <= item.visible(problem, 0)[1] - count:
        return rows * count
    pairs, seen, last_query, last_mask = 0, 0, -1, 0
    for r in range(rows):
        query, head = item.locate(r)
        mask, flags = problem.mask[item.job.sequence, head, query], shown + r * KEYS
        if query == last_query and mask.address == last_mask:
            for j in range(0, KEYS, LANES):
                flags.store(j, flags.load(j - KEYS, VECTOR))
        else:
            begin, end = item.visible(problem, r)
            seen, last_query, last_mask = 0, query, mask.address
            for j in range(0, KEYS, LANES):
                flags.store(j, zeros(VECTOR))
            for j in range(max(0, begin - key), min(count, end - key)):
                flag = not mask.present or mask.flag(key + j)
                flags[j], seen = 1.0 if flag else 0.0, seen + flag
        pairs += seen
    return pairs


@routine
def _attend(problem: Problem, tiling: Tiling, block: _Block, rows: int, scratch: _Scratch) -> None:
    """Brings the rows' states up to date with a block of keys."""
    table, count = block.table, block.count
    for cache, entries in ((problem.k, table.keys), (problem.v, table.values)):
        gather_row_scales(cache, entries, count)
    if scratch.widens:
        _widen_block(problem, table, count, scratch)
    elif table.lost[0]:
        _replace_lost(table, count, scratch)
    for j in range(count, count + -count % tiling.keys):  # pad the last tile with any key
        table.keys[j], table.keys[SCALES + j] = table.keys[0], table.keys[SCALES]
    for r in range(0, rows, tiling.rows):
        _score(tiling, scratch.q + r * scratch.pitch, block, scratch)
        _head_start(problem.k, block.following.keys, r == 0)
        for i in range(tiling.rows):
            weights, shown = scratch.weights + i * KEYS, scratch.shown + (r + i) * KEYS
            scratch.rescales[i] = _online_softmax(problem, block, weights, shown, scratch.states[r + i])
        _sum_values(tiling, block, r, scratch)
    _head_start(problem.v, block.following.values, True)


@routine
def _head_start(cache: Cache, entries: Pointer, is_due: bool) -> None:
    for j in range(_HEAD_START if is_due else 0):
        prefetch_row(cache, entries + j)


@routine
def _widen_block(problem: Problem, table: Table, count: int, scratch: _Scratch) -> None:
    """Copies the listed keys and values to float32, and lists the copies in their place."""
    for cache, entries, first in ((problem.k, table.keys, 0), (problem.v, table.values, KEYS)):
        copies = scratch.widened + first * scratch.pitch
        widen(cache, entries, count, copies, scratch.pitch)
        for j in range(count):
            entries[j] = (copies + j * scratch.pitch).address


@routine
def _replace_lost(table: Table, count: int, scratch: _Scratch) -> None:
    """Lists a row with all bits set, which is NaN in every float type, for each row of a page that is out of range."""
    ones = scratch.ones
    for c in range(scratch.pitch):
        ones[c] = -1
    for j in range(count):
        if table.keys[j] == 0:
            table.keys[j] = table.keys[SCALES + j] = table.values[j] = table.values[SCALES + j] = ones.address


@routine
def _score(tiling: Tiling, q: Pointer, block: _Block, scratch: _Scratch) -> None:
    """Multiplies a tile's queries by each key. Meanwhile it prefetches the values."""
    table, count, runs = block.table, block.count, scratch.k_runs
    for j in range(0, count, tiling.keys):
        keys, sums, turn = table.keys + j, tiling.zeros(), scratch.turns
        tiling.prefetch_scales(block.following.values + j, block.following.keys + j)
        for run in range(runs.count):
            scales = tiling.key_scales(keys, run)
            for _ in range(0, runs.size, tiling.step):
                tiling.prefetch_values(table.values + j, turn)
                sums = tiling.add_scores(sums, q, scratch.pitch, keys, scales, turn[0])
                turn += tiling.turn_words
        scratch.weights.store(j, tiling.scores(sums), KEYS)


@traced
def _add_quads(sums: Tile, weights: Tile) -> Tile:
    return sum(split(weights, QUAD), sums)


@routine
def _online_softmax(problem: Problem, block: _Block, weights: Pointer, shown: Pointer, state: State) -> float:
    """Turns one row's products into weights, brings its max and sum up to date, and returns the rescale."""
    count, old_max = block.count, state.words[MAX]
    maxes, seen = full(VECTOR, old_max), zeros(VECTOR)
    for j in range(0, count, LANES):
        scores = weights.load(j, VECTOR) * problem.scale
        if problem.k.has_row_scales:
            scores *= row_scales(block.table.keys).load(j, VECTOR)
        scores = fill_from(softcap(scores, problem.softcap) if problem.softcap else scores, count - j, -math.inf)
        if block.is_partial:
            flags = shown.load(j, VECTOR)
            scores, seen = where(flags > 0.0, scores, -math.inf), maximum(flags, seen)
        weights.store(j, scores)
        maxes = maximum(scores, maxes)
    new_max, sums = row_max(maxes), zeros(_QUAD)
    for j in range(0, count, LANES):
        weight = exp_of_negative(weights.load(j, VECTOR) - new_max)
        sums = _add_quads(sums, weight)
        if problem.v.has_row_scales:
            weight *= row_scales(block.table.values).load(j, VECTOR)
        weights.store(j, weight)
    rescale = exp_of_negative(old_max - new_max)
    state.words[MAX], state.words[SUM] = new_max, fma(state.words[SUM], rescale, row_sum(sums))
    if not block.is_partial or row_max(seen) > 0:
        state.words[SEEN] = 1.0
    return rescale


@routine
def _sum_values(tiling: Tiling, block: _Block, first_row: int, scratch: _Scratch) -> None:
    """Rescales a tile's sums and adds the weighted values. Meanwhile it prefetches the next block's keys."""
    values, state, pitch = block.table.values, scratch.states[first_row].values, scratch.states.pitch
    for c in range(0, scratch.v_runs.count * scratch.v_runs.size, tiling.breadth * LANES):
        sums, runs = tiling.load(state + c, pitch, scratch.rescales), tiling.runs(c, scratch.v_runs.size)
        if block.is_partial:  # a weight of 0 would not keep out a hidden value that is infinite or NaN
            for j in range(block.count):
                tiling.prefetch(block.following.keys + j, c)
                added = tiling.add_value(sums, scratch.weights + j, values + j, runs, c)
                sums = tiling.where_shown(scratch.shown + (first_row * KEYS + j), added, sums)
        else:
            for j in range(block.count):
                tiling.prefetch(block.following.keys + j, c)
                sums = tiling.add_value(sums, scratch.weights + j, values + j, runs, c)
        tiling.store(sums, state + c, pitch)


def _is_readable(cache: Spec, scales: Spec | None, multiple: int) -> bool:
    """Tells whether tiles that take so many channels at a time can read a cache where it lies."""
    dim = cache.shape[-1]
    if scales and not (scales.has_dense_rows and dim // scales.shape[-1] % 16 == 0):
        return False
    return cache.has_dense_rows and dim % multiple == 0


def _runs_of(cache: Spec, scales: Spec | None, multiple: int) -> _Runs:
    count = scales.shape[-1] if scales else 1
    return _Runs(variable(count), variable(round_up(cache.shape[-1], multiple) // count))


def plan(program: Program, call: AttentionCall, problem: Problem, jobs: JobList[Job], partials: States) -> None:
    usual = call.group * (ceil_div(call.queries, max(1, call.sequences)) if call.q_lens else call.queries)
    usual = usual if usual <= DECODE_ROWS else call.group
    height = ceil_div(usual, ceil_div(usual, TARGET.registers // 4))  # the fewest equal tiles that the registers hold
    height = round_up(height, 2) if height > 4 else height  # which saves compiling some variants
    breadth = 4 if 6 * height < TARGET.registers else 2  # so that the sums and the queries fit the registers
    width = breadth * LANES
    caches = (call.k, call.k_scales, PADDING), (call.v, call.v_scales, width)
    is_readable = call.k.dtype == call.v.dtype and all(_is_readable(*cache) for cache in caches)
    is_readable = is_readable and has_row_scales(call.k_scales) == has_row_scales(call.v_scales)
    has_runs = is_readable and call.k_scales is not None and not has_row_scales(call.k_scales)
    k_runs, v_runs = (_runs_of(cache, scales if is_readable else None, multiple) for cache, scales, multiple in caches)
    rows = round_up(min(DECODE_ROWS, call.queries * call.group), height)
    pitch = round_up(max(call.dim, call.value_dim), 4 * LANES) + PAIR.width
    tiling = Tiling(height, breadth, call.k.dtype if is_readable else float32, has_runs)
    turns = tiling.turns(round_up(call.dim, PADDING), call.value_dim)
    scratch = _Scratch(
        q=program.scratch(rows * pitch),
        pitch=variable(pitch),
        k_runs=k_runs,
        v_runs=v_runs,
        tables=(new_table(program), new_table(program)),
        turns=table_of(turns),
        widens=variable(not is_readable),
        widened=program.scratch(0 if is_readable else 2 * KEYS * pitch),
        ones=program.scratch(pitch, int32),
        weights=program.scratch(height * KEYS),
        shown=program.scratch(rows * KEYS),
        rescales=program.scratch(height),
        states=new_states(program.scratch, rows, call),
        totals=new_states(program.scratch, rows, call),
    )
    program.launch(_decode, jobs.items, 4 * KEYS * call.dim, problem, jobs, tiling, partials, scratch)
