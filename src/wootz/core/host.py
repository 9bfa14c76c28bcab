"""This machine, and how much of it the process may use: a container's limits count too."""

import contextlib
import functools
import math
import os
import platform
from pathlib import Path


def processor() -> str:
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def usable_cores(root: Path = Path("/")) -> int:
    """Count the cores within a container's quota: more threads would spend it on spinning, and all be paused."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    limits = _limits(root, "cpu.max", "cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us")
    return max(1, min([cores, *(limit[0] // limit[1] for limit in limits if len(limit) == 2)]))


@functools.cache
def usable_memory(root: Path = Path("/")) -> float:
    """Return the bytes, without swap. What others use now is not taken off, as it may be free in a moment."""
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else math.inf
    return min([installed, *(limit[0] for limit in _limits(root, "memory.max", "memory/memory.limit_in_bytes"))])


def _limits(root: Path, file: str, *files_of_version_1: str) -> list[list[int]]:
    """Return the numbers that limit this process's control group, and each one above it."""
    mount = root / "sys/fs/cgroup"
    own = [Path(word.removeprefix("0::/")) for word in _words(root / "proc/self/cgroup") if word[:4] == "0::/"]
    groups = {Path(), *own, *(parent for group in own for parent in group.parents)}
    limits = [_words(mount / group / file) for group in groups]
    limits.append([word for name in files_of_version_1 for word in _words(mount / name)])
    return [[*map(int, limit)] for limit in limits if limit and all(word.isdecimal() and int(word) for word in limit)]


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []
