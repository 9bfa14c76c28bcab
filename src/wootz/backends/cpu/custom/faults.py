"""In the debug mode, a kernel notes its first access outside an array, and the call then raises."""

import contextlib
import os
import sys
import traceback
from collections.abc import Iterator
from contextvars import ContextVar
from typing import NamedTuple

from wootz.backends.cpu.jit import Record
from wootz.backends.cpu.jit.places import Place, innermost
from wootz.backends.cpu.jit.tile import as_tile
from wootz.backends.cpu.simd.basics import Int, branch
from wootz.backends.cpu.simd.memory import Words
from wootz.core.arrays import HostArray
from wootz.core.errors import KernelError

# The words of a call's report. SITE counts from 1, and is 0 as long as all is well.
_SITE, _INDEX, _SIZE, REPORT_WORDS = range(4)

IS_DEBUGGING = ContextVar("wootz.debug", default=os.environ.get("WOOTZ_DEBUG", "") not in ("", "0"))


class _Site(NamedTuple):
    place: Place | None
    message: str  # with fields for the index and the size


_sites: dict[_Site, int] = {}  # a kernel holds their numbers, so it is of no use to another process


@contextlib.contextmanager
def debug() -> Iterator[None]:
    """Within the block, a custom op raises KernelError if a load or a store starts outside its array.

    `WOOTZ_DEBUG=1` does so for a whole process.
    """
    token = IS_DEBUGGING.set(True)
    try:
        yield
    finally:
        IS_DEBUGGING.reset(token)


class Guard(Record):
    """A guard watches the accesses to one array."""

    report: Int  # its address
    array: str

    def check(self, access: str, unit: str, index: Int, size: Int) -> None:
        """Emits the test that an index lies within a size."""
        message = f"{access} {unit} {{index}} of {self.array}, which has {{size}}"
        site = _Site(innermost(traceback.walk_stack(sys._getframe())), message)
        number, report = _sites.setdefault(site, len(_sites) + 1), Words(self.report)

        def fill_in() -> None:
            report[_INDEX], report[_SIZE] = index, size

        def claim() -> None:
            branch(report.compare_and_swap(_SITE, as_tile(0), as_tile(number)), fill_in, lambda: None)

        branch((index >= 0) & (index < size), lambda: None, claim, likely=True)


def raise_if_any(report: HostArray) -> None:
    if report[_SITE]:
        place, message = list(_sites)[report[_SITE] - 1]
        message = message.format(index=report[_INDEX], size=report[_SIZE])
        raise KernelError(place.show(message) if place else message)
