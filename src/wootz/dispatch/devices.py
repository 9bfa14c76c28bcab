"""Where data lives, and how many threads work on it."""

import operator
from collections.abc import Sequence
from typing import Any

from wootz.backends.cpu import threads
from wootz.core import arrays
from wootz.core.arrays import Array, HostArray
from wootz.core.dtypes import FLOATS, INDICES, as_dtype, boolean
from wootz.core.errors import UnsupportedError
from wootz.core.weight import Packed
from wootz.dispatch.state import refuse_in_capture


def zeros(shape: int | Sequence[int], dtype: Any, device: str = "cpu") -> Array:
    """An array of zeros on `device`: on "cpu", a NumPy array."""
    require_device("zeros", device)
    try:
        sizes = tuple(map(operator.index, shape if isinstance(shape, Sequence) else (shape,)))
    except TypeError:
        raise TypeError(f"zeros: shape needs to hold integers, got {shape!r}") from None
    if any(size < 0 for size in sizes):
        raise ValueError(f"zeros: shape needs sizes of at least 0, got {sizes}")
    return arrays.zeros(sizes, as_dtype("zeros: dtype", dtype, (*FLOATS, *INDICES, boolean)))


def to_device(array_or_weight: Any, device: str) -> Any:
    """The array or Weight on `device`, without a copy if it is there already: on "cpu", a NumPy array."""
    refuse_in_capture("to_device")
    require_device("to_device", device)
    if isinstance(array_or_weight, Packed):
        return array_or_weight
    return arrays.as_numpy("to_device: array", array_or_weight)


def to_numpy(array: Array) -> HostArray:
    """The array's values in NumPy, without a copy if they are in host memory."""
    refuse_in_capture("to_numpy")
    return arrays.as_numpy("to_numpy: array", array)


def synchronize() -> None:
    """Wait for all queued work. Host backends queue none: their calls return when they are done."""


def set_num_threads(n: int) -> None:
    """Set how many threads the `cpu` backend uses, the caller's included. No result depends on it."""
    threads.set_count(n)


def get_num_threads() -> int:
    """By default WOOTZ_NUM_THREADS, else the cores that affinity and the container's quota allow."""
    return threads.count()


def require_device(context: str, device: object) -> None:
    if not isinstance(device, str):
        raise TypeError(f"{context}: device needs to be a string, got {device!r}")
    if device != "cpu":
        raise UnsupportedError(f"{context}: no backend runs on device {device!r} (there is: cpu)")
