"""Runs an op's table of cases on one subject."""

import shlex
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from wootz.core.dtypes import STORAGE, DType
from wootz.testing import conventions
from wootz.testing.cases import table
from wootz.testing.cases.case import Case
from wootz.testing.examine import examine, literal_fault
from wootz.testing.memory import Unavailable
from wootz.testing.problem import op_named
from wootz.testing.report import DETAILED, Result
from wootz.testing.shrink import shrink
from wootz.testing.subjects import Arrays, Declined, Function, Named, Subject
from wootz.testing.trial import Trial


@dataclass(frozen=True)
class Selection:
    """Which cases run, and on what values."""

    seed: int = 0
    dtypes: tuple[DType, ...] = STORAGE
    small: bool = False
    case: str | None = None  # one case's name, or a kind

    def names(self, op_name: str) -> list[str]:
        return [
            name
            for name, case in table(op_name).items()
            if self.case in (None, name, case.kind)
            and case.dtypes <= set(self.dtypes)
            and (case.small or not self.small)
        ]


def subject_for(
    op_name: str, implementation: str | Callable[..., Any], arrays: Arrays, name: str | None = None
) -> Subject:
    op = op_named(op_name)
    if isinstance(implementation, str):
        return Named(op, implementation, arrays)
    return Function(op, implementation, arrays, name)


def run(subject: Subject, names: Iterable[str], seed: int) -> Iterator[Result]:
    """A result for each of the cases so named."""
    absent, failures = subject.unavailable(), 0
    for name in names:
        if absent:
            yield Result(name, "unavailable", reason=absent)
            continue
        case = table(subject.op.name)[name]
        trial = make_trial(subject, name, seed)
        try:
            result = _run_case(subject, name, case, trial, explain=failures < DETAILED)
        except Declined as reason:
            result = Result(name, "declined", reason=str(reason))
        except Unavailable as reason:
            result = Result(name, "unavailable", reason=str(reason))
        failures += result.outcome == "failed"
        again = command(subject.op.name, subject.name, subject.arrays, name, seed)
        yield replace(result, call=str(trial), command=again if result.outcome == "failed" else None)


def make_trial(subject: Subject, name: str, seed: int) -> Trial:
    """A case's values depend on its name and the seed, and not on which other cases run."""
    trial = table(subject.op.name)[name].make(
        subject.op, np.random.default_rng([seed, zlib.crc32(name.encode())])
    )
    if isinstance(own := trial.arguments.get("seed"), int):
        # A sampler without a seed of its own can still be tested for its support and its distribution.
        if not subject.takes("seed"):
            return trial.without("seed")
        return replace(trial, arguments={**trial.arguments, "seed": own ^ (seed % 2**31 << 20)})
    return trial


def command(op_name: str, implementation: str, arrays: Arrays, case: str, seed: int) -> str:
    words = ["--impl" if ":" in implementation else "--backend", implementation, "--op", op_name]
    words += ["--case", case, "--seed", str(seed)]
    if arrays != Arrays():
        words += ["--arrays", arrays.library, "--device", arrays.device]
    return f"wootz check {shlex.join(words)}"


def _run_case(subject: Subject, name: str, case: Case, trial: Trial, explain: bool) -> Result:
    if reason := subject.declines(trial.arguments):
        raise Declined(reason)
    if case.raises is not None:
        return _expect_refusal(subject, name, trial, case.raises)
    (fault, elements, nmse, ulps), outputs, note = examine(subject, trial)
    result = Result(name, "passed", elements=elements, nmse=nmse, ulps=ulps, note=note)
    if fault:
        convention = conventions.identify(trial.problem, outputs) if outputs and explain else None
        shrunk = shrink(subject, trial, fault) if explain else None
        return replace(result, outcome="failed", reason=fault, convention=convention, shrunk=shrunk)
    if outputs and (fault := literal_fault(case, outputs)):
        return replace(result, outcome="failed", reason=fault)
    return result


def _expect_refusal(subject: Subject, name: str, trial: Trial, error: type[Exception]) -> Result:
    if not subject.is_backend:
        raise Declined("an invalid call, which wootz refuses before it reaches a kernel")
    try:
        subject(trial.arguments)
    except error:
        return Result(name, "passed")
    return Result(name, "failed", reason=f"raised no {error.__name__}")
