"""Memory for the default stream comes from the driver's stream-ordered pool: neither taking nor freeing it waits.

Freed blocks are kept by their size, since a program asks for the same sizes again and again, and the driver's pool
costs eight calls a block.
"""

import collections
import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from wootz.backends.cuda.driver import attribute, checked, cu, is_capturing, wait
from wootz.core.errors import BackendError
from wootz.core.libraries import Stream

if TYPE_CHECKING:
    from wootz.backends.cuda.device import CudaDevice

_KEPT = 256 << 20  # bytes of free memory that `trim` does not give back for other libraries to use
_LARGEST_SPARE, _ALL_SPARES = 32 << 20, 128 << 20  # bytes


class Memory:
    __slots__ = ("address", "pool", "size", "streams")

    def __init__(self, pool: "Pool", address: int, size: int) -> None:
        self.pool, self.address, self.size = pool, address, size
        self.streams: dict[int, Stream] = {}  # those besides the default one that have used it

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if self.address and not is_finalizing():
            self.pool.free(self)


class Pool:
    def __init__(self, device: "CudaDevice") -> None:
        self._device, self._process, self._in_use = device, os.getpid(), 0
        self._made: dict[str, Any] = {}
        self._spares: collections.defaultdict[int, list[int]] = collections.defaultdict(list)  # addresses, by size
        self._spare_bytes = 0

    @property
    def _handle(self) -> Any:
        """The pool is made only when it is needed, since that would spoil a capture of torch's."""
        if not self._made:
            self._made.setdefault("handle", self._new_handle())  # if threads race, all use the first
        return self._made["handle"]

    def _new_handle(self) -> Any:
        if not attribute(self._device.number, "MEMORY_POOLS_SUPPORTED"):  # some virtual GPUs have none
            return None
        properties = cu.CUmemPoolProps()
        properties.allocType = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        properties.location.id = self._device.number
        pool = checked(cu.cuMemPoolCreate(properties))
        # Below this size, which counts live arrays too, a wait does not unmap what the next call would map again.
        threshold = cu.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
        checked(cu.cuMemPoolSetAttribute(pool, threshold, cu.cuuint64_t(2**64 - 1)))
        return pool

    def allocate(self, size: int) -> Memory:
        if not size:
            return Memory(self, 0, 0)
        if spares := self._spares.get(size):
            with contextlib.suppress(IndexError):  # another thread has taken the last
                memory = Memory(self, spares.pop(), size)
                self._spare_bytes -= size
                return memory
        with self._device:
            if self._spare_bytes > _ALL_SPARES - _LARGEST_SPARE:  # they are of sizes that have gone out of use
                self._release_spares()
            returned = self._take(size)
            if returned[0] == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY:  # frees may be pending, or the pool in pieces
                self._release_spares()
                checked(cu.cuStreamSynchronize(0))
                self.trim(0)
                returned = self._take(size)
            if returned[0] == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
                free, total = (amount >> 20 for amount in checked(cu.cuMemGetInfo()))
                needs = f"an array needs {size / 2**20:,.0f} MiB, and {free:,} of {total:,} are free"
                raise BackendError(f"{self._device.name} is out of memory: {needs}")
        memory = Memory(self, int(checked(returned)), size)
        self._in_use += size
        return memory

    def _take(self, size: int) -> Any:
        size = min(size, 2**62)
        return cu.cuMemAlloc(size) if self._handle is None else cu.cuMemAllocFromPoolAsync(size, self._handle, 0)

    def trim(self, kept: int = _KEPT) -> None:
        if self._made.get("handle") is not None:
            checked(cu.cuMemPoolTrimTo(self._handle, max(0, self._in_use - self._spare_bytes) + kept))

    def free(self, memory: Memory) -> None:
        if os.getpid() != self._process:  # a forked child has no context
            return
        if not memory.streams and memory.size <= min(_LARGEST_SPARE, _ALL_SPARES - self._spare_bytes):
            self._spare_bytes += memory.size
            return self._spares[memory.size].append(memory.address)
        # The collector may call this at any time: after a fault, which the next op reports, or during a capture.
        with contextlib.suppress(BackendError), self._device, _beside_any_capture():
            for stream in memory.streams:
                if not is_capturing(stream):
                    wait(0, stream)
            self._release(memory.address, memory.size)

    def _release(self, address: int, size: int) -> None:
        self._in_use -= size
        checked(cu.cuMemFree(address) if self._handle is None else cu.cuMemFreeAsync(address, 0))

    def _release_spares(self) -> None:
        spares, self._spares, self._spare_bytes = self._spares, collections.defaultdict(list), 0
        for size, addresses in list(spares.items()):
            with contextlib.suppress(IndexError):  # none is left
                while True:
                    self._release(addresses.pop(), size)


@contextlib.contextmanager
def _beside_any_capture() -> Iterator[None]:
    """Lets the block free memory, which the driver otherwise refuses while any stream captures."""
    mode = checked(cu.cuThreadExchangeStreamCaptureMode(cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED))
    try:
        yield
    finally:
        cu.cuThreadExchangeStreamCaptureMode(mode)
