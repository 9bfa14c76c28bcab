"""A user's routine that cannot go on returns the number of its problem, and so do the routines that have called it.

Our own routines have none of these tests.
"""

import contextlib
import enum
import sys
import traceback
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

from llvmlite import ir

from wootz.backends.cpu.jit.places import Place, innermost
from wootz.backends.cpu.jit.tracing import emit

STATUS = ir.IntType(32)  # what a function of Numba's returns: positive for a problem


class Problem(enum.Enum):
    OTHER = "a routine meets a value on which Python would raise"  # first, since Numba's own functions return 1
    ZERO_STEP = "a range has step 0"
    TUPLE_INDEX = "an index is outside its tuple"
    UNASSIGNED = "a variable is read before it is assigned"
    ZERO_DIVISOR = "an integer is divided by zero"
    NEGATIVE_POWER = "an integer is raised to a negative power: make it a float"
    SHIFT = "a shift is negative, or as long as the integer"
    NOT_AN_INTEGER = "a float that becomes an integer is NaN or too large"
    NEGATIVE_OPERAND = "`//`, `%` or `>>` gets a negative number in a traced function: use it in a routine"


class Site(NamedTuple):
    place: Place | None
    message: str


# Only these first numbers mean the same in every process, so a kernel that holds a later one is not kept on disk.
_sites = {Site(None, problem.value): number for number, problem in enumerate(Problem, 1)}
_has_places = ContextVar("wootz.has_places", default=False)


@contextlib.contextmanager
def with_places(has_places: bool) -> Iterator[None]:
    """Says whether the numbers that are emitted within the block also stand for the user's line."""
    token = _has_places.set(has_places)
    try:
        yield
    finally:
        _has_places.reset(token)


def number_of(message: str) -> int:
    """Returns the number for this message, at the code that is being emitted."""
    place = innermost(traceback.walk_stack(sys._getframe())) if _has_places.get() else None
    return _sites.setdefault(Site(place, message), len(_sites) + 1)


def site_of(number: int) -> Site:
    return list(_sites)[number - 1]


def status_of(problem: Problem) -> Any:
    return STATUS(number_of(problem.value))


def return_if(condition: Any, status: Any) -> None:
    """Emits an early return. A draft, which is never run, and a C function have no status to return."""
    builder = emit()
    if builder.function.ftype.return_type == STATUS:
        with builder.if_then(condition, likely=False):
            builder.ret(status)
