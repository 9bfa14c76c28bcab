"""Where data lives, and how many threads work on it."""

import operator
from collections.abc import Sequence
from typing import Any

from wootz.backends.cpu import threads
from wootz.core import arrays, tensors
from wootz.core.arrays import Array, HostArray
from wootz.core.device import HOST, Device, DeviceArray, open_device
from wootz.core.dtypes import FLOATS, INDICES, as_dtype, boolean, int8
from wootz.core.errors import prefixed
from wootz.core.exchange import AnyArray, as_array, kept, on_host
from wootz.core.weight import Packed
from wootz.dispatch.choice import BACKENDS
from wootz.dispatch.state import refuse_in_capture
from wootz.dispatch.transfer import moved


def zeros(shape: int | Sequence[int], dtype: Any, device: str = "cpu") -> Array:
    """Return an array of zeros on `device`: on "cpu" a NumPy array, else a DeviceArray."""
    with prefixed("zeros"):
        try:
            sizes = tuple(map(operator.index, shape if isinstance(shape, Sequence) else (shape,)))
        except TypeError:
            raise TypeError(f"shape needs to hold integers, got {shape!r}") from None
        if any(size < 0 for size in sizes):
            raise ValueError(f"shape needs sizes of at least 0, got {sizes}")
        return (named(device) or arrays).zeros(sizes, as_dtype("dtype", dtype, (*FLOATS, *INDICES, boolean, int8)))


def to_device(array_or_weight: Any, device: str) -> Any:
    """Return the array or Weight on `device`, without a copy if it is there already.

    An array becomes a NumPy array on "cpu", else a DeviceArray. The source may change once this returns.
    """
    refuse_in_capture("to_device")
    with prefixed("to_device"):
        target = named(device)
        if isinstance(array_or_weight, Packed):
            return moved(array_or_weight, target)
        array = _lasting(array_or_weight) if target is None else as_array("array", array_or_weight)
        if target is not None and (array.dtype.hasobject or array.dtype.itemsize not in (1, 2, 4, 8)):
            raise TypeError(f"array needs to hold numbers of at most 64 bits, got {array.dtype}")
        if isinstance(array, DeviceArray) and array._library and array._device is target:
            return kept(array)[...]  # a view, which does not pass the array's library on to results
        return moved(array, target)


def to_numpy(array: Array) -> HostArray:
    """Return the array's values in NumPy: a view of host memory, or a copy once the device's stream has them."""
    refuse_in_capture("to_numpy")
    with prefixed("to_numpy"):
        return on_host(_lasting(array))


def _lasting(value: Array) -> AnyArray:
    """Return a view that the caller may keep. As after `Tensor.numpy`, torch then refuses to resize a host tensor."""
    view = as_array("array", value)
    return tensors.lasting_view("array", value) if tensors.is_tensor(value) and value.is_cpu else view


def synchronize() -> None:
    """Wait for all work on the devices in use. Host backends queue none: their calls return when they are done."""
    for backend in list(BACKENDS.values()):
        backend.synchronize()


def set_num_threads(n: int) -> None:
    """Set how many threads the `cpu` backend uses, the caller's included. No result depends on it."""
    threads.set_count(n)


def get_num_threads() -> int:
    """Return the thread count of `cpu`: by default WOOTZ_NUM_THREADS, else what affinity and any quota allow."""
    return threads.count()


def named(device: object) -> Device | None:
    """Return the device of this name, or None for the host."""
    if not isinstance(device, str):
        raise TypeError(f"device needs to be a string, got {device!r}")
    return None if device == HOST else open_device(device)
