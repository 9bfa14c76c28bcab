"""`wootz check`: test backends or anyone's function against the ops' definitions."""

import json
import sys
from collections import defaultdict
from typing import TYPE_CHECKING, Annotated, Literal

import typer
from typer import BadParameter, Option

from wootz.cli.options import Quantize
from wootz.cli.terminal import printable
from wootz.core.dtypes import STORAGE, as_dtype
from wootz.core.op import OPS
from wootz.dispatch.choice import BACKENDS

if TYPE_CHECKING:
    from wootz.testing import Report
    from wootz.testing.isolated import Job


def check(
    backend: Annotated[list[str] | None, Option(help="A backend to check; may repeat. Default: all.")] = None,
    op: Annotated[list[str] | None, Option(help="An op to check; may repeat. Default: all.")] = None,
    impl: Annotated[str | None, Option(metavar="MODULE:FUNCTION", help="Check your own function.")] = None,
    model: Annotated[str | None, Option(help="Check the op calls of this model on a prompt.")] = None,
    quantize: Quantize = None,
    arrays: Annotated[Literal["numpy", "torch"], Option(help="What the kernels are handed.")] = "numpy",
    device: Annotated[str, Option(help="Where those arrays are.")] = "cpu",
    dtype: Annotated[list[str] | None, Option(help="Only cases in this float type; may repeat.")] = None,
    small: Annotated[bool, Option("--small", help="Only the cheap cases.")] = False,
    case: Annotated[str | None, Option(help="Only this case (widths/7) or kind of case (widths).")] = None,
    seed: Annotated[int, Option(min=0, help="Chooses the cases' values.")] = 0,
    as_json: Annotated[bool, Option("--json", help="Print every result as JSON.")] = False,
) -> None:
    """Check kernels against each op's float64 definition."""
    from wootz.testing.isolated import Job
    from wootz.testing.runner import Selection
    from wootz.testing.subjects import Arrays

    if model is None and quantize:
        raise BadParameter("needs --model", param_hint="--quantize")
    if model is not None and (dtype or small or case or seed):
        raise BadParameter("takes no --dtype, --small, --case or --seed", param_hint="--model")
    try:
        dtypes = tuple(as_dtype("it", name, STORAGE) for name in dtype or STORAGE)
    except TypeError as error:
        raise BadParameter(str(error), param_hint="--dtype") from None
    selection = Selection(seed, dtypes, small, case)
    ops = tuple(name for name in _ops(op, impl) if case is None or selection.names(name))
    if not ops:
        raise BadParameter(f"no case that is selected has the name or kind {case!r}", param_hint="--case")
    if any(":" in name for name in backend or ()):
        raise BadParameter("needs a backend's name; a function goes to --impl", param_hint="--backend")
    named = list(dict.fromkeys([*(backend or ()), *([] if impl is None else [impl])]))
    implementations = named or [name for name in BACKENDS if not model or name != "reference"]

    reports = _run([Job(name, ops, Arrays(arrays, device), selection, model, quantize) for name in implementations])
    # Whatever was asked for by name has to have run.
    checked = {report.implementation for report in reports if report.passed}
    passed = bool(checked) and checked >= set(named) and not any(report.failures for report in reports)
    if as_json:
        print(json.dumps({"passed": passed, "reports": [report.as_dict() for report in reports]}, indent=1))
    else:
        print(printable(_text(reports, implementations, passed, of_model=model is not None)))
    raise typer.Exit(0 if passed else 1)


def _ops(names: list[str] | None, impl: str | None) -> list[str]:
    if impl is not None:
        module, _, function = impl.partition(":")
        if not module or not function:
            raise BadParameter(f"needs to be module:function, got {impl!r}", param_hint="--impl")
        if not names and function not in OPS:
            raise BadParameter(f"is needed, since {function!r} is not the name of an op", param_hint="--op")
        names = names or [function]
    for name in names or ():
        if name not in OPS:
            raise BadParameter(f"needs to be one of {', '.join(sorted(OPS))}, got {name!r}", param_hint="--op")
    return list(dict.fromkeys(names or sorted(OPS)))


def _run(jobs: "list[Job]") -> "list[Report]":
    """Shows progress on stderr: a bar on a terminal, else a line per op."""
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    from wootz.testing import Report, isolated

    results = defaultdict(list)
    columns = (*Progress.get_default_columns()[:2], MofNCompleteColumn())
    is_terminal = sys.stderr.isatty()
    with Progress(*columns, console=Console(stderr=True), transient=True, disable=not is_terminal) as bar:
        task = bar.add_task("starting", total=sum(len(job.cases()) for job in jobs) or None)
        try:
            for job, event in ((each, event) for each in jobs for event in isolated.run(each)):
                if isinstance(event, isolated.Compiling):
                    bar.update(task, description=f"compiling {event.kernel}")
                elif isinstance(event, isolated.Finished):
                    results[event.op, job.implementation].append(event.result)
                    bar.advance(task)
                else:
                    doing = f"{event.op} on {job.implementation}"
                    bar.update(task, description=doing)
                    if not is_terminal and (event.op, job.implementation) not in results:
                        print(f"checking {doing}", file=sys.stderr)
        except isolated.NotFound as error:
            raise BadParameter(str(error), param_hint="--impl") from None
    return [Report(op, name, tuple(found)) for (op, name), found in results.items()]


def _text(reports: "list[Report]", implementations: list[str], passed: bool, of_model: bool) -> str:
    """Returns the op × implementation table, then what it leaves unsaid, then the verdict."""
    cells = {(report.op, report.implementation): _cell(report) for report in reports}
    ops = dict.fromkeys(report.op for report in reports)
    rows = [["op", *implementations]]
    rows += [[op, *(cells.get((op, name), "") for name in implementations)] for op in ops]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    table = "\n".join("   ".join(map(str.ljust, row, widths)).rstrip() for row in rows)

    said = defaultdict(list)  # an absent backend says the same for every op
    for report in reports:
        for remark in report.remarks():
            said[report.implementation, remark].append(report.op)
    remarks = [f"{name}, {', '.join(these)}: {remark}" for (name, remark), these in said.items()]
    failed = [report for report in reports if report.failures]
    details = ["\n".join([f"{r.op} on {r.implementation}:", *r.details()]) for r in failed]

    if of_model and failed:
        verdict = f"FAILED: the first call out of bounds is {failed[0].failures[0].case}"
    elif failed:
        verdict = f"FAILED: {', '.join(dict.fromkeys(report.op for report in failed))}"
    else:
        total = sum(report.counts["passed"] for report in reports)
        verdict = (
            f"Passed: {total} {'calls' if of_model else 'cases'}"
            if passed
            else "NOT CHECKED: an implementation ran nothing"
        )
    return "\n\n".join(filter(None, [table, "\n".join(remarks), *details, verdict]))


def _cell(report: "Report") -> str:
    figures = "" if report.nmse is None else f" (NMSE {report.nmse:.1e}, {report.ulps:.3g} ulp)"
    return report.summary() + figures
