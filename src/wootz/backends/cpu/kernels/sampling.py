"""This module has `argmax` and `sample`.

Nothing is sorted. Top-k and top-p each find their lowest logit by quickselect, and the draw walks the ids in order.
"""

import math

from wootz.backends.cpu.isa import LANES
from wootz.backends.cpu.jit import Record, routine, traced
from wootz.backends.cpu.jit.tile import Tile
from wootz.backends.cpu.program import Program, are_fast, per_row, rows
from wootz.backends.cpu.simd.arrays import Row, Rows, as_row
from wootz.backends.cpu.simd.basics import (
    STEP,
    VECTOR,
    WIDE,
    Int,
    fill_from,
    full,
    maximum,
    to_float32,
    where,
    zeros,
)
from wootz.backends.cpu.simd.functions import exp_of_negative
from wootz.backends.cpu.simd.lanes import any_of, compressed, count_of, first_of, row_max, row_sum
from wootz.backends.cpu.simd.memory import Pointer
from wootz.core import philox
from wootz.core.dtypes import int64
from wootz.core.sizes import ceil_div
from wootz.core.spec import Spec

_RUN = 16 * STEP  # values summed in float32 before their sum joins the others in float64
_PIECE = 8192  # logits in an item of `argmax`
_GROUP = 64  # logits per maximum when making a shortlist
_uniform = routine(philox.uniform)


@traced
def _ranked(logits: Row, i: Int) -> Tile:
    """Loads a tile of logits, with -inf for NaN and past the end."""
    return maximum(logits.load_or(i, -math.inf), -math.inf)


@routine
def _argmax(logits: Row) -> tuple[int, float]:
    """Returns the id and value of the largest logit."""
    z_max, best_run = to_float32(-math.inf), 0
    for start in range(0, logits.size, _RUN):
        maxes = full(WIDE, -math.inf)
        for i in range(start, min(start + _RUN, logits.size), STEP):
            maxes = maximum(logits.load_or(i, -math.inf), maxes)
        if any_of(maxes > z_max):
            z_max, best_run = row_max(maxes), start
    while not any_of(_ranked(logits, best_run) == z_max):
        best_run += STEP
    return best_run + first_of(_ranked(logits, best_run) == z_max), z_max


