"""From logits to a token."""

import math
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from wootz.core import philox
from wootz.core.arrays import Array, HostArray
from wootz.core.dtypes import INDICES, float32, float64, int64
from wootz.core.op import Op
from wootz.core.operand import Input, Output
from wootz.core.spec import Spec
from wootz.dispatch.calls import run
from wootz.dispatch.graph import fresh_seed
from wootz.ops import require
from wootz.ops.formulas import wide


def argmax(logits: Array, *, out: Array | None = None, backend: Any = None) -> Array:
    """Returns the int64 index of the largest of `logits[..., V]`.

    Ties go to the lowest id. NaN ranks as -inf, and a row with nothing above -inf gives 0.
    """
    return run(ARGMAX, (logits, out), (), backend)


def sample(
    logits: Array,
    *,
    temperature: Array | float = 1.0,
    top_k: Array | int | None = None,
    top_p: Array | float = 1.0,
    min_p: Array | float = 0.0,
    repetition_penalty: Array | float = 1.0,
    history: Array | None = None,
    seed: Array | int | None = None,
    step: Array | int = 0,
    out: Array | None = None,
    backend: Any = None,
) -> Array:
    """Draw an int64 id from each row of `logits[..., V]`. Each option is a scalar or one value per row.

    In order: the penalty divides the positive and multiplies the negative logits of the distinct ids in
    `history[..., n]` (padded with -1); `temperature` divides (0 is `argmax`); `top_k` keeps exactly k ids
    (0 is off); `top_p` keeps the fewest that reach that probability; `min_p` keeps those with at least that
    share of the largest probability. Ids rank as in `argmax`.

    The draw is a function of `(seed, step)`. A scalar seed also mixes in the row's index; a row with its own
    seed draws the same wherever it stands. `seed=None` draws afresh, in a replay too.
    """
    if seed is None:
        seed = fresh_seed()
    elif isinstance(seed, int | np.uint64) and 2**63 <= seed < 2**64:
        seed = int(seed) - 2**64  # the same 64 bits
    # A default counts as absent, which saves making an array of it.
    arrays = (
        logits,
        _unless(temperature, 1.0),
        top_k,
        _unless(top_p, 1.0),
        _unless(min_p, 0.0),
        _unless(repetition_penalty, 1.0),
        history,
        seed,
        _unless(step, 0),
        out,
    )
    return run(SAMPLE, arrays, (), backend)


def _unless(value: Any, default: float) -> Any:
    return None if type(value) is type(default) and value == default else value


def _check_logits(logits: Spec) -> dict[str, Any]:
    if logits.shape[-1] == 0:
        raise ValueError(f"logits needs at least one id, got shape {logits.shape}")
    return {}


_RANGES: dict[str, tuple[str, Callable[[float], bool]]] = {
    "temperature": ("finite and at least 0", lambda value: 0 <= value < math.inf),
    "top_k": ("at least 0", lambda value: value >= 0),
    "top_p": ("from 0 to 1", lambda value: 0 <= value <= 1),
    "min_p": ("from 0 to 1", lambda value: 0 <= value <= 1),
    "repetition_penalty": ("finite and above 0 in float32", lambda value: 1e-38 < value < 1e38),
}


def _check_settings(
    final: Collection[str],
    logits: HostArray,
    history: HostArray | None,
    temperature: HostArray | None,
    top_k: HostArray | None,
    top_p: HostArray | None,
    min_p: HostArray | None,
    repetition_penalty: HostArray | None,
) -> None:
    settings = temperature, top_k, top_p, min_p, repetition_penalty
    for values, (name, (requirement, holds)) in zip(settings, _RANGES.items(), strict=True):
        if values is not None and name in final:
            for value in values.ravel().tolist():
                if not holds(value):
                    raise ValueError(f"{name} needs to be {requirement}, got {value}")
    if history is not None and "history" in final:
        require.within("history", history, -1, logits.shape[-1] - 1, "the ids of logits or -1")


def _ranked(logits: HostArray) -> HostArray:
    z = wide(logits)
    return np.where(np.isnan(z), -np.inf, z)


def _argmax(logits: HostArray) -> HostArray:
    return _ranked(logits).argmax(-1)


def weights(
    logits: HostArray,
    temperature: float = 1.0,
    top_k: int = 0,
    top_p: float = 1.0,
    min_p: float = 0.0,
    repetition_penalty: float = 1.0,
    history: HostArray | None = None,
) -> HostArray:
    """Returns each id's probability of being drawn from one row, times a common factor."""
    z = _ranked(logits)
    if history is not None and repetition_penalty > 0:
        seen = np.unique(history[(history >= 0) & (history < len(z))])
        # In the arithmetic of the kernels, since a rounding here decides ties in the ranking.
        kind = float64 if logits.dtype == float64 else float32
        old, penalty = z[seen].astype(kind), kind.type(repetition_penalty)
        z[seen] = _ranked(np.where(old > 0, old / penalty, old * penalty))
    best = z.max()
    if not temperature > 0 or best == -np.inf:
        return wide(np.arange(len(z)) == z.argmax())
    w = np.where(z == best, 1.0, np.where(z > -np.inf, np.exp((z - best) / temperature), 0.0))
    order = np.argsort(-z, kind="stable")
    if top_k > 0:
        w[order[top_k:]] = 0
    if top_p < 1:
        cumulative = np.cumsum(w[order])
        w[order[np.searchsorted(cumulative, top_p * cumulative[-1]) + 1 :]] = 0
    w[w < min(min_p, 1.0)] = 0
    return w


def _sample(logits: HostArray, history: HostArray | None, seed: HostArray, **per_row: Any) -> HostArray:
    rows = logits.shape[:-1]
    out = np.empty(rows, int64)
    for number, row in enumerate(np.ndindex(rows)):
        settings = {name: np.broadcast_to(v, rows)[row].item() for name, v in per_row.items() if v is not None}
        if history is not None:
            settings["history"] = np.broadcast_to(history, rows + history.shape[-1:])[row]
        key = int(np.broadcast_to(seed, rows)[row])
        u = philox.uniform(key, settings.pop("step", 0), 0 if seed.ndim else number)
        cumulative = np.cumsum(weights(logits[row], **settings))  # in order of id
        out[row] = np.searchsorted(cumulative, u * cumulative[-1], side="right")
    return out


_FLOAT_PER_ROW = Input(broadcasts=True, may_be_number=True)
_INTEGER_PER_ROW = Input(dtypes=INDICES, broadcasts=True, may_be_number=True)
ARGMAX = Op(argmax, {"logits": Input("..., V"), "out": Output(dtype=int64)}, _argmax, check=_check_logits)
SAMPLE = Op(
    sample,
    {
        "logits": Input("..., V"),
        "temperature": _FLOAT_PER_ROW,
        "top_k": _INTEGER_PER_ROW,
        "top_p": _FLOAT_PER_ROW,
        "min_p": _FLOAT_PER_ROW,
        "repetition_penalty": _FLOAT_PER_ROW,
        "history": Input("..., n", INDICES, broadcasts=True, indexes="V"),
        "seed": _INTEGER_PER_ROW,
        "step": _INTEGER_PER_ROW,
        "out": Output(dtype=int64),
    },
    _sample,
    check=_check_logits,
    check_values=_check_settings,
)
