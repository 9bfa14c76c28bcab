"""Layers that keep a state of fixed size for each sequence, which every token updates.

The T rows of a call hold its sequences' new tokens end to end, as in `paged_attention`.
"""

from collections import Counter
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np

from wootz.core.arrays import Array, HostArray
from wootz.core.dtypes import INDICES, float32, int64
from wootz.core.op import Op
from wootz.core.operand import Input, Output
from wootz.core.recurrent import NORM_EPS, count_sequences
from wootz.core.spec import Spec
from wootz.dispatch.calls import run
from wootz.ops import require
from wootz.ops.formulas import wide


def causal_conv1d(
    x: Array,
    weight: Array,
    state: Array,
    bias: Array | None = None,
    *,
    q_lens: Array | None = None,
    slots: Array | None = None,
    activation: str | None = None,
    out: Array | None = None,
    backend: Any = None,
) -> Array:
    """Returns `y[t] = Σ_j weight[:, j] * x[t - W + 1 + j] + bias`, and then its `"silu"` if that is the activation.

    `x[T, C]` has `q_lens[i]` tokens of sequence i, by default one. Of the float32 `state[S, W - 1, C]`, entry
    `slots[i]` holds its last inputs, oldest first, and is updated in place. Rows past `sum(q_lens)` give zeros.
    """
    return run(CAUSAL_CONV1D, (x, weight, state, bias, q_lens, slots, out), (activation,), backend)


def gated_delta_rule(
    q: Array,
    k: Array,
    v: Array,
    g: Array,
    beta: Array,
    state: Array,
    *,
    q_lens: Array | None = None,
    slots: Array | None = None,
    scale: float | None = None,
    normalize: bool = True,
    out: Array | None = None,
    backend: Any = None,
) -> Array:
    """Returns `scale * qᵀS` for each token and value head, after `S *= exp(g)` and `S += k ⊗ beta * (v - kᵀS)`.

    It takes `q, k[T, Hk, Dk]`, `v[T, Hv, Dv]`, `g, beta[T, Hv]` and the float32 `state[S, Hv, Dk, Dv]`, with sequences
    as in `causal_conv1d`. Value head h reads key head `h // (Hv / Hk)`. `normalize` divides q and k by
    `sqrt(Σx² + 1e-6)`, and `scale` is by default `Dk ** -0.5`.
    """
    return run(GATED_DELTA_RULE, (q, k, v, g, beta, state, q_lens, slots, out), (scale, normalize), backend)


def ssm_scan(
    x: Array,
    dt: Array,
    a: Array,
    b: Array,
    c: Array,
    state: Array,
    d: Array | None = None,
    *,
    q_lens: Array | None = None,
    slots: Array | None = None,
    out: Array | None = None,
    backend: Any = None,
) -> Array:
    """Returns Mamba-2's `S c + d * x` for each token and head, after `S = exp(dt * a) * S + dt * x ⊗ b`.

    It takes `x[T, H, P]`, `dt[T, H]`, `a, d[H]`, `b, c[T, G, N]` and the float32 `state[S, H, P, N]`, with sequences as
    in `causal_conv1d`. Head h reads group `h // (H / G)`.
    """
    return run(SSM_SCAN, (x, dt, a, b, c, state, d, q_lens, slots, out), (), backend)


def sequences(out: HostArray, state: HostArray, q_lens: Any, slots: Any) -> Iterator[tuple[slice, int]]:
    """Yields each sequence's rows and slot. Where a replay has made its indices invalid, `out` gets NaN instead."""
    count = count_sequences(len(out), q_lens, slots)
    lengths = [1] * count if q_lens is None else q_lens.tolist()
    places = range(count) if slots is None else slots.tolist()
    if min(lengths, default=0) < 0 or sum(lengths) > len(out):
        out[...] = np.nan
        return
    start, users = 0, Counter(places)
    for length, slot in zip(lengths, places, strict=True):
        rows, start = np.s_[start : start + length], start + length
        if 0 <= slot < len(state) and users[slot] == 1:
            yield rows, slot
        else:
            out[rows] = np.nan


