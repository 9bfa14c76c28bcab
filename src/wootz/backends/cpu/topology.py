"""This module reads how Linux says that processors share cores and memory. Elsewhere each stands alone, on one node."""

import contextlib
import ctypes
import functools
import os
import platform
from pathlib import Path

_SYSTEM = Path("/sys/devices/system")
_SYSTEM_CALLS = {"x86_64": (237, 239), "aarch64": (235, 236)}  # mbind and get_mempolicy, which libc does not wrap
_MPOL_DEFAULT, _MPOL_INTERLEAVE = 0, 3
_MASK_BITS = 64


def physical_cores(system: Path = _SYSTEM) -> int | None:
    """Counts the cores that this process may run on. The hardware threads of one count once."""
    with contextlib.suppress(OSError):
        return len({(cpu / "topology/thread_siblings_list").read_text() for cpu in _usable(system)}) or None
    return None


@functools.cache
def memory_nodes(system: Path = _SYSTEM) -> frozenset[int]:
    """Returns the NUMA nodes that this process may run on."""
    return frozenset(int(node.name.removeprefix("node")) for cpu in _usable(system) for node in cpu.glob("node[0-9]*"))


def interleave(address: int, size: int, nodes: frozenset[int]) -> None:
    """Has untouched pages dealt out among these nodes, unless the process has a policy, as from `numactl`.

    It is only advice: a container may refuse it.
    """
    if platform.machine() not in _SYSTEM_CALLS or max(nodes) >= _MASK_BITS:
        return
    mbind, get_mempolicy = _SYSTEM_CALLS[platform.machine()]
    policy, mask = ctypes.c_int(), ctypes.c_uint64(sum(1 << node for node in nodes))
    if _system_call(get_mempolicy, ctypes.addressof(policy), 0, 0, 0, 0) == 0 and policy.value == _MPOL_DEFAULT:
        _system_call(mbind, address, size, _MPOL_INTERLEAVE, ctypes.addressof(mask), _MASK_BITS + 1, 0)


def _system_call(*words: int) -> int:
    return ctypes.CDLL(None).syscall(*map(ctypes.c_long, words))


def _usable(system: Path) -> list[Path]:
    numbers = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else ()
    return [system / f"cpu/cpu{number}" for number in numbers]
