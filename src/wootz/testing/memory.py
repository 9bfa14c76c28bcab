"""Guarded memory for one run of a kernel, and the search for writes that it should not have made."""

import mmap
import sys
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from wootz.core import arrays
from wootz.core.arrays import ALIGNMENT, HostArray
from wootz.core.device import Device, DeviceArray
from wootz.core.dtypes import DType
from wootz.core.errors import BackendError
from wootz.core.exchange import on_host
from wootz.core.sizes import round_up
from wootz.core.spec import Shape
from wootz.testing.layouts import FAR, Layout

# Bytes that fill guards and outputs: NaN in every float type, and a huge value in every type.
POISONS = (0xFF, 0x7B)
_GUARD_ROWS, _MIN_GUARD, _MAX_GUARD = 16, 1024, 65536
_NO_RESERVE = 0x4000  # Linux's MAP_NORESERVE, which Python names only from 3.13


class Unavailable(Exception):
    """This machine or array library cannot set a case up."""


class _View(NamedTuple):
    shape: Shape
    dtype: DType
    offset: int
    strides: Shape

    def of(self, memory: HostArray) -> HostArray:
        return np.ndarray(self.shape, self.dtype, memory, self.offset, self.strides)


@dataclass(eq=False)
class _Buffer:
    """Poisoned memory with room for an array and a guard on either side."""

    memory: HostArray
    start: int  # of the array
    watched: list[slice]
    is_sparse: bool = False
    views: dict[str, _View] = field(default_factory=dict)

    def describe(self, byte: int) -> str:
        """Says what a change to this byte means."""
        for name, view in self.views.items():
            if np.shares_memory(view.of(self.memory), self.memory[byte : byte + 1]):
                return f"the input {name} was changed"
        name, view = next(iter(self.views.items()))
        offset = (byte - view.offset) // view.dtype.itemsize
        return f"wrote outside {name}, at offset {offset} from its first element"


def _compact(shape: Shape, strides: Shape) -> _Buffer:
    reach = max((size * abs(stride) for size, stride in zip(shape, strides, strict=True)), default=0)
    guard = round_up(min(max(_GUARD_ROWS * max(map(abs, strides), default=0), _MIN_GUARD), _MAX_GUARD), ALIGNMENT)
    size = 2 * guard + round_up(reach, ALIGNMENT)
    return _Buffer(arrays.empty((size,), np.dtype(np.uint8)), guard, [np.s_[0:size]])


def _sparse(shape: Shape, strides: Shape) -> _Buffer:
    """Holds rows that lie far apart. Only the pages around them are touched, so only those take memory."""
    start = 2 * strides[0]  # an offset that wraps to -2^31 elements reads zeros, and doesn't crash
    size = start + shape[0] * strides[0]
    if sys.platform == "win32":
        raise Unavailable("Windows does not map memory lazily")
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | (_NO_RESERVE if sys.platform == "linux" else 0)
    try:
        memory = np.frombuffer(mmap.mmap(-1, size, flags), np.uint8)
    except OSError as error:
        raise Unavailable(f"cannot map {size >> 30} GiB of address space: {error}") from None
    watched = [np.s_[row - _MAX_GUARD : row + _MAX_GUARD] for row in range(start, size, strides[0])]
    return _Buffer(memory, start, watched, is_sparse=True)


