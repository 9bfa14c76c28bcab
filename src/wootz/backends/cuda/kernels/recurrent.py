"""This module plans recurrent.cu."""

from typing import NamedTuple

from wootz.backends.cuda.arguments import Heads, Row, Rows, heads, row, rows
from wootz.backends.cuda.program import WARP, Kernel, Program
from wootz.backends.sizes import power_of_two
from wootz.core.recurrent import NORM_EPS, count_sequences
from wootz.core.sizes import ceil_div
from wootz.core.spec import Spec

MAX_KEY_DIM = 4096  # a token's key and query have to fit shared memory
_THREADS = 128


class Sequences(NamedTuple):
    q_lens: Row
    slots: Row
    batch: int
    tokens: int
    states: int


class Recurrence(NamedTuple):
    queries: Heads
    keys: Heads
    values: Heads
    state: Heads
    outs: Heads
    steps: Rows
    betas: Rows
    rates: Row
    skips: Row
    heads: int
    key_heads: int
    key_dim: int
    value_dim: int
    normalize: bool


def _sequences(out: Spec, state: Spec, q_lens: Spec | None, slots: Spec | None) -> Sequences:
    tokens = out.shape[0]
    return Sequences(row(q_lens), row(slots), count_sequences(tokens, q_lens, slots), tokens, state.shape[0])


def causal_conv1d(
    program: Program,
    x: Spec,
    weight: Spec,
    state: Spec,
    bias: Spec | None,
    out: Spec,
    activation: str | None,
    **indices: Spec | None,
) -> None:
    sequences, (channels, taps) = _sequences(out, state, **indices), weight.shape
    arguments = rows(x), rows(weight), heads(state), row(bias), rows(out), sequences, channels, activation is not None
    blocks = (sequences.batch + 1) * ceil_div(channels, _THREADS)
    program.launch(Kernel("recurrent", "causal_conv1d", (taps,)), blocks, _THREADS, *arguments)


def gated_delta_rule(
    program: Program,
    q: Spec,
    k: Spec,
    v: Spec,
    g: Spec,
    beta: Spec,
    state: Spec,
    out: Spec,
    scale: float | None,
    normalize: bool,
    **indices: Spec | None,
) -> None:
    sizes = v.shape[1], *k.shape[1:], v.shape[2]
    arrays = *map(heads, (q, k, v, state, out)), rows(g), rows(beta), row(None), row(None)
    recurrence, scale = Recurrence._make((*arrays, *sizes, normalize)), k.shape[2] ** -0.5 if scale is None else scale
    _launch(program, recurrence, _sequences(out, state, **indices), scale, is_delta_rule=True)


def ssm_scan(
    program: Program,
    x: Spec,
    dt: Spec,
    a: Spec,
    b: Spec,
    c: Spec,
    state: Spec,
    d: Spec | None,
    out: Spec,
    **indices: Spec | None,
) -> None:
    sizes = x.shape[1], *b.shape[1:], x.shape[2]
    arrays = *map(heads, (c, b, x, state.transpose([0, 1, 3, 2]), out)), rows(dt), rows(None), row(a), row(d)
    recurrence = Recurrence._make((*arrays, *sizes, False))
    _launch(program, recurrence, _sequences(out, state, **indices), 1.0, is_delta_rule=False)


def _launch(program: Program, r: Recurrence, sequences: Sequences, scale: float, is_delta_rule: bool) -> None:
    # A warp then touches whole sectors of 32 bytes, along the axis that is dense in that op's state.
    fewest_parts = 4 if is_delta_rule else 8
    parts = min(WARP, max(fewest_parts, power_of_two(r.key_dim) // 32))
    kernel = Kernel("recurrent", "recurrence", (is_delta_rule, parts, max(4, power_of_two(r.key_dim) // parts)))
    blocks = (sequences.batch + 1) * r.heads * ceil_div(r.value_dim, _THREADS // parts)
    program.launch(kernel, blocks, _THREADS, r, sequences, scale, NORM_EPS)
