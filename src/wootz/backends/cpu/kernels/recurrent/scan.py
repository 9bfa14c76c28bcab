"""This is `ssm_scan`. An item is a head of one sequence.

The rows of a state do not mix, so a vector's worth of them stays in the L1 cache for a run of tokens. A token is one
pass, which updates them and sums `S c`.
"""

from wootz.backends.cpu.isa import LANES
from wootz.backends.cpu.jit import Record, routine, traced
from wootz.backends.cpu.jit.tile import Tile, stack
from wootz.backends.cpu.kernels.recurrent.sequences import (
    RUN,
    Matrices,
    Sequences,
    close_matrix,
    locate,
    matrices,
    open_matrix,
)
from wootz.backends.cpu.program import Program, row, rows, variable
from wootz.backends.cpu.simd import functions
from wootz.backends.cpu.simd.arrays import Row, Rows
from wootz.backends.cpu.simd.basics import PAIR, VECTOR, Float, Int, Shape, fma, to_float32, zeros
from wootz.backends.cpu.simd.lanes import row_sums_across
from wootz.backends.cpu.simd.memory import Pointer
from wootz.backends.cpu.simd.rowwise import PADDING, prefetch_row, widen_row
from wootz.core.sizes import round_up
from wootz.core.spec import Spec

_SQUARE = Shape(LANES, LANES)
_AHEAD = 4  # tokens


class _Inputs(Record):
    x: Rows
    dt: Rows
    a: Row
    b: Rows
    c: Rows
    d: Row
    group: Int  # the heads that share b and c


class _Run(Record):
    """This is a run of one head's tokens in float32."""

    value_pitch: Int
    b: Pointer  # [RUN, pitch of the state]
    c: Pointer
    values: Pointer  # [RUN, value_pitch]: dt * x, and then S c
    decays: Pointer


@traced
def _update(state: Pointer, pitch: Int, decay: Float, x: Pointer, b: Tile, c: Tile, sums: Tile) -> Tile:
    """Updates a square of the state a row at a time, since the sums alone take half of the registers."""
    results = []
    for r in range(LANES):
        s = fma(b, x[r], state.load(r * pitch, VECTOR) * decay)
        state.store(r * pitch, s)
        results.append(fma(s, c, sums[r]))
    return stack(results)


@traced
def _prefetch_square(at: Pointer) -> None:
    for offset in range(0, LANES * LANES, 16):
        at.prefetch(offset)


@routine
def _advance(run: _Run, tokens: int, state: Pointer, pitch: int, first_row: int) -> None:
    for t in range(tokens):
        x, decay, sums = run.values + (t * run.value_pitch + first_row), run.decays[t], zeros(_SQUARE)
        for i in range(0, pitch, LANES):
            if t == 0:
                _prefetch_square(state + (pitch + i) * LANES)
            b, c = run.b.load(t * pitch + i, VECTOR), run.c.load(t * pitch + i, VECTOR)
            sums = _update(state + i, pitch, decay, x, b, c, sums)
        x.store(0, row_sums_across(sums))


@routine
def _scan(first: int, last: int, found: Sequences, given: _Inputs, states: Matrices, run: _Run, out: Rows) -> None:
    heads, pitch = given.dt.width, states.pitch
    for item in range(first, last):
        sequence, head = item // heads, item % heads
        begin, slot, group = found.starts[sequence], found.slots[sequence], head // given.group
        end = begin + found.lengths[sequence]
        if begin == end:
            continue
        state, a, d = open_matrix(states, slot, head), given.a.number(head), given.d.number(head)
        for start in range(begin, end, RUN):
            tokens = min(RUN, end - start)
            for i in range(tokens):
                t = start + i
                if t + _AHEAD < end:
                    prefetch_row(given.x[t + _AHEAD, head])
                    prefetch_row(given.b[t + _AHEAD, group])
                    prefetch_row(given.c[t + _AHEAD, group])
                widen_row(given.b[t, group], run.b + i * pitch)
                widen_row(given.c[t, group], run.c + i * pitch)
                x, dt = given.x[t, head], given.dt[t].number(head)
                run.decays[i] = functions.exp(to_float32(dt * a))
                for j in range(0, x.size, PADDING):
                    run.values.store(i * run.value_pitch + j, x.load(j, PAIR) * dt)
            for r in range(0, states.height, LANES):
                _advance(run, tokens, state + r * pitch, pitch, r)
            for i in range(tokens):
                x, to = given.x[start + i, head], out[start + i, head]
                for j in range(0, x.size, PADDING):
                    y = run.values.load(i * run.value_pitch + j, PAIR)
                    to.store(j, fma(x.load(j, PAIR), d, y) if given.d.present else y)
        close_matrix(states, slot, head)


def ssm_scan(
    program: Program,
    x: Spec,
    dt: Spec,
    a: Spec,
    b: Spec,
    c: Spec,
    state: Spec,
    d: Spec | None,
    q_lens: Spec | None,
    slots: Spec | None,
    out: Spec,
) -> None:
    _, heads, height, width = state.shape
    found, count = locate(program, q_lens, slots, state, out)
    inputs = _Inputs(rows(x, 2), rows(dt), row(a), rows(b, 2), rows(c, 2), row(d), variable(heads // b.shape[1]))
    pitch, value_pitch = round_up(width, PADDING), round_up(height, PADDING)
    run = _Run(variable(value_pitch), *map(program.scratch, (RUN * pitch, RUN * pitch, RUN * value_pitch, RUN)))
    cost = 4 * height * width * x.shape[0] // max(count, 1)
    program.launch(_scan, count * heads, cost, found, inputs, matrices(program, state, LANES), run, rows(out, 2))