def _check_sequences(name: str, first: Spec, state: Spec, q_lens: Spec | None, slots: Spec | None) -> None:
    count = count_sequences(first.shape[0], q_lens, slots)
    if q_lens is None and first.shape[0] < count:
        raise ValueError(f"{name} needs a token for each of the {count} sequences, got {first.shape[0]}")
    if state.shape[0] < count:
        raise ValueError(f"state needs a slot for each of the {count} sequences, got {state.shape[0]}")


def _check_groups(name: str, heads: Spec, shared_name: str, shared: Spec) -> None:
    if 0 in shared.shape[1:]:
        raise ValueError(f"{shared_name} needs at least one head and one channel, got shape {shared.shape}")
    if heads.shape[1] % shared.shape[1]:
        raise ValueError(
            f"{name} needs a multiple of the {shared.shape[1]} heads of {shared_name}, got {heads.shape[1]}"
        )


def _check_conv(
    x: Spec, weight: Spec, state: Spec, q_lens: Spec | None, slots: Spec | None, activation: Any
) -> dict[str, Any]:
    if weight.shape[1] == 0:
        raise ValueError(f"weight needs a W of at least 1, got shape {weight.shape}")
    require.shape("state", state, (state.shape[0], weight.shape[1] - 1, x.shape[1]), "the W of weight")
    _check_sequences("x", x, state, q_lens, slots)
    return {"activation": None if activation is None else require.choice("activation", activation, ("silu",))}


def _check_delta(
    q: Spec, v: Spec, state: Spec, q_lens: Spec | None, slots: Spec | None, scale: Any, normalize: Any
) -> dict[str, Any]:
    _check_groups("v", v, "q", q)
    _check_sequences("q", q, state, q_lens, slots)
    scale = None if scale is None else require.number("scale", scale)
    return {"scale": scale, "normalize": require.flag("normalize", normalize)}


def _check_scan(x: Spec, b: Spec, state: Spec, q_lens: Spec | None, slots: Spec | None) -> dict[str, Any]:
    _check_groups("x", x, "b", b)
    _check_sequences("x", x, state, q_lens, slots)
    return {}


def _check_indices(
    final: Collection[str], x: HostArray, state: HostArray, q_lens: HostArray | None, slots: HostArray | None
) -> None:
    if q_lens is not None and "q_lens" in final:
        require.within("q_lens", q_lens, 0, len(x), "the T of the call")
        if (total := q_lens.sum(dtype=int64)) > len(x):
            raise ValueError(f"q_lens needs a sum of at most {len(x)}, the T of the call, got {total}")
    if slots is not None and "slots" in final:
        require.within("slots", slots, 0, len(state) - 1, "the slots of state")
        if len(set(places := slots.tolist())) < len(places):
            [(slot, users)] = Counter(places).most_common(1)
            raise ValueError(f"slots needs a slot of its own for each sequence, got {slot} for {users} of them")


def _check_delta_indices(
    final: Collection[str], q: HostArray, state: HostArray, q_lens: HostArray | None, slots: HostArray | None
) -> None:
    _check_indices(final, q, state, q_lens, slots)


def _causal_conv1d(
    x: HostArray, weight: HostArray, state: HostArray, bias: HostArray | None, activation: str | None, **indices: Any
) -> HostArray:
    out = np.zeros(x.shape)
    for rows, slot in sequences(out, state, **indices):
        inputs, count = np.concatenate([wide(state[slot]), wide(x[rows])]), len(x[rows])
        y = np.sum([inputs[j : j + count] * tap for j, tap in enumerate(wide(weight).T)], 0)
        y = y if bias is None else y + wide(bias)
        out[rows], state[slot] = y / (1 + np.exp(-y)) if activation else y, inputs[count:]
    return out