@routine
def _best_of_pieces(first: int, last: int, logits: Rows, pieces: int, ids: Pointer, maxes: Pointer) -> None:
    """Finds the best logit of each item, which is a piece of a row, so that threads can share one row."""
    for item in range(first, last):
        start = item % pieces * _PIECE
        best, maxes[item] = _argmax(logits[item // pieces].part(start, _PIECE))
        ids[item] = start + best


@routine
def _best_piece(first: int, last: int, pieces: int, ids: Pointer, maxes: Pointer, out: Rows) -> None:
    """Picks the best of each row's pieces."""
    for r in range(first, last):
        best = r * pieces
        for item in range(r * pieces, (r + 1) * pieces):
            best = item if maxes[item] > maxes[best] else best
        out[r].set_integer(0, ids[best])


class _Settings(Record):
    temperature: Rows
    top_k: Rows
    top_p: Rows
    min_p: Rows
    repetition_penalty: Rows
    seed: Rows
    step: Rows


class _Candidates(Record):
    """Candidates are logits and their weights, padded to whole tiles."""

    z: Pointer  # logits
    w: Pointer  # weights: 0 for an id that is ruled out, else 1 or its relative probability


@routine
def _penalize(logits: Row, history: Row, penalty: float, z: Pointer) -> None:
    """Applies the repetition penalty to the original logits, so that an id that recurs is penalized once."""
    for j in range(history.size):
        token = history.integer(j)
        if 0 <= token < logits.size:
            old = to_float32(logits.number(token))
            z[token] = maximum(old / to_float32(penalty) if old > 0 else old * to_float32(penalty), -math.inf)


@routine
def _quickselect(source: _Candidates, size: int, wanted: float, spare: _Candidates) -> tuple[float, float]:
    """Returns the lowest logit needed to reach the `wanted` weight, and the weight of all above it."""
    above, lowest, state = 0.0, (to_float32(-math.inf), 0.0), 1
    while size:
        state = state * 6364136223846793005 + 1442695040888963407  # so that no order of logits is a bad one
        pivot = source.z[(state >> 33 & 0x7FFFFFFF) % size]
        higher = equal = 0.0
        for start in range(0, size, _RUN):
            highs = ties = zeros(VECTOR)
            for i in range(start, min(start + _RUN, size), LANES):
                z, w = source.z.load(i, VECTOR), source.w.load(i, VECTOR)
                highs += where(z > pivot, w, 0.0)
                ties += where(z == pivot, w, 0.0)
            higher += row_sum(highs)
            equal += row_sum(ties)
        go_up = higher > 0 and above + higher >= wanted
        if not go_up:
            if equal > 0:
                lowest = pivot, above + higher
            above += higher + equal
            if above >= wanted and equal > 0:
                break
        sign, kept = 1.0 if go_up else -1.0, 0
        for i in range(0, size, LANES):
            z, w = source.z.load(i, VECTOR), source.w.load(i, VECTOR)
            keep = (z * sign > pivot * sign) & (w > 0.0)
            spare.z.store(kept, compressed(z, keep))
            spare.w.store(kept, compressed(w, keep))
            kept += count_of(keep)
        spare.w.store(kept, zeros(VECTOR))
        source, size = spare, kept
    return lowest


@routine
def _keep(row: _Candidates, size: int, wanted: float, spare: _Candidates) -> None:
    """Zeroes all weights but those of the fewest best ids that reach `wanted`. Of equals, the lowest ids stay."""
    lowest, reached = _quickselect(row, size, wanted, spare)
    is_first = reached == 0
    for i in range(0, size, STEP):
        z = row.z.load(i, WIDE)
        row.w.store(i, where(z >= lowest, row.w.load(i, WIDE), 0.0))
        if any_of(z == lowest):
            for j in range(i, i + STEP):
                if row.z[j] == lowest:
                    if reached >= wanted and not is_first:
                        row.w[j] = 0.0
                    reached, is_first = reached + row.w[j], False


@routine
def _count_each(row: _Candidates, size: int) -> None:
    """Gives each candidate the weight 1, so that a sum of weights counts them."""
    for i in range(0, size, STEP):
        row.w.store(i, fill_from(full(WIDE, 1.0), size - i, 0.0))


@routine
def _shortlist(z: Pointer, size: int, k: int, ids: Pointer, spare: _Candidates) -> int:
    """Moves little more than the k best logits to the front, in order, and returns their number.

    None of the k best is below the k-th best of the maxima of any groups.
    """
    groups = 0
    for start in range(0, size, _GROUP * STEP):
        maxes = full(WIDE, -math.inf)
        for i in range(start, min(start + _GROUP * STEP, size), STEP):
            maxes = maximum(z.load(i, WIDE), maxes)
        spare.z.store(groups, maxes)
        groups += STEP
    _count_each(spare, groups)
    floor, kept = _quickselect(spare, groups, float(k), spare)[0], 0
    for i in range(0, size, STEP):
        if any_of(z.load(i, WIDE) >= floor):
            for j in range(i, min(i + STEP, size)):
                z[kept], ids[kept], kept = z[j], j, kept + (z[j] >= floor)  # a branch here would be mispredicted
    z.store(kept, full(WIDE, -math.inf))
    return kept


@routine
def _weigh(row: _Candidates, size: int, z_max: float, temperature: float) -> float:
    """Turns the weights above 0 into probabilities relative to the best's, and returns their sum."""
    # Halved, the difference of two logits cannot overflow.
    inverse, weight_sum = min(max(2 / temperature, 2.0**-126), 2.0**127), 0.0
    for start in range(0, size, _RUN):
        sums = zeros(WIDE)
        for i in range(start, min(start + _RUN, size), STEP):
            z, w = row.z.load(i, WIDE), row.w.load(i, WIDE)
            if any_of(w > 0.0):
                w *= where(z == z_max, 1.0, exp_of_negative((z * 0.5 - z_max * 0.5) * inverse))
                row.w.store(i, w)
                sums += w
        weight_sum += row_sum(sums)
    return weight_sum


@routine
def _draw(w: Pointer, size: int, floor: float, u: float, run_sums: Pointer) -> int:
    """Returns the id at which the weights of at least `floor` pass the share `u` of their sum."""
    weight_sum = 0.0
    for start in range(0, size, _RUN):
        sums = zeros(WIDE)
        for i in range(start, min(start + _RUN, size), STEP):
            sums += where(w.load(i, WIDE) < floor, 0.0, w.load(i, WIDE))
        run_sums[start // _RUN] = row_sum(sums)
        weight_sum += row_sum(sums)
    left, found, before = u * weight_sum, 0, 0.0
    for start in range(0, size, _RUN):
        if run_sums[start // _RUN] > 0 and before <= left:
            found, passed = start, before
        before += run_sums[start // _RUN]
    token = found
    for j in range(found, min(found + _RUN, size)):
        if w[j] > 0 and not w[j] < to_float32(floor) and passed <= left:
            token, passed = j, passed + w[j]
    return token


@routine
def _sample(
    first: int,
    last: int,
    logits: Rows,
    settings: _Settings,
    history: Rows,
    mixes_row: bool,
    out: Rows,
    row: _Candidates,
    spare: _Candidates,
    ids: Pointer,
) -> None:
    """Draws an id for each item, which is a row."""
    for r in range(first, last):
        source, size = logits[r], logits.width
        for i in range(0, size, STEP):
            row.z.store(i, _ranked(source, i))
        penalty = settings.repetition_penalty[r].number(0, 1.0)
        if penalty > 0:
            _penalize(source, history[r], penalty, row.z)
        temperature = settings.temperature[r].number(0, 1.0)
        top_k, top_p = settings.top_k[r].integer(0), settings.top_p[r].number(0, 1.0)
        is_shortlisted = temperature > 0 and 0 < top_k <= size // _GROUP
        if is_shortlisted:
            size = _shortlist(row.z, size, top_k, ids, spare)
        chosen, z_max = _argmax(as_row(row.z, size))
        if temperature > 0 and z_max > -math.inf:
            _count_each(row, size)
            if 0 < top_k < size:
                _keep(row, size, float(top_k), spare)
            weight_sum = _weigh(row, size, z_max, temperature)
            if top_p < 1:
                _keep(row, size, top_p * weight_sum, spare)
            u = _uniform(settings.seed[r].integer(0), settings.step[r].integer(0), r if mixes_row else 0)
            chosen = _draw(row.w, size, min(settings.min_p[r].number(0), 1.0), u, spare.w)
        out[r].set_integer(0, ids[chosen] if is_shortlisted else chosen)


def argmax(program: Program, logits: Spec, out: Spec) -> None:
    pieces = ceil_div(logits.shape[-1], _PIECE)
    found = pieces, program.temp(out.size * pieces, int64), program.temp(out.size * pieces)
    cost = min(logits.shape[-1], _PIECE)
    program.launch(_best_of_pieces, out.size * pieces, cost, rows(logits, fast=are_fast(logits)), *found)
    program.launch(_best_piece, out.size, 8 * pieces, *found, rows(out.expand_last()))


def sample(program: Program, logits: Spec, history: Spec | None, out: Spec, **given: Spec | None) -> None:
    size, seed = logits.shape[-1], given["seed"]
    settings = _Settings(**{name: per_row(spec, out.shape) for name, spec in given.items()})
    seen = rows(history and history.broadcast_to(out.shape + history.shape[-1:]))
    z, w, spare_z, spare_w = (program.scratch(size + 2 * STEP) for _ in range(4))
    ids = program.scratch(size, int64)
    arrays = rows(logits), settings, seen, bool(seed and seed.ndim == 0), rows(out.expand_last())
    program.launch(_sample, out.size, 16 * size, *arrays, _Candidates(z, w), _Candidates(spare_z, spare_w), ids)
