"""Memory outside the host: a Device, and the arrays on it."""

import math
import operator
import re
import types
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np

from wootz.core import dlpack
from wootz.core.arrays import HostArray, address
from wootz.core.dtypes import DType
from wootz.core.errors import UnsupportedError
from wootz.core.libraries import Library
from wootz.core.quantized import Quantized

HOST = "cpu"
# By kind of device, a function that gives the one with some number, or raises UnsupportedError.
OPENERS: dict[str, Callable[[int], "Device"]] = {}


class Device(ABC):
    """Work is queued on the caller's current stream. Only `upload`, `download` and `synchronize` wait."""

    name: str  # such as "cuda:0"
    number: int
    dlpack_type: int

    @abstractmethod
    def empty(self, shape: tuple[int, ...], dtype: DType, library: Library | None = None) -> "DeviceArray":
        """Return a dense array. With a `library`, its `_owner` is the same array in that library."""

    @abstractmethod
    def zeros(self, shape: tuple[int, ...], dtype: DType) -> "DeviceArray": ...

    @abstractmethod
    def upload(self, values: HostArray, out: "DeviceArray") -> None:
        """Copy the values into a dense array of the same shape and type."""

    @abstractmethod
    def download(self, array: "DeviceArray") -> HostArray: ...

    @abstractmethod
    def copy(self, array: "DeviceArray", out: "DeviceArray") -> None:
        """Copy as the op does, and any other type bit for bit."""

    @abstractmethod
    def copy_bytes(self, array: "DeviceArray", out: "DeviceArray") -> None:
        """Run the driver's own copy between two dense arrays, which a benchmark measures kernels against."""

    @abstractmethod
    def pack(self, matrix: "HostArray | DeviceArray | Quantized") -> tuple[Any, "DeviceArray"]:
        """Return the layout and the bytes of a Weight."""

    @abstractmethod
    def synchronize(self) -> None: ...

    def dlpack_stream(self) -> int | None:
        """Return the current stream, as DLPack numbers it."""
        return None

    def hand_over(self, array: "DeviceArray", dlpack_stream: int | None) -> None:
        """Have that stream wait for the work queued so far."""
        raise BufferError(f"no other library can share an array on {self.name}: use wootz.to_numpy")

    def holding(self, values: HostArray) -> "DeviceArray":
        array = self.empty(values.shape, values.dtype)
        self.upload(values, array)
        return array


def open_device(name: str) -> Device:
    """Return the device "kind" or "kind:number"."""
    match = re.fullmatch(r"([a-z]+)(?::([0-9]{1,6}))?", name)
    if match is None or match[1] not in OPENERS:
        raise UnsupportedError(f"no backend runs on device {name!r} (there are: {', '.join([HOST, *OPENERS])})")
    return OPENERS[match[1]](int(match[2] or 0))


def kind_of(device: str) -> str:
    return device.partition(":")[0]


class _Ghost(np.ndarray[Any, DType]):
    """A ghost has a device array's addresses, so that NumPy can work out views and overlaps. It must never be read."""

    def __repr__(self) -> str:
        return "<addresses of a DeviceArray>"

    __str__ = __repr__


class DeviceArray:
    """A DeviceArray lies in a GPU's memory, and is made by `zeros`, `to_device` or an op. `to_numpy` gives its values.

    Slicing, `reshape` and `transpose` give views. On CUDA, other libraries take it through DLPack.
    """

    __slots__ = ("__weakref__", "_address", "_device", "_library", "_owner", "_writable", "dtype", "shape", "strides")
    __module__ = "wootz"

    def __init__(
        self,
        device: Device,
        address: int,
        shape: tuple[int, ...],
        strides: tuple[int, ...],
        dtype: DType,
        owner: Any,
        library: Library | None = None,
        writable: bool = True,
    ) -> None:
        self.shape, self.strides, self.dtype = shape, strides, dtype
        self._device, self._address, self._writable = device, address, writable
        self._owner, self._library = owner, library  # what keeps the memory alive; whose array this stands for

    @property
    def device(self) -> str:
        return self._device.name

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self.size * self.itemsize

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a DeviceArray without axes has no length")
        return self.shape[0]

    def __getitem__(self, index: Any) -> "DeviceArray":
        parts = [_basic(part) for part in (index if isinstance(index, tuple) else (index,))]
        # With an ellipsis, NumPy gives a view even of a single element, and so reads nothing.
        return self._like(self._ghost()[(*parts, ...) if ... not in parts else tuple(parts)])

    def reshape(self, *shape: Any) -> "DeviceArray":
        """Return a view with another shape, or raise a ValueError if that would need a copy."""
        return self._like(self._ghost().reshape(*shape, copy=False))

    def transpose(self, *axes: Any) -> "DeviceArray":
        return self._like(self._ghost().transpose(*axes))

    def __repr__(self) -> str:
        return f"DeviceArray(shape={self.shape}, dtype={self.dtype}, device={self.device!r})"

    def __array__(self, *_: Any, **__: Any) -> HostArray:
        raise TypeError(f"a DeviceArray stays on {self.device} until wootz.to_numpy is called")

    def __reduce__(self) -> Any:
        raise TypeError("a DeviceArray cannot be copied or pickled: use wootz.to_numpy, or wootz.copy for a copy")

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._device.dlpack_type, self._device.number

    def __dlpack__(
        self, *, stream: int | None = None, max_version: Any = None, dl_device: Any = None, copy: bool | None = None
    ) -> Any:
        if copy or (dl_device is not None and tuple(dl_device) != self.__dlpack_device__()):
            raise BufferError(f"a DeviceArray is only shared, and only on {self.device}")
        self._device.hand_over(self, stream)
        return dlpack.exportable(self._ghost(), self.__dlpack_device__()).__dlpack__(max_version=max_version)

    def _ghost(self) -> HostArray:
        interface = {
            "version": 3,
            "data": (self._address or 16, not self._writable),  # an empty array may be at 0, which NumPy refuses
            "shape": self.shape,
            "strides": self.strides,
            "typestr": f"|V{self.itemsize}",
        }
        holder = types.SimpleNamespace(__array_interface__=interface, owner=self._owner)
        return np.asarray(holder).view(self.dtype, _Ghost)

    def _like(self, ghost: HostArray) -> "DeviceArray":
        return self._view(ghost.shape, ghost.strides, self.dtype, address(ghost) - self._address)

    def _view(self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: DType, offset: int = 0) -> "DeviceArray":
        """Return any view of the same memory. Nothing checks that it stays inside."""
        return DeviceArray(
            self._device, self._address + offset, shape, strides, dtype, self._owner, None, self._writable
        )


def _basic(part: Any) -> Any:
    if part is None or part is ... or isinstance(part, slice):
        return part
    if isinstance(part, bool) or not isinstance(part, int | np.integer):
        raise TypeError(f"a DeviceArray takes integers, slices, None and ... as indices, got {type(part).__name__}")
    return operator.index(part)


def share_memory(a: DeviceArray, b: DeviceArray) -> bool:
    return np.shares_memory(a._ghost(), b._ghost())


def from_dlpack(array: Any) -> DeviceArray:
    """Return a view of another library's CUDA array. Its pending work is ordered before the current stream's."""
    device = OPENERS["cuda"](array.__dlpack_device__()[1])
    ghost = dlpack.to_numpy(array, stream=device.dlpack_stream()).view(_Ghost)
    return DeviceArray(
        device, address(ghost), ghost.shape, ghost.strides, ghost.dtype, ghost, None, ghost.flags.writeable
    )