def by_value_head(x: HostArray, heads: int, normalize: bool = False) -> HostArray:
    """Widens `x[T, groups, D]`, and repeats each group for the heads that read it."""
    x = wide(x)
    x = x / np.sqrt(np.sum(x * x, -1, keepdims=True) + NORM_EPS) if normalize else x
    return x.repeat(heads // x.shape[1], 1)


def _gated_delta_rule(
    q: HostArray,
    k: HostArray,
    v: HostArray,
    g: HostArray,
    beta: HostArray,
    state: HostArray,
    scale: float | None,
    normalize: bool,
    **indices: Any,
) -> HostArray:
    q, k = (by_value_head(x, v.shape[1], normalize) for x in (q, k))
    v, decay, beta, out = wide(v), np.exp(wide(g)), wide(beta), np.zeros(v.shape)
    for rows, slot in sequences(out, state, **indices):
        s = wide(state[slot])
        for t in range(rows.start, rows.stop):
            s = s * decay[t, :, None, None]
            s += k[t, :, :, None] * (beta[t, :, None, None] * (v[t, :, None] - k[t, :, None] @ s))
            out[t] = (q[t, :, None] @ s)[:, 0] * (q.shape[2] ** -0.5 if scale is None else scale)
        state[slot] = s
    return out


def _ssm_scan(
    x: HostArray,
    dt: HostArray,
    a: HostArray,
    b: HostArray,
    c: HostArray,
    state: HostArray,
    d: HostArray | None,
    **indices: Any,
) -> HostArray:
    b, c = (by_value_head(each, x.shape[1]) for each in (b, c))
    x, dt, out = wide(x), wide(dt), np.zeros(x.shape)
    decay = np.exp(dt * wide(a))
    for rows, slot in sequences(out, state, **indices):
        s = wide(state[slot])
        for t in range(rows.start, rows.stop):
            s = decay[t, :, None, None] * s + (dt[t, :, None] * x[t])[:, :, None] * b[t, :, None]
            out[t] = (s @ c[t, :, :, None])[..., 0]
        state[slot] = s
        if d is not None:
            out[rows] += wide(d)[:, None] * x[rows]
    return out


def _state(axes: str) -> Input:
    return Input(f"S, {axes}", (float32,), updated=True)


_SEQUENCES = {"q_lens": Input("B", INDICES, splits="T"), "slots": Input("B", INDICES, indexes="S")}
CAUSAL_CONV1D = Op(
    causal_conv1d,
    {
        "x": Input("T, C", in_place=True),
        "weight": Input("C, W"),
        "state": _state("W - 1, C"),
        "bias": Input("C"),
        **_SEQUENCES,
        "out": Output("T, C"),
    },
    _causal_conv1d,
    check=_check_conv,
    check_values=_check_indices,
)
GATED_DELTA_RULE = Op(
    gated_delta_rule,
    {
        "q": Input("T, Hk, Dk"),
        "k": Input("T, Hk, Dk"),
        "v": Input("T, Hv, Dv"),
        "g": Input("T, Hv"),
        "beta": Input("T, Hv"),
        "state": _state("Hv, Dk, Dv"),
        **_SEQUENCES,
        "out": Output("T, Hv, Dv", like="v"),
    },
    _gated_delta_rule,
    check=_check_delta,
    check_values=_check_delta_indices,
)
SSM_SCAN = Op(
    ssm_scan,
    {
        "x": Input("T, H, P"),
        "dt": Input("T, H"),
        "a": Input("H"),
        "b": Input("T, G, N"),
        "c": Input("T, G, N"),
        "state": _state("H, P, N"),
        "d": Input("H"),
        **_SEQUENCES,
        "out": Output("T, H, P"),
    },
    _ssm_scan,
    check=_check_scan,
    check_values=_check_indices,
)
