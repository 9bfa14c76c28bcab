"""A custom op's runner plans its call again whenever the user's code, or a constant that it reads, has changed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, cast

import numpy as np

from wootz.backends.cpu import program
from wootz.backends.cpu.custom import faults
from wootz.backends.cpu.custom.planning import Program
from wootz.backends.cpu.custom.reads import Reads
from wootz.backends.cpu.jit import mistakes
from wootz.backends.cpu.jit.places import Place
from wootz.core.custom import CustomOp
from wootz.core.errors import KernelError
from wootz.core.op import Call, Operands, Runner


@dataclass(frozen=True, slots=True)
class _Reporting:
    """A custom op's program takes a report as its last operand."""

    op: str
    run: program.Runner

    def __call__(self, operands: Operands) -> None:
        report = np.zeros(faults.REPORT_WORDS, np.int64)
        self.run((*operands, report))
        if report[faults.SITE]:
            raise KernelError(faults.describe(report))


class _Planned(NamedTuple):
    planner: object
    reads: Reads
    run: Runner


class CustomRunner:
    def __init__(self, call: Call) -> None:
        self._call, self._op = call, cast(CustomOp, call.op)
        self._planned: dict[bool, _Planned] = {}  # with and without the debug mode
        self.current()

    def __call__(self, operands: Operands) -> None:
        self.current()(operands)

    def current(self) -> Runner:
        """Returns a runner of the code as it is now, which later changes do not reach."""
        is_debugging, planner = faults.IS_DEBUGGING.get(), self._op.planner
        planned = self._planned.get(is_debugging)
        if planned is None or planned.planner is not planner or planned.reads.have_changed():
            assert planner is not None  # or else the backend would have declined
            planned = self._planned[is_debugging] = _plan(self._call, planner, is_debugging)
        return planned.run


def _plan(call: Call, planner: Callable[..., None], is_debugging: bool) -> _Planned:
    launches = Program(call, is_debugging)
    try:
        planner(launches, **call.specs, **call.options)
        run = launches._finish()
    except (NotImplementedError, MemoryError):
        raise
    except Exception as error:
        raise mistakes.explained(error, Place.of(planner.__code__)) from None
    return _Planned(planner, Reads(planner, *launches._launched), _Reporting(call.op.name, run))


def record(steps: Sequence[tuple[program.Runner | _Reporting, Operands]]) -> Callable[[], None]:
    """Records steps among which are custom ops. One native call runs them all, and then their reports are read."""
    names = [run.op for run, _ in steps if isinstance(run, _Reporting)]
    reports = np.zeros((len(names), faults.REPORT_WORDS), np.int64)
    unused = iter(reports)
    recording = program.Recording(
        [(run.run, (*given, next(unused))) if isinstance(run, _Reporting) else (run, given) for run, given in steps]
    )

    def replay() -> None:
        recording()
        if np.count_nonzero(reports):
            first = reports.any(1).argmax()
            message = f"{names[first]}: {faults.describe(reports[first])}"
            reports.fill(0)
            raise KernelError(message)

    return replay
