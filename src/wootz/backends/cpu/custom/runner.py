"""A custom op's runner plans its call again whenever the user's code, or a constant that it reads, has changed."""

from collections.abc import Callable
from typing import NamedTuple, cast

import numpy as np

from wootz.backends.cpu import program
from wootz.backends.cpu.custom import faults
from wootz.backends.cpu.custom.planning import Program
from wootz.backends.cpu.custom.reads import Reads
from wootz.backends.cpu.jit import mistakes
from wootz.backends.cpu.jit.places import Place
from wootz.core.custom import CustomOp
from wootz.core.op import Call, Operands, Runner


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
    return _Planned(planner, Reads(planner, *launches._launched), _reporting(run) if is_debugging else run)


def _reporting(run: program.Runner) -> Runner:
    def checked(operands: Operands) -> None:
        report = np.zeros(faults.REPORT_WORDS, np.int64)
        run((*operands, report))
        faults.raise_if_any(report)

    return checked
