"""A kernel notes its first problem in a report, and the call then raises. The debug mode adds stray accesses."""

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar

from llvmlite import ir

from wootz.backends.cpu.jit import Record, problems
from wootz.backends.cpu.jit.tile import I64, Tile, as_tile
from wootz.backends.cpu.jit.tracing import emit, emitting
from wootz.backends.cpu.simd.basics import Int, branch
from wootz.backends.cpu.simd.memory import Words
from wootz.core.arrays import HostArray

# The words of a call's report. SITE counts from 1, and is 0 as long as all is well.
SITE, _INDEX, _SIZE, REPORT_WORDS = range(4)

IS_DEBUGGING = ContextVar("wootz.debug", default=os.environ.get("WOOTZ_DEBUG", "") not in ("", "0"))


@contextlib.contextmanager
def debug() -> Iterator[None]:
    """Within the block, a custom op raises KernelError if a load or a store starts outside its array.

    Every error of a running kernel then names its line. `WOOTZ_DEBUG=1` does so for a whole process.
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
        number, report = problems.number_of(message), Words(self.report)

        def fill_in() -> None:
            report[_INDEX], report[_SIZE] = index, size

        def claim() -> None:
            branch(report.compare_and_swap(SITE, as_tile(0), as_tile(number)), fill_in, lambda: None)

        branch((index >= 0) & (index < size), lambda: None, claim, likely=True)


def run_reporting(body: Callable[..., None], words: Sequence[Tile], report: Words) -> None:
    """Emits `body(*words)`, and notes the problem with which it returns, if it is the call's first."""
    # A function of its own gives the early returns somewhere to go. LLVM inlines it.
    function = ir.Function(emit().module, ir.FunctionType(problems.STATUS, [I64] * len(words)), "attempt")
    with emitting(ir.IRBuilder(function.append_basic_block())):
        body(*map(Tile, function.args))
        emit().ret(problems.STATUS(0))
    status = Tile(emit().call(function, [word.value for word in words])).astype(I64)
    with emit().if_then((status != 0).value, likely=False):
        report.compare_and_swap(SITE, as_tile(0), status)


def describe(report: HostArray) -> str:
    """Returns the message of a report that is not all zeros."""
    place, message = problems.site_of(max(report[SITE], 1))
    message = message.format(index=report[_INDEX], size=report[_SIZE])
    return place.show(message) if place else f"{message} (within `wootz.kernel.debug()`, this error names its line)"
