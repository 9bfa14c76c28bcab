"""This module keeps an array's memory valid for work on any stream, whichever stream it was allocated on."""

import collections
import contextlib
from collections.abc import Sequence
from typing import Any

from wootz.backends.cuda.driver import cu, event_on, is_capturing, wait
from wootz.backends.cuda.memory import Memory
from wootz.core.device import DeviceArray
from wootz.core.libraries import Stream, is_kept_for


def announce(arrays: Sequence[DeviceArray | None], stream: Stream) -> list[Any]:
    """Tells the arrays' allocators that work on this stream follows. Returns the owners for which `Loans` has to do."""
    lent, newcomers = [], []
    for array in arrays:
        if array is None:
            continue
        if type(owner := array._owner) is not Memory:
            if not is_kept_for(owner, stream):
                lent.append(owner)
        elif stream.handle and stream.handle not in owner.streams:
            newcomers.append(owner)
    # Our pool allocates in the order of the default stream, and `zeros` clears there. A capture cannot wait for that.
    if newcomers and not is_capturing(stream.handle):
        wait(stream.handle, 0)
        for memory in newcomers:
            memory.streams[stream.handle] = stream
    return lent


class Loans:
    """Arrays are held until the work on them is done, if their library does not know of its stream.

    It may reuse their memory as soon as we let go of them, on a stream that does not wait for ours.
    """

    def __init__(self) -> None:
        self._held: collections.deque[tuple[Any, list[Any]]] = collections.deque()

    def hold(self, owners: list[Any], stream: int) -> None:
        if not is_capturing(stream):
            self.settle()
            self._held.append((event_on(stream), owners))

    def settle(self) -> None:
        with contextlib.suppress(IndexError):  # none is left
            while True:
                event, _ = loan = self._held.popleft()
                if cu.cuEventQuery(event)[0] == cu.CUresult.CUDA_ERROR_NOT_READY:
                    return self._held.appendleft(loan)
                cu.cuEventDestroy(event)
