"""Checks `causal_conv1d`, `gated_delta_rule` and `ssm_scan`.

The bounds of the last two follow the state token by token: each adds its own roundings to the error so far, which
shrinks as the state itself does. So they hold for a sequence of any length.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from wootz.core.arrays import HostArray
from wootz.core.dtypes import STORAGE, DType, float32
from wootz.ops.formulas import wide
from wootz.ops.recurrent import CAUSAL_CONV1D, GATED_DELTA_RULE, SSM_SCAN, by_value_head, sequences
from wootz.testing import layouts
from wootz.testing.bounds import ELEMENTARY, EXP_FLOOR, Bound, U, exp_error, roundings
from wootz.testing.cases.case import WIDTHS, Case, Input, given, normal, sweep
from wootz.testing.cases.recurrent import BATCH, one_sequence, sequence_cases, state
from wootz.testing.checker import Checker
from wootz.testing.problem import Problem

_DIMS = ((1, 1), (3, 17), (16, 32), (33, 31), (32, 64), (65, 96))  # of a head's state
_GROUPS = ((1, 1), (3, 1), (6, 2), (6, 3), (5, 5))  # the heads, and those that they share
_HUGE = 2.0**120  # near which float32 may overflow, so that a bound leaves the value open


def _uniform(shape: tuple[int, ...], dtype: DType, low: float, high: float) -> Input:
    return Input(shape, dtype, lambda rng: rng.uniform(low, high, shape))


def _conv(tokens: int, slots: int, dtype: DType, channels: int = 37, width: int = 4) -> dict[str, Any]:
    arrays = {"x": normal((tokens, channels), dtype), "weight": normal((channels, width), dtype)}
    return arrays | {"state": state(slots, width - 1, channels), "bias": normal((channels,), dtype)}


def _conv_cases() -> Iterator[Case]:
    basic = {"x": given([[3], [4]]), "weight": given([[1, 10, 100]]), "state": given([[[1], [2]]])}
    yield Case("basic", **basic, **one_sequence(2), expect={"out": [[321], [432]], "state": [[[3], [4]]]})
    yield from sequence_cases(_conv, "x")
    for channels, dtype, small in sweep(WIDTHS):
        yield Case("widths", small=small, **_conv(10, 5, dtype, channels), **BATCH, activation="silu")
    for width, dtype, small in sweep((1, 2, 3, 5, 9)):
        call = _conv(10, 5, dtype, 70, width)
        yield Case("taps", small=small, **{name: call[name] for name in ("x", "weight", "state")}, **BATCH)
    for dtype in STORAGE:
        call = _conv(10, 5, dtype) | BATCH | {"activation": "silu"}
        yield Case("in-place", **call, out="x")
        yield Case("in-place", **call | {"x": call["x"].laid(layouts.columns(16, 80))}, out="x")
        yield Case("magnitudes", **call | {"x": normal((10, 37), dtype, 60)})
        yield Case("model", small=False, **_conv(20, 1, dtype, 8192), **one_sequence(20), activation="silu")


def _delta(
    tokens: int, slots: int, dtype: DType, heads: tuple[int, int] = (4, 2), dims: tuple[int, int] = (9, 19)
) -> dict[str, Any]:
    key, gates = normal((tokens, heads[1], dims[0]), dtype), (tokens, heads[0])
    arrays = {"q": key, "k": key, "v": normal((*gates, dims[1]), dtype), "g": _uniform(gates, dtype, -0.5, 0)}
    return arrays | {"beta": _uniform(gates, dtype, 0, 1), "state": state(slots, heads[0], *dims)}


def _delta_cases() -> Iterator[Case]:
    # The state decays from 8 to 4 and moves half of the way to v.
    basic = {"q": given([[[3]]]), "k": given([[[1]]]), "v": given([[[6]]]), "g": given([[np.log(0.5)]])}
    basic |= {"beta": given([[0.5]]), "state": given([[[[8]]]])}
    yield Case("basic", **basic, normalize=False, expect={"out": 15, "state": 5})
    yield from sequence_cases(_delta, "v")
    for dims, dtype, small in sweep(_DIMS):
        yield Case("widths", small=small, **_delta(10, 5, dtype, (2, 1), dims), **BATCH)
    for heads, dtype, small in sweep(_GROUPS):
        yield Case("head-groups", small=small, **_delta(10, 5, dtype, heads), **BATCH)
    for dtype in STORAGE:
        call = _delta(10, 5, dtype) | BATCH
        yield Case("options", **call, scale=-1.5)
        yield Case("options", **call | {"k": normal(call["k"].shape, dtype, 0.25)}, normalize=False)
        yield Case("eps", **call | {name: normal(call["k"].shape, dtype, 3e-4).having(2, 0) for name in "qk"})
        yield Case("gates", **call | {"g": call["g"].having(np.s_[1::3, :3], [0, -100, -np.inf])})
        yield Case("gates", **call | {"beta": _uniform(call["g"].shape, dtype, 1, 2).having(1, 0)})
        yield Case("model", small=False, **_delta(8, 1, dtype, (4, 2), (128, 128)), **one_sequence(8))
    slow = {"g": _uniform((1000, 1), float32, -0.01, 0)}
    yield Case("long", small=False, **_delta(1000, 1, float32, (1, 1), (16, 32)) | slow, **one_sequence(1000))


def _scan(
    tokens: int, slots: int, dtype: DType, heads: tuple[int, int] = (4, 2), dims: tuple[int, int] = (9, 19)
) -> dict[str, Any]:
    shared, steps = normal((tokens, heads[1], dims[1]), dtype), (tokens, heads[0])
    arrays = {"x": normal((*steps, dims[0]), dtype), "dt": _uniform(steps, dtype, 0, 1), "b": shared, "c": shared}
    return arrays | {
        "a": _uniform(heads[:1], dtype, -2, 0),
        "d": normal(heads[:1], dtype),
        "state": state(slots, heads[0], *dims),
    }


def _scan_cases() -> Iterator[Case]:
    basic = {"x": given([[[3]]]), "dt": given([[2]]), "a": given([np.log(0.5)]), "b": given([[[1]]])}
    basic |= {"c": given([[[2]]]), "state": given([[[[8]]]])}
    yield Case("basic", **basic, expect={"out": 16, "state": 8})
    yield Case("basic", **basic, d=given([1]), expect={"out": 19})
    yield from sequence_cases(_scan, "x")
    for dims, dtype, small in sweep(_DIMS):
        yield Case("widths", small=small, **_scan(10, 5, dtype, (2, 1), dims), **BATCH)
    for heads, dtype, small in sweep(_GROUPS):
        yield Case("head-groups", small=small, **_scan(10, 5, dtype, heads), **BATCH)
    for dtype in STORAGE:
        call = _scan(10, 5, dtype) | BATCH
        yield Case("gates", **call | {"dt": call["dt"].having(np.s_[1::3, :3], [0, 1e-4, 200])})
        yield Case("model", small=False, **_scan(8, 1, dtype, (8, 2), (64, 128)), **one_sequence(8))
    slow = {"a": given([-0.01])}
    yield Case("long", small=False, **_scan(1000, 1, float32, (1, 1), (16, 32)) | slow, **one_sequence(1000))


def _conv_bound(problem: Problem) -> list[Bound]:
    exact, width = problem.exact_outputs(), problem["weight"].shape[1]
    linear = problem.but(activation=None)
    given = {name: value for name in ("x", "weight", "state", "bias") if (value := problem[name]) is not None}
    size = linear.but(**{name: np.abs(wide(value)) for name, value in given.items()}).exact()
    error = size * roundings(width + 1) + np.where(size == 0, 0, width * problem.tiny)
    if problem["activation"]:
        # The slope of silu is at most 1.1, and its own error is that of the op `silu`.
        y = linear.exact()
        error = (
            1.1 * error + np.abs(exact["out"]) * (exp_error(y) + roundings(5)) + np.where(y < -80, 128 * EXP_FLOOR, 0)
        )
    return [Bound.around(exact["out"], error), Bound.exactly(exact["state"])]


def _sequences(problem: Problem, out: HostArray) -> Iterator[tuple[range, int]]:
    for rows, slot in sequences(out, problem["state"], problem["q_lens"], problem["slots"]):
        yield range(rows.start, rows.stop), slot


def _decays(exponents: HostArray) -> tuple[HostArray, HostArray]:
    """Returns each token's decay and its error, shaped to multiply the heads' matrices."""
    decay = np.exp(exponents[..., None, None])
    return decay, decay * exp_error(exponents[..., None, None]) + EXP_FLOOR


def _norms(x: HostArray, axis: int) -> HostArray:
    return np.sqrt(np.sum(x * x, axis, keepdims=True))


def _delta_bound(problem: Problem) -> list[Bound]:
    """Follows the Euclidean length of the error in each column of a state, which `I - beta k kᵀ` does not stretch."""
    exact, v, beta = problem.exact_outputs(), wide(problem["v"])[:, :, None], wide(problem["beta"])[..., None, None]
    q, k = (by_value_head(problem[name], v.shape[1], problem["normalize"])[:, :, None] for name in "qk")
    dim, (decay, decay_error) = k.shape[-1], _decays(wide(problem["g"]))
    scale = dim**-0.5 if problem["scale"] is None else abs(problem["scale"])
    of_key = roundings(dim + 2) / 2 + ELEMENTARY + 2 * U if problem["normalize"] else 0
    of_dot, k_norm, q_norm = of_key + roundings(dim + 4), _norms(k, -1), _norms(q, -1)
    stretch = np.maximum(1, np.abs(1 - beta * k_norm**2))
    out_error, state_error = np.zeros(exact["out"].shape), np.zeros(exact["state"].shape)
    for tokens, slot in _sequences(problem, out_error):
        s, error = wide(problem["state"][slot]), np.zeros(())
        for t in tokens:
            size, s = _norms(s, 1), s * decay[t]
            delta = beta[t] * (v[t] - k[t] @ s)
            delta_error = np.abs(beta[t]) * of_dot * (np.abs(k[t]) @ np.abs(s) + np.abs(v[t]))
            s = s + k[t].swapaxes(1, 2) * delta
            error = stretch[t] * (error * (decay[t] + decay_error[t]) + size * (decay_error[t] + 2 * U * decay[t]))
            error = error + k_norm[t] * (delta_error + (of_key + roundings(3)) * np.abs(delta)) + 4 * dim * problem.tiny
            error = np.where(size * decay[t] + np.abs(delta) < _HUGE, error, np.inf)
            out_error[t] = (scale * (q_norm[t] * error + of_dot * (np.abs(q[t]) @ np.abs(s))) + dim * problem.tiny)[
                :, 0
            ]
        state_error[slot] = error
    return [Bound.around(exact["out"], out_error), Bound.around(exact["state"], state_error)]


def _scan_bound(problem: Problem) -> list[Bound]:
    exact, x, dt = problem.exact_outputs(), wide(problem["x"]), wide(problem["dt"])
    b, c = (by_value_head(problem[name], x.shape[1]) for name in "bc")
    dim, (decay, decay_error) = b.shape[-1], _decays(dt * wide(problem["a"]))
    skipped = np.abs(x * (0 if problem["d"] is None else wide(problem["d"])[:, None]))
    out_error, state_error = np.zeros(x.shape), np.zeros(exact["state"].shape)
    for tokens, slot in _sequences(problem, out_error):
        s, error = wide(problem["state"][slot]), np.zeros(())
        for t in tokens:
            added = (dt[t, :, None] * x[t])[:, :, None] * b[t, :, None]
            error = error * (decay[t] + decay_error[t]) + np.abs(s) * (decay_error[t] + 2 * U * decay[t])
            s = decay[t] * s + added
            error = np.where(np.abs(s) < _HUGE, error + roundings(3) * np.abs(added) + 4 * problem.tiny, np.inf)
            summed = (error + roundings(dim + 2) * np.abs(s)) @ np.abs(c[t, :, :, None])
            out_error[t] = summed[..., 0] + roundings(dim + 2) * skipped[t] + dim * problem.tiny
        state_error[slot] = error
    return [Bound.around(exact["out"], out_error), Bound.around(exact["state"], state_error)]


def _has_slots(problem: Problem) -> bool:
    """Without them, a sequence's place in the batch picks its state."""
    return problem["slots"] is not None


CAUSAL_CONV1D_CHECKER = Checker(CAUSAL_CONV1D, _conv_cases, _conv_bound, has_independent_rows=_has_slots)
GATED_DELTA_RULE_CHECKER = Checker(GATED_DELTA_RULE, _delta_cases, _delta_bound, has_independent_rows=_has_slots)
SSM_SCAN_CHECKER = Checker(SSM_SCAN, _scan_cases, _scan_bound, has_independent_rows=_has_slots)
