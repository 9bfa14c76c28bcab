"""`wootz bench`: ops and models beside each installed peer and the machine's own limits."""

import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import BadParameter, Option

from wootz.cli.options import Device
from wootz.cli.terminal import printable

if TYPE_CHECKING:
    from wootz.bench.results import Run
    from wootz.bench.suite import Task

Names = list[str] | None


def bench(
    part: Annotated[
        Names, Option(help="Only this part of a whole run: 1.7B, small, rowwise, products, hybrid or experts.")
    ] = None,
    op: Annotated[Names, Option(help="Only this op; 'all' is every op and no model.")] = None,
    rows: Annotated[list[int] | None, Option(help="Only ops on so many rows.")] = None,
    shape: Annotated[Names, Option(help="Only ops whose shape contains this, such as 4096x4096.")] = None,
    model: Annotated[
        Names, Option(help="Only this model: 135M, 360M, 1.7B, 1B-A400M, 30B-A3B, a hub name, folder or .gguf.")
    ] = None,
    work: Annotated[
        Names,
        Option(
            help="Only this: prefill, decode, long, batch, passes, cache, speculation, arrivals, turn, serve, load, "
            "quantize, breakdown, strain, startup or patch."
        ),
    ] = None,
    type: Annotated[Names, Option(help="Only this type, weight format or kind of model file.")] = None,
    peer: Annotated[Names, Option(help="Only this peer, or 'none'.")] = None,
    without: Annotated[Names, Option(help="Leave out this peer, such as torch.compile.")] = None,
    device: Device = "cpu",
    rounds: Annotated[int, Option(min=1, help="The most turns of a contender. Above 7, long ones get all too.")] = 7,
    as_json: Annotated[bool, Option("--json", help="Print the run and its verdicts as JSON.")] = False,
    markdown: Annotated[bool, Option("--markdown", help="Print the run as Markdown tables.")] = False,
    plot: Annotated[Path | None, Option(dir_okay=False, help="Draw it in this .svg, .png or .pdf.")] = None,
    save: Annotated[Path | None, Option(dir_okay=False, help="Keep its JSON here, as it goes.")] = None,
    load: Annotated[
        list[Path] | None,
        Option(exists=True, dir_okay=False, help="Measure nothing: report this saved run. Several are merged."),
    ] = None,
) -> None:
    """Measure ops and models beside their peers. Each filter may repeat."""
    from wootz.bench import machine, suite, tables
    from wootz.bench import plot as plotting
    from wootz.bench.results import Run

    if as_json and markdown:
        raise BadParameter("takes no --markdown", param_hint="--json")
    for option, path in (("--plot", plot), ("--save", save)):
        if path is not None and not path.parent.is_dir():
            raise BadParameter(f"needs a folder that exists, got {path.parent}", param_hint=option)
    try:
        filters = {"op": op, "rows": rows, "shape": shape, "model": model, "work": work, "type": type}
        given: dict[str, Any] = filters | {"part": part, "peer": peer, "without": without}
        selection = suite.Selection(
            **{name: value for name, value in given.items() if value}, rounds=rounds, device=device
        )
        tasks = suite.tasks(selection)
        if plot is not None:
            plotting.require(plot)
    except ValueError as error:
        raise BadParameter(str(error)) from None
    if load and (str(selection) or save):
        raise BadParameter("takes no filter and no --save", param_hint="--load")

    def show(text: str) -> None:
        # Where stdout is for one document at the end, these lines are progress.
        if not load or not (as_json or markdown):
            print(printable(text), file=sys.stderr if as_json or markdown else sys.stdout, flush=True)

    if not load:
        run = Run(machine.describe(device), machine.versions(selection.peers), str(selection))
        show(tables.heading(run))
        _measure(run, tasks, show, save)
    else:
        run = Run.merged([Run.load(path) for path in load])
        show("\n".join([tables.heading(run), *map(tables.line, run.measurements)]))
    show(tables.summary(run))
    if as_json or markdown:
        print(_json(run) if as_json else printable(tables.markdown(run)))
    if plot is not None:
        plotting.draw(run, plot)
    raise typer.Exit(int(any(measurement.fault for measurement in run.measurements)))


def _measure(run: "Run", tasks: "list[Task]", show: Callable[[str], None], save: Path | None) -> None:
    from wootz.bench import machine, tables

    # No animated bar: its thread would take a core from what is being timed.
    start, erase = time.monotonic(), "\r\x1b[K" if sys.stderr.isatty() else ""
    for number, task in enumerate(tasks, 1):
        minutes, seconds = divmod(int(time.monotonic() - start), 60)
        progress = printable(f"[{number}/{len(tasks)} {minutes}:{seconds:02}] {task.title}")
        print(erase + progress, end="" if erase else "\n", file=sys.stderr, flush=True)
        for measurement in machine.watched(task.run()):
            print(erase, end="", file=sys.stderr, flush=True)
            run.measurements.append(measurement)
            show(tables.line(measurement))
            if save is not None:
                save.write_text(_json(run))
    run.finished = True
    if save is not None:
        save.write_text(_json(run))


def _json(run: "Run") -> str:
    from wootz.bench import targets

    verdicts = [
        verdict._asdict() | {"target": verdict.target.text, "goal": verdict.target.goal}
        for verdict in targets.verdicts(run)
    ]
    return run.as_json(verdicts=verdicts)
