"""Bounds for WebGPU, whose standard lets a float32 operation take or give zero for a subnormal."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from wootz.core.dtypes import STORAGE
from wootz.ops.formulas import wide
from wootz.testing.bounds import Bound
from wootz.testing.problem import SMALLEST_NORMAL, Problem


def bounds(bounds_of: Callable[[Problem], list[Bound]], problem: Problem) -> list[Bound]:
    """Allows all between the results of the inputs as they are and as flushed, where any underflow may be total."""
    coarse = replace(problem, tiny=SMALLEST_NORMAL)
    flushed = coarse.but(**{name: _flushed(value) for name, value in problem.arguments.items()})
    return list(map(_hull, bounds_of(coarse), bounds_of(flushed)))


def _is_subnormal(values: Any) -> Any:
    return (np.abs(values) < SMALLEST_NORMAL) & (values != 0)


def _flushed(value: Any) -> Any:
    if not isinstance(value, np.ndarray) or value.dtype not in STORAGE:
        return value
    return np.where(_is_subnormal(wide(value)), np.zeros((), value.dtype), value)


def _hull(own: Bound, flushed: Bound) -> Bound:
    if own.exact.dtype.kind == "i":
        return own
    low, high = np.minimum(own.low, flushed.low), np.maximum(own.high, flushed.high)
    low, high = (
        np.where(_is_subnormal(low), np.minimum(low, 0), low),
        np.where(_is_subnormal(high), np.maximum(high, 0), high),
    )
    return Bound(own.exact, low, high)
