"""Checks that the ops share. Each names the argument, the requirement and what arrived."""

import numbers
from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from wootz.core.arrays import HostArray
from wootz.core.dtypes import one_of
from wootz.core.spec import Shape, Spec

_FLOAT32_MAX = float(np.finfo(np.float32).max)
_FLOAT32_TINY = float(np.finfo(np.float32).tiny)


def shape(name: str, spec: Spec | None, wanted: Shape, why: str) -> None:
    if spec is not None and spec.shape != wanted:
        raise ValueError(f"{name} needs shape {wanted} to match {why}, got {spec.shape}")


def integer(name: str, value: Any, minimum: int | None = None) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} needs to be an integer, got {value!r}")
    if minimum is not None and int(value) < minimum:
        raise ValueError(f"{name} needs to be at least {minimum}, got {value}")
    return int(value)


def number(name: str, value: Any, minimum: float | None = None) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} needs to be a number, got {value!r}")
    # NumPy would compare in a scalar's own type, in which the limit may be infinite.
    if not abs(value.item() if isinstance(value, np.generic) else cast(float, value)) <= _FLOAT32_MAX:
        raise ValueError(f"{name} needs to be finite in float32, got {value}")
    if minimum is not None and float(value) < minimum:
        raise ValueError(f"{name} needs to be at least {minimum:g}, got {value}")
    return float(value)


def positive(name: str, value: Any) -> float:
    if number(name, value) < _FLOAT32_TINY:
        raise ValueError(f"{name} needs to be above 0 in float32, got {value}")
    return float(value)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} needs to be True or False, got {value!r}")
    return bool(value)


def choice(name: str, value: Any, choices: Sequence[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} needs to be {one_of([repr(c) for c in choices])}, got {value!r}")
    return value


def axis_of(x: Spec, axis: Any) -> int:
    """Returns the axis counted from the end, so that the last is -1."""
    if x.ndim == 0:
        raise ValueError("x needs shape [..., N], got ()")
    if not -x.ndim <= integer("axis", axis) < x.ndim:
        raise ValueError(f"axis needs to be from {-x.ndim} to {x.ndim - 1} for x of shape {x.shape}, got {axis}")
    return int(axis) % x.ndim - x.ndim


def within(name: str, values: HostArray, low: int, high: int, what: str) -> None:
    """Every value lies in `low..high`, both included."""
    if values.size == 0:
        return
    # On a few values, Python is several times faster than two NumPy reductions.
    few = values.ravel().tolist() if values.size <= 32 else (int(values.min()), int(values.max()))
    if min(few) < low or max(few) > high:
        wrong = min(few) if min(few) < low else max(few)
        raise ValueError(f"{name} needs values from {low} to {high}, {what}, got {wrong}")
