"""This module decides how many threads to use."""

import numbers
import os

from wootz.backends.cpu import topology
from wootz.core.host import usable_cores

MAX_THREADS = 1024
_ENOUGH_CORES = 8  # to fill the memory channels, after which a core's second thread only lengthens the barriers
chosen: int | None = None  # until it is set or first needed


def count() -> int:
    global chosen
    if chosen is None:
        chosen = _from_environment() or min(_default(), MAX_THREADS)
    return chosen


def set_count(n: int) -> None:
    global chosen
    if isinstance(n, bool) or not isinstance(n, numbers.Integral):
        raise TypeError(f"set_num_threads: n needs to be an integer, got {n!r}")
    if not 1 <= n <= MAX_THREADS:
        raise ValueError(f"set_num_threads: n needs to be from 1 to {MAX_THREADS}, got {n}")
    chosen = int(n)


def _default() -> int:
    usable, cores = usable_cores(), topology.physical_cores()
    return min(usable, cores) if cores and cores >= _ENOUGH_CORES else usable


def _from_environment() -> int | None:
    text = os.environ.get("WOOTZ_NUM_THREADS", "").strip()
    if text and not (text.isdecimal() and 1 <= int(text) <= MAX_THREADS):
        raise ValueError(f"WOOTZ_NUM_THREADS needs to be from 1 to {MAX_THREADS}, got {text!r}")
    return int(text) if text else None
