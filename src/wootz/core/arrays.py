"""Exchange with the caller's array library: inside wootz, host data is a NumPy view."""

import ctypes
import functools
import importlib
import math
import mmap
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from wootz.core import dlpack, tensors
from wootz.core.dtypes import DType, bfloat16
from wootz.core.errors import UnsupportedError
from wootz.core.tensors import is_tensor as is_tensor

Array = Any  # an array of any library
HostArray = np.ndarray[Any, DType]

ALIGNMENT = 64  # a cache line: no vector straddles two, and JAX shares only such memory
DATA_FIELD = object.__basicsize__  # NumPy's ABI puts the data pointer right after the object header
_WORTH_ALIGNING, _WORTH_MAPPING = 64 << 10, 128 << 10
_word_at = ctypes.c_size_t.from_address


def address(array: HostArray) -> int:
    """Return where the first element lies, several times faster than `array.ctypes.data`."""
    return _word_at(id(array) + DATA_FIELD).value


def allocator(shape: tuple[int, ...], dtype: DType, aligned: bool = True) -> Callable[[], HostArray]:
    """Return a function that makes new arrays of this shape, not initialized. Large ones are always aligned."""
    size = math.prod(shape) * dtype.itemsize + ALIGNMENT
    if size < _WORTH_ALIGNING and not aligned:
        return functools.partial(np.empty, shape, dtype)
    new, view, byte = np.empty, np.ndarray, np.dtype(np.uint8)

    def allocate() -> HostArray:
        buffer = new(size, byte)
        return view(shape, dtype, buffer, -_word_at(id(buffer) + DATA_FIELD).value % ALIGNMENT)

    return allocate


def empty(shape: tuple[int, ...], dtype: DType) -> HostArray:
    return allocator(shape, dtype)()


def zeros(shape: tuple[int, ...], dtype: DType) -> HostArray:
    """Return aligned zeros, which take no memory until they are written."""
    size = math.prod(shape) * dtype.itemsize
    if size >= _WORTH_MAPPING:  # `calloc` would clear, and so occupy, memory that it uses again
        try:
            # `frombuffer` locks the mapping against being closed, so a graph need not watch it.
            return np.ndarray(shape, dtype, np.frombuffer(mmap.mmap(-1, size, access=mmap.ACCESS_COPY), np.uint8))
        except (OSError, OverflowError):
            raise MemoryError(f"shape {shape} needs {size >> 20:,} MiB, which the system refuses") from None
    buffer = np.zeros(size + ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, buffer, -address(buffer) % ALIGNMENT)


def as_numpy(name: str, value: Array) -> HostArray:
    """Return a NumPy view of argument `name`. That of a tensor is only borrowed: see `tensors.borrow`."""
    if is_tensor(value):
        if not value.is_cpu:
            raise UnsupportedError(f"{name} is on {value.device}, which cannot be used here")
        tensors.require_unfollowed(name, value)
        return tensors.lasting_view(name, value) if tensors.is_wrapper(value) else tensors.borrow(name, value)
    if isinstance(value, np.ma.MaskedArray):
        raise TypeError(f"{name} needs to be a plain array, got a masked one")
    if isinstance(value, np.ndarray | np.generic):
        return np.asarray(value)
    if not hasattr(value, "__dlpack__"):
        raise TypeError(f"{name} needs to be an array, got {type(value).__name__}")
    if dlpack.is_on_metal(value) and isinstance(value, getattr(mlx := sys.modules.get("mlx.core"), "array", ())):
        return _from_mlx(value, mlx)
    if not dlpack.is_on_host(value):
        raise UnsupportedError(f"{name} is on a device that cannot be used here")
    return dlpack.to_numpy(value)


def like(model: Array, array: HostArray) -> Array:
    """Return a view of `array` in the library that `model` comes from."""
    if is_tensor(model):
        return to_torch(array)
    if isinstance(model, np.ndarray | np.generic) or not hasattr(model, "__array_namespace__"):
        return array
    return model.__array_namespace__().from_dlpack(dlpack.exportable(array))


def to_torch(array: HostArray) -> Array:
    torch = sys.modules.get("torch") or importlib.import_module("torch")  # an import statement is slower
    if array.dtype.type is bfloat16.type:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


@functools.cache
def torch_type(dtype: DType) -> Any:
    import torch

    return getattr(torch, dtype.name)


def _from_mlx(array: Array, mlx: Any) -> HostArray:
    """On a Mac, DLPack may give the handle of a Metal buffer. The buffer protocol gives the memory that it shares."""
    if array.dtype == mlx.bfloat16:
        return np.asarray(memoryview(array.view(mlx.uint16))).view(bfloat16)
    return np.asarray(memoryview(array))
