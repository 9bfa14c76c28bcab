"""A workspace is the memory in which programs work. Each calling thread keeps one from call to call.

Its parts lie in this order:

    header | temps | scratch of thread 0 | scratch of thread 1 | ...
"""

import threading
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from wootz.backends.cpu import gateway, threads
from wootz.backends.cpu.pool import POOL
from wootz.core import arrays
from wootz.core.dtypes import int64

# Each part starts on a page. Prefetchers run on to the end of one, and would take lines from under the next thread.
PAGE = 4096
# A calling thread keeps a workspace of up to so many bytes, and so many more for each further thread that works in it.
# The second covers `sample` on the largest vocabularies.
_KEPT, _KEPT_PER_THREAD = 64 << 20, 8 << 20


@dataclass(frozen=True, slots=True)
class Needs:
    """This is what one program asks of a workspace."""

    temp_bytes: int
    scratch_bytes: int  # for each thread
    most_threads: int  # that any of its launches can occupy

    def size(self, team: int) -> int:
        return self.temp_bytes + self.scratch_bytes * min(team, self.most_threads)


class Workspace:
    """A workspace has `size` bytes after its header, which tells native code the size of the team."""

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
        if size <= _KEPT + _KEPT_PER_THREAD * (min(team, most) - 1):
            _kept.workspace = space
    return space


class ForReplay:
    """A graph holds on to its workspace, however large, so that a replay allocates nothing."""

    def __init__(self, needs: Iterable[Needs]) -> None:
        self._needs = set(needs)
        self._held = _PerThread()

    def get(self) -> Workspace:
        space, team = self._held.workspace, threads.chosen or threads.count()
        if team != space.team or team > POOL.threads:
            # Programs run one after another, and each lays out the workspace for itself.
            space = self._held.workspace = for_call(max(self._needs, key=lambda needs: needs.size(team)))
        return space
