"""This is `gated_delta_rule`. An item is a value head of one sequence.

The columns of a state do not mix, so a strip of them stays in the L1 cache for a run of tokens. A token is one pass
over the strip, which updates it and sums both this token's `qᵀS` and the next one's `kᵀS`.
"""

import math

from wootz.backends.cpu.isa import LINE
from wootz.backends.cpu.jit import Record, routine, traced
from wootz.backends.cpu.kernels.recurrent.sequences import (
    RUN,
    Matrices,
    Sequences,
    close_matrix,
    locate,
    matrices,
    open_matrix,
)
from wootz.backends.cpu.program import Program, rows, variable
from wootz.backends.cpu.simd import functions
from wootz.backends.cpu.simd.arrays import Row, Rows
from wootz.backends.cpu.simd.basics import PAIR, Float, Int, fma, to_float32, zeros
from wootz.backends.cpu.simd.lanes import row_sum
from wootz.backends.cpu.simd.memory import Pointer
from wootz.backends.cpu.simd.rowwise import PADDING, narrow_row, prefetch_row, widen_row
from wootz.core.recurrent import NORM_EPS
from wootz.core.sizes import round_up
from wootz.core.spec import Spec

_STRIP = PAIR.width  # columns
_AHEAD = 4  # tokens


class _Inputs(Record):
    q: Rows
    k: Rows
    v: Rows
    g: Rows
    beta: Rows
    group: Int  # the value heads of a key head
    scale: Float
    normalize: Int


class _Run(Record):
    """This is a run of one head's tokens in float32."""

    key_pitch: Int
    q: Pointer  # [RUN, key_pitch], scaled
    k: Pointer  # [RUN, key_pitch]
    values: Pointer  # [RUN, pitch of the state]: v, and then the output
    decays: Pointer
    betas: Pointer
    strip: Pointer  # [Dk, _STRIP]


@routine
def _widen_key(x: Row, normalize: int, scale: float, to: Pointer) -> None:
    squares = zeros(PAIR)
    for i in range(0, x.size, _STRIP):
        values = x.load(i, PAIR)
        to.store(i, values)
        squares = fma(values, values, squares)
    factor = scale / math.sqrt(row_sum(squares) + NORM_EPS) if normalize else scale
    for i in range(0, x.size, _STRIP):
        to.store(i, to.load(i, PAIR) * factor)


@traced
def _prefetch_strip_row(at: Pointer) -> None:
    for offset in range(0, _STRIP, LINE // 4):
        at.prefetch(offset)


@routine
def _advance(run: _Run, tokens: int, state: Pointer, height: int, pitch: int, column: int) -> None:
    """Takes one strip through the run. The state is read by a first pass, and written by the last token's."""
    recalled, next_head = zeros(PAIR), state + (pitch + column) * height
    for i in range(height):
        _prefetch_strip_row(next_head + i * _STRIP)
        s = state.load(i * pitch + column, PAIR)
        run.strip.store(i * _STRIP, s)
        recalled = fma(s, run.k[i], recalled)
    for t in range(tokens):
        q, k, decay, is_last = run.q + t * run.key_pitch, run.k + t * run.key_pitch, run.decays[t], t == tokens - 1
        delta = (run.values.load(t * pitch + column, PAIR) - recalled * decay) * run.betas[t]
        y, recalled = zeros(PAIR), zeros(PAIR)
        if is_last:
            for i in range(height):
                s = fma(delta, k[i], run.strip.load(i * _STRIP, PAIR) * decay)
                state.store(i * pitch + column, s)
                y = fma(s, q[i], y)
        else:
            next_k = k + run.key_pitch
            for i in range(height):
                s = fma(delta, k[i], run.strip.load(i * _STRIP, PAIR) * decay)
                run.strip.store(i * _STRIP, s)
                y, recalled = fma(s, q[i], y), fma(s, next_k[i], recalled)
        run.values.store(t * pitch + column, y)


@routine
def _delta_rule(first: int, last: int, found: Sequences, x: _Inputs, states: Matrices, run: _Run, out: Rows) -> None:
    heads, pitch = x.g.width, states.pitch
    for item in range(first, last):
        sequence, head = item // heads, item % heads
        begin, slot, key_head = found.starts[sequence], found.slots[sequence], head // x.group
        end = begin + found.lengths[sequence]
        if begin == end:
            continue
        state = open_matrix(states, slot, head)
        for start in range(begin, end, RUN):
            tokens = min(RUN, end - start)
            for i in range(tokens):
                t = start + i
                if t + _AHEAD < end:
                    prefetch_row(x.q[t + _AHEAD, key_head])
                    prefetch_row(x.k[t + _AHEAD, key_head])
                    prefetch_row(x.v[t + _AHEAD, head])
                _widen_key(x.q[t, key_head], x.normalize, x.scale, run.q + i * run.key_pitch)
                _widen_key(x.k[t, key_head], x.normalize, 1.0, run.k + i * run.key_pitch)
                widen_row(x.v[t, head], run.values + i * pitch)
                run.decays[i] = functions.exp(to_float32(x.g[t].number(head)))
                run.betas[i] = to_float32(x.beta[t].number(head))
            for column in range(0, pitch, _STRIP):
                _advance(run, tokens, state, states.height, pitch, column)
            for i in range(tokens):
                narrow_row(run.values + i * pitch, out[start + i, head])
        close_matrix(states, slot, head)


def gated_delta_rule(
    program: Program,
    q: Spec,
    k: Spec,
    v: Spec,
    g: Spec,
    beta: Spec,
    state: Spec,
    q_lens: Spec | None,
    slots: Spec | None,
    out: Spec,
    scale: float | None,
    normalize: bool,
) -> None:
    _, heads, key_dim, value_dim = state.shape
    found, count = locate(program, q_lens, slots, state, out)
    settings = heads // q.shape[1], key_dim**-0.5 if scale is None else scale, normalize
    inputs = _Inputs(rows(q, 2), rows(k, 2), rows(v, 2), rows(g), rows(beta), *map(variable, settings))
    key_pitch = round_up(key_dim, PADDING)
    sizes = RUN * key_pitch, RUN * key_pitch, RUN * round_up(value_dim, PADDING), RUN, RUN, key_dim * _STRIP
    run = _Run(variable(key_pitch), *map(program.scratch, sizes))
    cost = 4 * key_dim * value_dim * q.shape[0] // max(count, 1)
    program.launch(_delta_rule, count * heads, cost, found, inputs, matrices(program, state, 1), run, rows(out, 2))
