"""Faults of the recurrent layers."""

import numpy as np
from ml_dtypes import bfloat16
from testing.faults import through, wrong
from testing.right.steps import F, f32

RECURRENT = "causal_conv1d gated_delta_rule ssm_scan"


@wrong("gated_delta_rule", "delta_step")
def decays_after_the_update(right, s, decay, k, v, beta):
    return right(s, F(1), k, v, beta) * decay


@wrong("gated_delta_rule", "delta_step", kind="batch")
def recalls_before_the_decay(right, s, decay, k, v, beta):
    return right(s, F(1), k, v, beta) + s * (decay - 1)


@wrong("gated_delta_rule", "delta_step", kind="lengths")
def keeps_its_state_in_bfloat16(right, *arguments):
    return through(right(*arguments), bfloat16)


@wrong("gated_delta_rule", "unit", kind="eps")
def clamps_the_norm_instead(right, x):
    return x / np.maximum(np.linalg.norm(x, axis=-1, keepdims=True), F(1e-6))


@wrong("ssm_scan", "scan_step")
def decays_what_it_adds(right, s, decay, added):
    return (s + added) * decay


@wrong("ssm_scan")
def skips_d(right, x, dt, a, b, c, state, d=None, **options):
    return right(x, dt, a, b, c, state, **options)


@wrong("gated_delta_rule ssm_scan", "share", kind="head-groups")
def tiles_the_heads(right, x, heads):
    return np.tile(f32(x), (1, heads // x.shape[1], 1))


@wrong("causal_conv1d", says="state[")
def leaves_a_stale_tail_after_a_short_call(right, x, weight, state, *arguments, **options):
    before, y = state.copy(), right(x, weight, state, *arguments, **options)
    if options.get("q_lens") is None:
        state[:, :-1] = before[:, :-1]
    return y


@wrong("causal_conv1d")
def reverses_the_taps(right, x, weight, *arguments, **options):
    return right(x, weight[:, ::-1], *arguments, **options)


@wrong(RECURRENT, "tokens")
def ignores_the_slots(right, rows, q_lens, slots):
    return right(rows, q_lens, None if slots is None else np.arange(len(slots)))
