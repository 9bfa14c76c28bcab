"""What the checker knows of one op, and how it finds that in the `checkers` package."""

import importlib
import pkgutil
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import KW_ONLY, dataclass
from functools import cache
from typing import Protocol

from wootz.core.custom import CustomOp
from wootz.core.op import Op
from wootz.testing.bounds import Bound
from wootz.testing.cases.case import Case
from wootz.testing.problem import Outputs, Problem

# Each is a description of another convention, with the problem or the bounds under that convention.
Alternatives = Iterator[tuple[str, Problem | list[Bound]]]


class FaultFinder(Protocol):
    def __call__(self, problem: Problem, outputs: Outputs, *, shared_generator: bool) -> str | None:
        """Says what is wrong with the outputs, if anything. A backend has to draw from the shared generator."""


@dataclass(frozen=True)
class Checker:
    """An op's cases, and how their results are judged: by `bound`, or where no interval will do, by `find_fault`."""

    op: Op
    cases: Callable[[], Iterator[Case]]
    bound: Callable[[Problem], list[Bound]] | None = None  # gives a Bound for each of `problem.outputs`
    _: KW_ONLY
    find_fault: FaultFinder | None = None
    conventions: Callable[[Problem, list[Bound]], Alternatives] | None = None  # other definitions that are in use
    # Whether a row or a sequence of this call has the same right answer alone.
    has_independent_rows: Callable[[Problem], bool] = lambda problem: True
    # Whether `cpu` then promises it the same bits as well.
    promises_same_bits: Callable[[Problem], bool] = lambda problem: True

    def __post_init__(self) -> None:
        if (self.bound is None) == (self.find_fault is None):
            raise TypeError(f"the Checker of {self.op.name} needs either a bound or find_fault")


def exactly(problem: Problem) -> list[Bound]:
    """Bounds an op whose only error is the rounding of its outputs."""
    return [Bound.exactly(values) for values in problem.exact_outputs().values()]


class OpUnderTest(CustomOp):
    """This copy of a custom op carries the checker that one check has made for it."""

    def __init__(
        self, op: CustomOp, cases: Callable[[], Iterator[Case]], bound: Callable[[Problem], list[Bound]]
    ) -> None:
        vars(self).update(vars(op))
        # Nothing says that its rows are independent.
        self.checker = Checker(self, cases, bound, has_independent_rows=lambda problem: False)
        self.table = _by_name(cases())


def checker_of(op: Op | str) -> Checker:
    if isinstance(op, OpUnderTest):
        return op.checker
    if (name := op if isinstance(op, str) else op.name) not in _checkers():
        raise ValueError(f"{name} needs a Checker in wootz.testing.checkers, and has none")
    return _checkers()[name]


def table(op: Op | str) -> dict[str, Case]:
    """Returns the op's cases by name. A name is the case's kind and its number within that kind: "widths/7"."""
    return op.table if isinstance(op, OpUnderTest) else _table(op if isinstance(op, str) else op.name)


@cache
def _table(op_name: str) -> dict[str, Case]:
    return _by_name(checker_of(op_name).cases())


def _by_name(cases: Iterator[Case]) -> dict[str, Case]:
    counts: Counter[str] = Counter()
    named = {}
    for case in cases:
        named[f"{case.kind}/{counts[case.kind]}"] = case
        counts[case.kind] += 1
    return named


@cache
def _checkers() -> dict[str, Checker]:
    package = importlib.import_module("wootz.testing.checkers")
    found: dict[str, Checker] = {}
    for module in pkgutil.iter_modules(package.__path__, f"{package.__name__}."):
        for value in vars(importlib.import_module(module.name)).values():
            if isinstance(value, Checker) and found.setdefault(value.op.name, value) is not value:
                raise ValueError(f"{value.op.name} needs one Checker, and has a second in {module.name}")
    return found