class Arena:
    """The arrays of one call. Around inputs lies one poison, in and around outputs the other."""

    def __init__(self, swap_poisons: bool) -> None:
        # Were they equal, a kernel that copies one element too many would leave no trace.
        self._input_poison, self._output_poison = POISONS[::-1] if swap_poisons else POISONS
        self._buffers: dict[str, _Buffer] = {}
        self._home: dict[str, _Buffer] = {}
        self._before: list[tuple[_Buffer, slice, HostArray]] = []
        self._copies: dict[_Buffer, Any] = {}  # as torch tensors, which may be on a device
        self._mirrors: dict[_Buffer, DeviceArray] = {}

    def place(self, name: str, shape: Shape, dtype: DType, layout: Layout, values: HostArray | None) -> HostArray:
        """Puts an array in guarded memory: with `values`, or poisoned."""
        strides = tuple(stride * dtype.itemsize for stride in layout.strides(shape))
        if (key := layout.buffer or name) not in self._buffers:
            new = self._buffers[key] = (_sparse if layout is FAR else _compact)(shape, strides)
            for part in new.watched:
                new.memory[part] = self._output_poison if values is None else self._input_poison
        buffer = self._home[name] = self._buffers[key]
        backward = sum(max(size - 1, 0) * -step for size, step in zip(shape, strides, strict=True) if step < 0)
        offset = buffer.start + backward + layout.skip * dtype.itemsize + layout.skip_bytes
        buffer.views[name] = _View(shape, dtype, offset, strides)
        array = self.array(name)
        if values is not None:
            array[...] = values
        array.flags.writeable = layout.writable
        return array

    def array(self, name: str) -> HostArray:
        return self._home[name].views[name].of(self._home[name].memory)

    def tensor(self, name: str, device: str) -> Any:
        """Returns the array as a torch tensor on `device`, guards and all. Call after `seal`."""
        buffer = self._home[name]
        shape, dtype, offset, strides = buffer.views[name]
        if offset % dtype.itemsize or min(strides, default=0) < 0:
            raise Unavailable("torch has no reversed or unaligned tensors")
        if device != "cpu" and buffer.is_sparse:
            raise Unavailable(f"{device} has no lazily mapped memory")
        if buffer not in self._copies:
            self._copies[buffer] = arrays.to_torch(buffer.memory).to(device)
        flat = self._copies[buffer].view(arrays.torch_type(dtype))
        return flat.as_strided(shape, [step // dtype.itemsize for step in strides], offset // dtype.itemsize)

    def on_device(self, name: str, device: Device) -> DeviceArray:
        """Returns the array in a copy of its buffer on `device`. Call after `seal`."""
        buffer = self._home[name]
        if buffer not in self._mirrors:
            try:
                self._mirrors[buffer] = mirror = device.empty(buffer.memory.shape, buffer.memory.dtype)
            except BackendError as error:
                if buffer.is_sparse:
                    raise Unavailable(str(error)) from None
                raise
            for part in buffer.watched:
                device.upload(buffer.memory[part], mirror[part])
        shape, dtype, offset, strides = buffer.views[name]
        return self._mirrors[buffer]._view(shape, strides, dtype, offset)

    def seal(self, written: Collection[str]) -> None:
        """Remember every byte outside the arrays in `written`, just before the kernel runs."""
        contents = {name: self.array(name).copy() for name in written}
        _wipe(self.array(name) for name in written)
        watched = ((buffer, part) for buffer in self._buffers.values() for part in buffer.watched)
        self._before = [(buffer, part, buffer.memory[part].copy()) for buffer, part in watched]
        for name, content in contents.items():
            self.array(name)[...] = content

    def fetch(self) -> None:
        """Bring back what a kernel did on a device."""
        for buffer, copy in self._copies.items():
            if not copy.is_cpu:
                buffer.memory[:] = copy.cpu().numpy()
        for buffer, mirror in self._mirrors.items():
            for part in buffer.watched:
                buffer.memory[part] = on_host(mirror[part])

    def stray_write(self, written: Collection[str]) -> str | None:
        """Finds the first change to anything but the arrays in `written`. Wipes those, so copy them first."""
        _wipe(self.array(name) for name in written)
        for buffer, part, before in self._before:
            after = buffer.memory[part]
            if not np.array_equal(after.view(np.uint64), before.view(np.uint64)):
                return buffer.describe(part.start + int((after != before).argmax()))
        return None


def poisoned(output: HostArray, swap_poisons: bool) -> HostArray:
    """Tells which elements still hold what an Arena filled them with."""
    poison = np.full(output.itemsize, POISONS[not swap_poisons], np.uint8).view(f"u{output.itemsize}")
    return output.view(poison.dtype) == poison[0]


def _wipe(outputs: Iterable[HostArray]) -> None:
    for output in outputs:
        output[...] = 0
