"""The arena allocates memory for weights, on huge pages where the system has them.

With small pages, a stream of weights stalls on the page tables every 4 KiB. Most matrices of a small model are
smaller than a huge page, so they share regions. A region is freed with the last of its matrices.

Any thread may read any weight, so on several NUMA nodes the pages are interleaved. Left to their first touch, they
would all lie on the node that loaded them, and decode would have only that node's bandwidth.
"""

import contextlib
import mmap
import threading

import numpy as np

from wootz.backends.cpu import topology
from wootz.core import arrays
from wootz.core.arrays import ALIGNMENT, HostArray
from wootz.core.sizes import round_up

_HUGE_PAGE = 2 << 20
_REGION = 8 * _HUGE_PAGE
_SMALL = 64 << 10  # not worth keeping a region alive for


class _Rest(threading.local):
    """This is what is left of the calling thread's latest region."""

    memory: HostArray = np.empty(0, np.uint8)


_rest = _Rest()


def allocate(size: int) -> HostArray:
    """Returns so many zero bytes, aligned to a cache line."""
    if size < _SMALL or not hasattr(mmap, "MADV_HUGEPAGE"):
        return arrays.zeros((size,), np.dtype(np.uint8))
    if size > len(_rest.memory):
        if size > _REGION // 2:
            return _region(size)
        _rest.memory = _region(_REGION)
    memory, _rest.memory = _rest.memory[:size], _rest.memory[round_up(size, ALIGNMENT) :]
    return memory


def _region(size: int) -> HostArray:
    mapping = mmap.mmap(-1, size + _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    memory = np.frombuffer(mapping, np.uint8)
    start = -arrays.address(memory) % _HUGE_PAGE
    with contextlib.suppress(OSError):  # a kernel without huge pages
        mapping.madvise(mmap.MADV_HUGEPAGE, start, size)
    if len(nodes := topology.memory_nodes()) > 1:
        topology.interleave(arrays.address(memory) + start, size, nodes)
    return memory[start : start + size]
