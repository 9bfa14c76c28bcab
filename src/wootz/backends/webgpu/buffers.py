"""Buffers are pooled. The queue runs in order, so one that is freed can be handed out again at once."""

import collections
import itertools
from collections.abc import Callable
from typing import Any

import wgpu

from wootz.backends.sizes import power_of_two
from wootz.core.errors import BackendError
from wootz.core.sizes import round_up

_KEPT = 256 << 20  # bytes of free buffers
_SPACING = 1 << 36  # between made-up addresses, which let an array's views and overlaps be worked out as anywhere
_USAGE = wgpu.BufferUsage.STORAGE | wgpu.BufferUsage.COPY_SRC | wgpu.BufferUsage.COPY_DST


def is_loss(error: Any) -> bool:
    return "device is lost" in error.message


class Memory:
    __slots__ = ("address", "buffer", "pool", "size")

    def __init__(self, pool: "Pool", buffer: Any, address: int, size: int) -> None:
        self.pool, self.buffer, self.address, self.size = pool, buffer, address, size

    def at(self, address: int) -> tuple[Any, int]:
        """Returns the buffer of an address, and the offset in it."""
        return self.buffer, address - self.address

    def __del__(self) -> None:
        self.pool.returned.append(self.address)  # the collector may run at any time, so no more


class Pool:
    def __init__(self, gpu: Any, wait: Callable[[], None]) -> None:
        self._gpu, self._wait, self._addresses = gpu, wait, itertools.count(_SPACING, _SPACING)
        # By address. Held only by an array in a cycle, a buffer would be finalized along with it.
        self._buffers: dict[int, Any] = {}
        self._free: dict[int, list[int]] = collections.defaultdict(list)  # by size
        self._free_bytes = 0
        self.returned: collections.deque[int] = collections.deque()

    def allocate(self, size: int) -> Memory:
        limit = min(self._gpu.limits["max-buffer-size"], _SPACING) // 256 * 256
        if size > limit:
            raise BackendError(
                f"an array needs {size / 2**20:,.0f} MiB, and a buffer on webgpu holds at most {limit >> 20:,}"
            )
        while self.returned:
            address = self.returned.popleft()
            self._free[self._buffers[address].size].append(address)
            self._free_bytes += self._buffers[address].size
        # Sixteen sizes to each doubling waste at most a sixteenth.
        rounded = min(round_up(max(size, 1), max(256, power_of_two(size) // 32)), limit)
        address = self._free[rounded].pop() if self._free[rounded] else 0
        self._free_bytes -= rounded if address else 0
        if self._free_bytes > _KEPT:
            self._release()
        if address:
            return Memory(self, self._buffers[address], address, size)
        try:
            buffer = self._gpu.create_buffer(size=rounded, usage=_USAGE)
        except wgpu.GPUError as error:
            if is_loss(error):
                raise
            if not self._free_bytes:
                raise BackendError(
                    f"webgpu is out of memory for {size / 2**20:,.0f} MiB: {error.message.strip()}"
                ) from None
            self._release()
            return self.allocate(size)
        self._buffers[address := next(self._addresses)] = buffer
        return Memory(self, buffer, address, size)

    def _release(self) -> None:
        """Cached bind groups still name these buffers, so they have to be destroyed and not just dropped."""
        for address in itertools.chain(*self._free.values()):
            self._buffers.pop(address).destroy()
        self._free.clear()
        self._free_bytes = 0
        self._wait()  # their memory is free only once the work queued on them is done
