"""How many threads to use."""

import math
import numbers
import os
from collections.abc import Iterator
from pathlib import Path

MAX_THREADS = 1024
_count: int | None = None


def count() -> int:
    global _count
    if _count is None:
        _count = _from_environment() or usable_cores()
    return _count


def set_count(n: int) -> None:
    global _count
    if isinstance(n, bool) or not isinstance(n, numbers.Integral):
        raise TypeError(f"set_num_threads: n needs to be an integer, got {n!r}")
    if not 1 <= n <= MAX_THREADS:
        raise ValueError(f"set_num_threads: n needs to be from 1 to {MAX_THREADS}, got {n}")
    _count = int(n)


def usable_cores(root: Path = Path("/")) -> int:
    """Threads past a container's quota would spend it on spinning, and then all be paused."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min([cores, MAX_THREADS, *map(math.floor, _quotas(root))]))


def _from_environment() -> int | None:
    text = os.environ.get("WOOTZ_NUM_THREADS", "").strip()
    if text and not (text.isdecimal() and 1 <= int(text) <= MAX_THREADS):
        raise ValueError(f"WOOTZ_NUM_THREADS needs to be from 1 to {MAX_THREADS}, got {text!r}")
    return int(text) if text else None


def _quotas(root: Path) -> Iterator[float]:
    """The CPU quota, in cores, of this process's control group and of each one above it."""
    mount = root / "sys/fs/cgroup"
    own = [Path(word.removeprefix("0::/")) for word in _words(root / "proc/self/cgroup") if word[:4] == "0::/"]
    groups = {Path(), *own, *(parent for group in own for parent in group.parents)}
    limits = [_words(mount / group / "cpu.max") for group in groups]
    limits.append(_words(mount / "cpu/cpu.cfs_quota_us") + _words(mount / "cpu/cpu.cfs_period_us"))  # version 1
    for limit in limits:
        if len(limit) == 2 and all(word.isdecimal() and int(word) for word in limit):
            yield int(limit[0]) / int(limit[1])


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []
