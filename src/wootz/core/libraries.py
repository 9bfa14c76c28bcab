"""The array libraries that have a current CUDA stream and a memory pool of their own. Neither is ever imported here."""

import functools
import sys
from abc import ABC, abstractmethod
from typing import Any, NamedTuple

from wootz.core import tensors
from wootz.core.arrays import Array, torch_type
from wootz.core.dtypes import DType


class Stream(NamedTuple):
    handle: int  # 0 is the default stream
    library: "Library | None" = None
    owner: Any = None  # keeps the handle valid


class Library(ABC):
    @abstractmethod
    def is_in_use(self) -> bool: ...

    @abstractmethod
    def stream(self, device: int) -> Stream: ...

    @abstractmethod
    def empty(self, shape: tuple[int, ...], dtype: DType, device: int) -> tuple[Array, int]:
        """Return a new array and its address."""

    @abstractmethod
    def clear(self, array: Array) -> None:
        """Fill one of the library's arrays with zeros."""

    @abstractmethod
    def describe(self, name: str, array: Array) -> tuple[int, int, tuple[int, ...], tuple[int, ...], DType]:
        """Return the device's number, and the address, shape, strides in bytes and type of argument `name`."""

    def alias(self, array: Array) -> Array:
        """Return what keeps the array's memory alive, even if the array is later pointed at other memory."""
        return array


class _Torch(Library):
    def is_in_use(self) -> bool:
        return "torch" in sys.modules and sys.modules["torch"].cuda.is_initialized()

    def stream(self, device: int) -> Stream:
        torch = sys.modules["torch"]
        # The public way builds an object, which takes longer than a launch.
        raw = getattr(torch._C, "_cuda_getCurrentRawStream", None)
        return Stream(raw(device) if raw else torch.cuda.current_stream(device).cuda_stream, self)

    def empty(self, shape: tuple[int, ...], dtype: DType, device: int) -> tuple[Array, int]:
        tensor = sys.modules["torch"].empty(shape, dtype=torch_type(dtype), device=f"cuda:{device}")
        return tensor, tensor.data_ptr()

    def clear(self, array: Array) -> None:
        array.zero_()

    def describe(self, name: str, array: Array) -> tuple[int, int, tuple[int, ...], tuple[int, ...], DType]:
        if tensors.is_wrapper(array):
            raise TypeError(f"{name} needs to be a plain strided tensor, got a {type(array).__name__}")
        tensors.require_unfollowed(name, array)
        _, address, shape, strides, dtype = tensors.locate(name, array)
        return array.get_device(), address, shape, strides, dtype

    def alias(self, array: Array) -> Array:
        return array.detach()


class _CuPy(Library):
    def is_in_use(self) -> bool:
        return "cupy" in sys.modules

    def stream(self, device: int) -> Stream:
        stream = sys.modules["cupy"].cuda.get_current_stream(device)
        return Stream(stream.ptr, self, stream)

    def empty(self, shape: tuple[int, ...], dtype: DType, device: int) -> tuple[Array, int]:
        cupy = sys.modules["cupy"]
        with cupy.cuda.Device(device):
            array = cupy.empty(shape, dtype)
        return array, array.data.ptr

    def clear(self, array: Array) -> None:
        with sys.modules["cupy"].cuda.Device(array.device.id):
            array.fill(0)

    def describe(self, name: str, array: Array) -> tuple[int, int, tuple[int, ...], tuple[int, ...], DType]:
        device = array.device.id if array.size else sys.modules["cupy"].cuda.Device().id  # else it may have none
        return device, array.data.ptr, array.shape, array.strides, array.dtype


TORCH, CUPY = _Torch(), _CuPy()


def current_stream(device: int) -> Stream:
    """Return any stream that the caller has chosen in torch or CuPy, or else the default one."""
    for candidate in (TORCH, CUPY):
        if candidate.is_in_use() and (stream := candidate.stream(device)).handle:
            return stream
    return _DEFAULT


def is_kept_for(array: Array, stream: Stream) -> bool:
    """Ask the array's library not to reuse its memory before the stream's work is done, and tell whether it agrees."""
    if not tensors.is_tensor(array):  # CuPy has no such request, and leaves the order of its own streams to its users
        return stream.library is CUPY and isinstance(array, sys.modules["cupy"].ndarray)
    if stream.handle and stream.library is not TORCH:
        return False
    if (recordable := _recordable_stream(array.get_device(), stream.handle)) is not None:
        array.record_stream(recordable)
    return recordable is not None


@functools.cache
def _recordable_stream(device: int, handle: int) -> Any:
    """Return torch's object for its current stream, or for the default one, if any tensor may be recorded on it."""
    cuda = sys.modules["torch"].cuda
    stream = cuda.current_stream(device) if handle else cuda.default_stream(device)
    is_external = handle and stream.stream_id == handle  # its owner may destroy it before the tensor is freed
    # The other allocators refuse a tensor whose memory is not theirs.
    return None if is_external or cuda.get_allocator_backend() != "native" else stream


_DEFAULT = Stream(0)
