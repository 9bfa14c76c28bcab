"""Everything that one call is tested for: its values, its memory and its repeatability."""

from typing import NamedTuple

import numpy as np

from wootz.ops.formulas import wide
from wootz.ops.sampling import SAMPLE
from wootz.testing import axes
from wootz.testing.bounds import ELEMENTARY
from wootz.testing.cases.case import Case
from wootz.testing.checker import checker_of
from wootz.testing.memory import poisoned
from wootz.testing.problem import Outputs, Problem
from wootz.testing.subjects import Declined, Subject
from wootz.testing.trial import Fault, Trial, execute
from wootz.testing.verdict import Verdict, judge


class Finding(NamedTuple):
    verdict: Verdict
    outputs: Outputs | None = None
    note: str | None = None


def examine(subject: Subject, trial: Trial) -> Finding:
    """Raises Declined or Unavailable if the trial cannot run."""
    try:
        outputs = execute(subject, trial)
        verdict = _judge(subject, trial, outputs, swap_poisons=False)
        if verdict.fault or not verdict.elements:
            return Finding(verdict, outputs)
        if _draws_afresh(trial.problem):
            return Finding(verdict, outputs)
        again = execute(subject, trial, swap_poisons=True)
        if change := _difference(outputs, again):
            fault = _judge(subject, trial, again, swap_poisons=True).fault or change
            return Finding(verdict._replace(fault=f"a second run gave other bits: {fault}"))
        if not (change := _batch_dependence(subject, trial, outputs)):
            return Finding(verdict, outputs)
    except Fault as fault:
        return Finding(Verdict(str(fault)))
    if subject.promises_same_bits and checker_of(trial.op).promises_same_bits(trial.problem):
        return Finding(verdict._replace(fault=change))
    return Finding(verdict, outputs, "a row's bits depend on the batch around it")


def literal_fault(case: Case, outputs: Outputs) -> str | None:
    """Says how the outputs miss the values that the table states, which do not come from the reference."""
    if case.support is not None and (drawn := set(outputs["out"].tolist())) != case.support:
        return f"drew the ids {sorted(drawn)}, expected {sorted(case.support)}"
    for name, values in case.expect.items():
        got = wide(outputs[name])
        stated = np.broadcast_to(wide(values), got.shape)
        wrong = ~(np.isclose(got, stated, rtol=ELEMENTARY, atol=5e-7) | np.isnan(stated))
        if wrong.any():
            index = tuple(np.argwhere(wrong)[0].tolist())
            return f"{name}{list(index)} is {got[index]:.9g}, expected {stated[index]:.9g} to six decimals"
    return None


def _draws_afresh(problem: Problem) -> bool:
    return problem.op is SAMPLE and problem["seed"] is None and bool(np.any(problem["temperature"] != 0))


def _judge(subject: Subject, trial: Trial, outputs: Outputs, swap_poisons: bool) -> Verdict:
    verdict = judge(trial.problem, outputs, shared_generator=subject.is_backend, may_flush=subject.may_flush)
    for name, output in outputs.items() if verdict.fault else ():
        if count := np.count_nonzero(poisoned(output, swap_poisons)):
            return verdict._replace(fault=f"{verdict.fault}; {count} of {name} were never written")
    return verdict


def _batch_dependence(subject: Subject, trial: Trial, outputs: Outputs) -> str | None:
    axis = axes.batch_axis(trial)
    size = 0 if axis is None else axes.sizes(trial)[axis]
    if axis is None or size < 2:
        return None
    # The first row lies in a whole tile, and the last in what is left over.
    for row in (0, size - 1):
        part = np.s_[row : row + 1]
        try:
            alone = execute(subject, axes.cut(trial, axis, part))
        except Declined:
            return None
        results = [name for name in outputs if name not in trial.op.updates]
        in_batch = {name: outputs[name][axes.index_of_part(trial, name, axis, part)] for name in results}
        if change := _difference(in_batch, alone):
            return f"row {row} of {size} gives other bits alone: {change}"
    return None


def _difference(first: Outputs, second: Outputs) -> str | None:
    for name, a in first.items():
        b = second[name]
        if (a.shape, a.dtype) != (b.shape, b.dtype):
            return f"{name} was {a.dtype}{list(a.shape)}, then {b.dtype}{list(b.shape)}"
        differs = a.view(f"u{a.itemsize}") != b.view(f"u{a.itemsize}")
        if differs.any() and (differs := differs & ~(np.isnan(wide(a)) & np.isnan(wide(b)))).any():
            index = tuple(np.argwhere(differs)[0].tolist())
            return f"{name}{list(index)} was {float(a[index]):.9g}, then {float(b[index]):.9g}"
    return None
