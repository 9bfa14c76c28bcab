"""Memory for the default stream, from the driver's stream-ordered pool: neither taking nor freeing it waits."""

import contextlib
import os
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING

from wootz.backends.cuda.driver import attribute, checked, cu, is_capturing
from wootz.core.errors import BackendError
from wootz.core.libraries import Stream

if TYPE_CHECKING:
    from wootz.backends.cuda.device import CudaDevice

_KEPT = 256 << 20  # bytes of free memory that the pool does not give back for other libraries to use


class Memory:
    __slots__ = ("address", "pool", "streams")

    def __init__(self, pool: "Pool", address: int) -> None:
        self.pool, self.address = pool, address
        self.streams: dict[int, Stream] = {}  # those besides the default one that have used it

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if self.address and not is_finalizing():
            self.pool.free(self)


class Pool:
    def __init__(self, device: "CudaDevice") -> None:
        self._device, self._process, self._handle = device, os.getpid(), None
        if attribute(device.number, "MEMORY_POOLS_SUPPORTED"):  # some virtual GPUs have none
            properties = cu.CUmemPoolProps()
            properties.allocType = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
            properties.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
            properties.location.id = device.number
            threshold = cu.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
            with device:
                self._handle = checked(cu.cuMemPoolCreate(properties))
                checked(cu.cuMemPoolSetAttribute(self._handle, threshold, cu.cuuint64_t(_KEPT)))

    def allocate(self, size: int) -> Memory:
        if not size:
            return Memory(self, 0)
        asked = min(size, 2**62)
        with self._device:
            returned = (
                cu.cuMemAlloc(asked) if self._handle is None else cu.cuMemAllocFromPoolAsync(asked, self._handle, 0)
            )
            if returned[0] == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
                free, total = (amount >> 20 for amount in checked(cu.cuMemGetInfo()))
                needs = f"an array needs {size / 2**20:,.0f} MiB, and {free:,} of {total:,} are free"
                raise BackendError(f"{self._device.name} is out of memory: {needs}")
        return Memory(self, int(checked(returned)))

    def free(self, memory: Memory) -> None:
        if os.getpid() != self._process:  # a forked child has no context
            return
        # The collector may call this at any time: after a fault, which the next op reports, or during a capture.
        with contextlib.suppress(BackendError), self._device:
            relaxed = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
            mode = checked(cu.cuThreadExchangeStreamCaptureMode(relaxed))
            try:
                for stream in memory.streams:
                    if not is_capturing(stream):
                        wait(0, stream)
                checked(cu.cuMemFree(memory.address) if self._handle is None else cu.cuMemFreeAsync(memory.address, 0))
            finally:
                cu.cuThreadExchangeStreamCaptureMode(mode)


def wait(waiting: int, awaited: int) -> None:
    """Order one stream's later work after another's earlier work. The host goes on."""
    event = checked(cu.cuEventCreate(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING))
    try:
        checked(cu.cuEventRecord(event, awaited))
        checked(cu.cuStreamWaitEvent(waiting, event, 0))
    finally:
        cu.cuEventDestroy(event)
