"""The model of float32 arithmetic behind every bound, and the interval that it yields."""

from dataclasses import dataclass
from typing import Any, Self

import ml_dtypes
import numpy as np

from wootz.core.arrays import HostArray
from wootz.core.dtypes import DType, float32, float64

U = 2.0**-24  # the relative error of one float32 rounding
ELEMENTARY = 8 * U  # of exp, log, tanh, erf and a reciprocal root: 4 units in the last place
EXP_FLOOR = 2.0**-125  # below this, exp may give 0 or stop falling
LARGEST_WHOLE = 2.0**24  # float32 holds every integer up to here


@dataclass(frozen=True)
class Bound:
    """For each element of an output, what a right kernel may hold just before its last rounding.

    Where `low` is NaN, a NaN or infinity among the inputs leaves the value open: it only has to be
    non-finite if `exact` is.
    """

    exact: HostArray
    low: HostArray
    high: HostArray
    bitwise: bool = False  # NaN has to stay NaN, and zero has to keep its sign

    @classmethod
    def around(cls, exact: HostArray, error: Any) -> Self:
        error = np.where(np.isfinite(error), error, np.nan)
        return cls(exact, exact - error, exact + error)

    @classmethod
    def exactly(cls, exact: HostArray) -> Self:
        return cls(exact, exact, exact, bitwise=True)

    def moved_to(self, exact: HostArray) -> "Bound":
        """Returns a bound as wide as this one, around other values."""
        return Bound.around(exact, (self.high - self.low) / 2)


def roundings(count: Any) -> Any:
    """Returns the relative error that `count` roundings in a row can add up to."""
    return np.expm1(count * U)


def exp_error(argument: HostArray) -> HostArray:
    """Returns the relative error of `exp(a - b)`: the difference and its product with log2(e) are rounded too."""
    return ELEMENTARY + 3 * U * np.minimum(np.abs(argument), 128)


def is_whole(values: HostArray) -> bool:
    """Tells whether all values are integers. A glance at the first few settles it for most arrays."""
    return all(bool((part == np.rint(part)).all()) for part in (values.flat[:16], values))


def stored(values: HostArray, dtype: DType) -> HostArray:
    """Float64 values as `dtype` would hold them. It keeps their order, so intervals stay intervals."""
    return np.asarray(values if dtype == float64 else np.asarray(values, float32), dtype)


def last_place(values: HostArray, dtype: DType) -> HostArray:
    """Returns the spacing of `dtype` at each value."""
    info = ml_dtypes.finfo(dtype)
    _, exponents = np.frexp(np.maximum(np.abs(values), float(info.smallest_normal)))
    return np.ldexp(float(info.eps), exponents - 1)
