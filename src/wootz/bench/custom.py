"""Times a custom op beside another function that computes the same."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from wootz.bench.timing import Contender, Timer
from wootz.core.arrays import HostArray
from wootz.core.custom import custom_op_of
from wootz.dispatch.devices import to_numpy
from wootz.dispatch.state import refuse_in_capture

_TOLERANCE = 0.05  # of the root mean square: wide enough for a peer that rounds every step to bfloat16


@dataclass(frozen=True)
class Comparison:
    """These are the median times of one call."""

    op: str
    seconds: float
    peer_seconds: float

    @property
    def speedup(self) -> float:
        return self.peer_seconds / self.seconds

    def __str__(self) -> str:
        times = f"{self.seconds * 1e6:,.1f} µs, its peer {self.peer_seconds * 1e6:,.1f} µs"
        return f"{self.op}: {times}, so it is {self.speedup:.2f}× as fast"


def compare(op: Callable[..., Any], peer: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Comparison:
    """Times `op(*args, **kwargs)` on the `cpu` backend and `peer(*args, **kwargs)`, in alternating rounds.

    First each runs once, which may compile it, and has to come close to the op's definition.
    """
    refuse_in_capture("compare")
    if (declared := custom_op_of(op)) is None:
        raise TypeError(f"compare: op needs to be made by wootz.kernel.op, got {op!r}")
    calls = {
        declared.name: functools.partial(op, *args, **kwargs, backend="cpu"),
        "the peer": functools.partial(peer, *args, **kwargs),
    }
    without_outputs = {name: value for name, value in kwargs.items() if name not in declared.outputs}
    for name, call in calls.items():
        expected = _as_arrays(op(*args, **without_outputs, backend="reference"))  # anew, as a call may work in place
        if difference := _difference(_as_arrays(call()), expected):
            raise ValueError(f"compare: {name} needs to give the results of the definition, and {difference}")
    ours, theirs = Timer().race({name: Contender(call) for name, call in calls.items()}).values()
    return Comparison(declared.name, ours.median, theirs.median)


def _as_arrays(result: Any) -> list[HostArray]:
    parts = result if isinstance(result, tuple | list) else [result]
    return [(np.asarray(part) if np.isscalar(part) else to_numpy(part)).astype(np.float64) for part in parts]


def _difference(results: list[HostArray], exact: list[HostArray]) -> str | None:
    shapes, wanted = ([array.shape for array in arrays] for arrays in (results, exact))
    if shapes != wanted:
        return f"gives shapes {shapes} in place of {wanted}"
    for got, expected in zip(results, exact, strict=True):
        finite = np.isfinite(expected)
        if np.isfinite(got[~finite]).any() or not np.isfinite(got[finite]).all():
            return "has NaN or infinities in other places"
        error, size = np.linalg.norm(got[finite] - expected[finite]), np.linalg.norm(expected[finite])
        if error > _TOLERANCE * size:
            return f"is off by {error:.3g} in a norm of {size:.3g}"
    return None
