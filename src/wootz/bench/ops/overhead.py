"""Times eager calls too small to do any work, on torch tensors beside NumPy arrays."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

import wootz as wz
from wootz.bench import peers
from wootz.bench.results import OURS, Measurement
from wootz.bench.timing import Contender, Timer
from wootz.core.arrays import HostArray, to_torch
from wootz.core.dtypes import bfloat16, float32

GROUP, ON_ARRAYS = "calls on torch tensors", "on NumPy arrays"


def _calls() -> Iterator[tuple[Callable[..., Any], list[Any]]]:
    """They take from two tensors to seven, counting their results."""

    def ones(*shape: int) -> HostArray:
        return np.ones(shape, bfloat16)

    yield wz.linear, [ones(1, 64), wz.pack(ones(64, 64))]
    yield wz.rms_norm, [ones(1, 64), ones(64)]
    yield wz.attention, [ones(1, 1, 2, 16), ones(1, 4, 2, 16), ones(1, 4, 2, 16)]
    yield wz.add_rms_norm, [ones(1, 64), ones(1, 64), ones(64)]
    heads, gates = [ones(1, 2, 16) for _ in range(3)], [-ones(1, 2), ones(1, 2)]
    yield wz.gated_delta_rule, [*heads, *gates, np.zeros((1, 2, 16, 16), float32)]


def measure(timer: Timer) -> Iterator[Measurement]:
    for op, arrays in _calls():
        measurement = Measurement(GROUP, op.__name__, type="bfloat16")
        if not peers.is_installed(peers.TORCH):
            yield replace(measurement, missing={OURS: "needs torch"})
            continue
        tensors = [to_torch(x).clone() if isinstance(x, np.ndarray) else x for x in arrays]
        calls = {OURS: functools.partial(op, *tensors), ON_ARRAYS: functools.partial(op, *arrays)}
        for call in calls.values():
            call()
        yield replace(measurement, times=timer.race({name: Contender(call) for name, call in calls.items()}))


def extra_microseconds(measurement: Measurement) -> float | None:
    times = measurement.times
    return 1e6 * (times[OURS].median - times[ON_ARRAYS].median) if times else None
