"""Memory for the default stream comes from the driver's stream-ordered pool: neither taking nor freeing it waits."""

import collections
import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from wootz.backends.cuda.driver import attribute, checked, cu, is_capturing
from wootz.core.errors import BackendError
from wootz.core.libraries import Stream

if TYPE_CHECKING:
    from wootz.backends.cuda.device import CudaDevice

_KEPT = 256 << 20  # bytes of free memory that `trim` does not give back for other libraries to use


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
        with self._device:
            returned = self._take(size)
            if returned[0] == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY:  # frees may be pending, or the pool in pieces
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
            checked(cu.cuMemPoolTrimTo(self._handle, max(0, self._in_use) + kept))

    def free(self, memory: Memory) -> None:
        if os.getpid() != self._process:  # a forked child has no context
            return
        self._in_use -= memory.size
        # The collector may call this at any time: after a fault, which the next op reports, or during a capture.
        with contextlib.suppress(BackendError), self._device, _beside_any_capture():
            for stream in memory.streams:
                if not is_capturing(stream):
                    wait(0, stream)
            checked(cu.cuMemFree(memory.address) if self._handle is None else cu.cuMemFreeAsync(memory.address, 0))


class Loans:
    """Arrays that came through DLPack are held until the work on them is done.

    Their library may reuse their memory as soon as we let go of them, on a stream that does not wait for ours.
    """

    def __init__(self) -> None:
        self._held: collections.deque[tuple[Any, list[Any]]] = collections.deque()

    def hold(self, owners: list[Any], stream: int) -> None:
        if not is_capturing(stream):
            self.settle()
            self._held.append((_event_on(stream), owners))

    def settle(self) -> None:
        with contextlib.suppress(IndexError):  # none is left
            while True:
                event, _ = loan = self._held.popleft()
                if cu.cuEventQuery(event)[0] == cu.CUresult.CUDA_ERROR_NOT_READY:
                    return self._held.appendleft(loan)
                cu.cuEventDestroy(event)


def wait(waiting: int, awaited: int) -> None:
    """Orders one stream's later work after another's earlier work. The host goes on."""
    event = _event_on(awaited)
    try:
        checked(cu.cuStreamWaitEvent(waiting, event, 0))
    finally:
        cu.cuEventDestroy(event)


def _event_on(stream: int) -> Any:
    event = checked(cu.cuEventCreate(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING))
    checked(cu.cuEventRecord(event, stream))
    return event


@contextlib.contextmanager
def _beside_any_capture() -> Iterator[None]:
    """Lets the block free memory, which the driver otherwise refuses while any stream captures."""
    mode = checked(cu.cuThreadExchangeStreamCaptureMode(cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED))
    try:
        yield
    finally:
        cu.cuThreadExchangeStreamCaptureMode(mode)
