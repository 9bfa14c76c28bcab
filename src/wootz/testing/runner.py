"""Runs an op's table of cases on one subject."""

import shlex
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from wootz.core.dtypes import STORAGE, DType
from wootz.core.op import Op
from wootz.testing import conventions
from wootz.testing.cases.case import Case
from wootz.testing.checker import table
from wootz.testing.examine import examine, literal_fault
from wootz.testing.memory import Unavailable
from wootz.testing.report import DETAILED, Result
from wootz.testing.shrink import shrink
from wootz.testing.subjects import Arrays, Declined, Subject
from wootz.testing.trial import Trial


@dataclass(frozen=True)
class Selection:
    """Which cases run, and on what values."""

    seed: int = 0
    dtypes: tuple[DType, ...] = STORAGE
    small: bool = False
    case: str | None = None  # one case's name, or a kind

    def names(self, op: Op | str) -> list[str]:
        return [name for name, case in table(op).items() if self._includes(name, case)]

    def _includes(self, name: str, case: Case) -> bool:
        is_named = self.case in (None, name, case.kind)
        return is_named and case.dtypes <= set(self.dtypes) and (case.small or not self.small)


def run(subject: Subject, names: Iterable[str], seed: int) -> Iterator[Result]:
    """Gives a result for each of the cases so named."""
    absent, failures = subject.unavailable(), 0
    for name in names:
        if absent:
            yield Result(name, "unavailable", reason=absent)
            continue
        case = table(subject.op)[name]
        result = attempt(subject, name, _trial(subject, name, case, seed), case, explain=failures < DETAILED)
        if result.outcome == "failed":
            failures += 1
            result = replace(result, command=_reproduction(subject, name, seed))
        yield result


def attempt(subject: Subject, name: str, trial: Trial, case: Case | None = None, *, explain: bool = True) -> Result:
    """Returns the result of one call. With `explain`, a failure is shrunk and tried against other conventions."""
    result = Result(name, "passed", str(trial))
    try:
        if reason := subject.declines(trial.arguments):
            raise Declined(reason)
        if case and case.raises:
            refused = _refuses(subject, trial, case.raises)
            return result if refused else replace(result, outcome="failed", reason=f"raised no {case.raises.__name__}")
        (fault, elements, nmse, ulps), outputs, note = examine(subject, trial)
    except Declined as reason:
        return replace(result, outcome="declined", reason=str(reason))
    except Unavailable as reason:
        return replace(result, outcome="unavailable", reason=str(reason))
    result = replace(result, elements=elements, nmse=nmse, ulps=ulps, note=note)
    if fault and explain:
        convention = conventions.identify(trial.problem, outputs) if outputs else None
        result = replace(result, convention=convention, shrunk=shrink(subject, trial, fault))
    if not fault and case and outputs:
        fault = literal_fault(case, outputs)
    return replace(result, outcome="failed", reason=fault) if fault else result


def command(implementation: str, arrays: Arrays, *words: str) -> str:
    """Returns a command line that checks a backend, or a "module:function"."""
    words = ("--impl" if ":" in implementation else "--backend", implementation, *words)
    if arrays != Arrays():
        words += ("--arrays", arrays.library, "--device", arrays.device)
    return f"wootz check {shlex.join(words)}"


def _trial(subject: Subject, name: str, case: Case, seed: int) -> Trial:
    """A case's values depend on its name and the seed, and not on which other cases run."""
    trial = case.make(subject.op, np.random.default_rng([seed, zlib.crc32(name.encode())]))
    if subject.op.is_custom or not isinstance(own := trial.arguments.get("seed"), int):
        return trial
    if not subject.takes("seed"):  # a sampler without one still has a support and a distribution
        return trial.without("seed")
    return replace(trial, arguments={**trial.arguments, "seed": own ^ (seed % 2**31) << 20})


def _reproduction(subject: Subject, case: str, seed: int) -> str:
    op, arrays = subject.op.name, subject.arrays
    if subject.is_importable and not subject.op.is_custom:
        return command(subject.name, arrays, "--op", op, "--case", case, "--seed", str(seed))
    implementation = repr(subject.name) if subject.is_backend else "function"
    kind = "" if arrays == Arrays() else f", arrays={arrays.library!r}, device={arrays.device!r}"
    if subject.op.is_custom:
        return f"the same check of {op}, with case={case!r}, seed={seed}"
    return f"wootz.testing.check({op!r}, {implementation}, case={case!r}, seed={seed}{kind})"


def _refuses(subject: Subject, trial: Trial, error: type[Exception]) -> bool:
    if not subject.is_backend:
        raise Declined("an invalid call, which wootz refuses before it reaches a kernel")
    try:
        subject(trial.arguments)
    except error:
        return True
    return False
