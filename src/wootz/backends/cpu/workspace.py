"""A workspace is the memory in which programs work. Each calling thread keeps one from call to call.

Its parts lie in this order:

    header | temps | scratch of thread 0 | scratch of thread 1 | ...
"""

import threading
from dataclasses import dataclass

import numpy as np

from wootz.backends.cpu import gateway, threads
from wootz.backends.cpu.pool import POOL
from wootz.core import arrays
from wootz.core.dtypes import int64

# Each part starts on a page. Prefetchers run on to the end of one, and would take lines from under the next thread.
PAGE = 4096
_WORTH_KEEPING = 64 << 20  # bytes of a workspace; a larger one lasts for one call


@dataclass(frozen=True, slots=True)
class Needs:
    """This is what one program asks of a workspace."""

    temp_bytes: int
    scratch_bytes: int  # for each thread
    most_threads: int  # that any of its launches can occupy

    def size(self, team: int) -> int:
        return self.temp_bytes + self.scratch_bytes * min(team, self.most_threads)


class Workspace:
    def __init__(self, team: int, size: int) -> None:
        self.team, self.size = team, size
        memory = np.empty(size + PAGE + gateway.HEADER_BYTES, np.uint8)
        start = -(arrays.address(memory) + gateway.HEADER_BYTES) % PAGE
        self.header = memory[start : start + gateway.HEADER_BYTES].view(int64)  # a view keeps all of `memory` alive
        gateway.write_header(self.header, team)


class _PerThread(threading.local):
    workspace = Workspace(0, 0)


_kept = _PerThread()


def for_call(needs: Needs) -> Workspace:
    """Returns a workspace that meets the needs, and starts the workers that the pool lacks."""
    space, team, most = _kept.workspace, threads.chosen or threads.count(), needs.most_threads
    size = needs.temp_bytes + needs.scratch_bytes * (team if team < most else most)  # `needs.size`, without two calls
    if team != space.team or team > POOL.threads or size > space.size:
        POOL.grow(team)
        space = Workspace(team, max(space.size, size))
        if size <= _WORTH_KEEPING:
            _kept.workspace = space
    return space
