"""Which measurements a run makes, and in what order."""

import os
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, fields
from functools import partial
from typing import Any, NamedTuple

import wootz as wz
from wootz.bench import limits, ops, peers
from wootz.bench.models import breakdown, speed, startup, strain
from wootz.bench.models.speed import CHECKPOINT, FILE_TYPES, PATCHED, WORKS, Subject
from wootz.bench.ops import gpu
from wootz.bench.ops.case import Case
from wootz.bench.ops.measure import measure
from wootz.bench.results import Measurement
from wootz.bench.timing import ROUNDS, Timer
from wootz.core.device import HOST
from wootz.core.dtypes import one_of

MODELS = {size: f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M")}
_SMALL, _LARGE = MODELS.values()
# Unless they are asked for by name, these take too long to run on every file.
_ONLY_ON = {"long": (_SMALL, "Q8_0"), "batch": (_LARGE, "Q4_0"), "breakdown": (_SMALL, "Q8_0")}
_ONLY_ON["strain"] = _SMALL, "Q8_0"
_ALL_WORK = (*WORKS, "breakdown", "strain", "startup")


class Task(NamedTuple):
    title: str
    run: Callable[[], Iterable[Measurement]]


@dataclass(frozen=True)
class Selection:
    """The command's filters, each named as its option. One that is empty keeps everything."""

    op: Collection[str] = ()
    rows: Collection[int] = ()
    shape: Collection[str] = ()
    model: Collection[str] = ()
    work: Collection[str] = ()
    type: Collection[str] = ()
    peer: Collection[str] = ()
    without: Collection[str] = ()
    rounds: int = ROUNDS
    device: str = HOST

    def __post_init__(self) -> None:
        if self.device != HOST and (self.model or self.work):
            raise ValueError("--device measures ops, so it takes no --model or --work")
        types = [*(case.type for case in self.cases), *map(str.lower, FILE_TYPES), CHECKPOINT, *PATCHED]
        for option, given, known in (
            ("op", self.op, ["all", *(case.op for case in self.cases)]),
            ("rows", self.rows, sorted(case.rows for case in self.cases)),
            ("work", self.work, _ALL_WORK),
            ("type", map(str.lower, self.type), types),
            ("peer", self.peer, [*peers.ALL, "none"]),
            ("without", self.without, peers.ALL),
        ):
            _require_known(option, given, known)

    def __str__(self) -> str:
        filters = [field.name for field in fields(self) if field.name not in ("rounds", "device")]
        words = [f"--{name} {value}" for name in filters for value in getattr(self, name)]
        words += [f"--device {self.device}"] * (self.device != HOST)
        return " ".join(words + [f"--rounds {self.rounds}"] * (self.rounds < ROUNDS))

    @property
    def cases(self) -> list[Case]:
        return ops.CASES if self.device == HOST else list(gpu.cases(self.device))

    @property
    def peers(self) -> list[str]:
        known = peers.ALL if self.device == HOST else (peers.TORCH, peers.COMPILED)
        return [name for name in known if _keeps(self.peer, name) and name not in self.without]

    def has_type(self, name: str) -> bool:
        return _keeps([kind.lower() for kind in self.type], name.lower())


def tasks(selection: Selection) -> list[Task]:
    """Ops come last, because they change how the process allocates."""
    on_host = selection.device == HOST
    timer = Timer(selection.rounds) if on_host else Timer(selection.rounds, clock=_when_done)
    of_ops = selection.op or selection.rows or selection.shape or not on_host
    of_models = selection.model or selection.work
    chosen = [
        *(_model_tasks(selection, timer) if of_models or not of_ops else ()),
        *(_op_tasks(selection, timer) if of_ops or not of_models else ()),
    ]
    if not chosen:
        raise ValueError(f"nothing is measured with all of {selection}")
    return [Task("the machine's limits", partial(limits.measure, timer))] * on_host + chosen


def _when_done() -> float:
    wz.synchronize()
    return time.perf_counter()


def _op_tasks(selection: Selection, timer: Timer) -> Iterator[Task]:
    def run(case: Case) -> Iterator[Measurement]:
        peers.keep_freed_memory()
        with peers.configured(_installed(selection, peers.TORCH, peers.COMPILED, peers.NUMPY)):
            measurement = measure(case, selection.peers, timer)
        yield measurement

    for case in selection.cases:
        if (
            ("all" in selection.op or _keeps(selection.op, case.op))
            and _keeps(selection.rows, case.rows)
            and selection.has_type(case.type)
            and any(text.replace("x", "×") in case.shape for text in selection.shape or [""])
        ):
            yield Task(f"{case.name} {case.shape} × {case.rows} {case.type}", partial(run, case))


def _model_tasks(selection: Selection, timer: Timer) -> Iterator[Task]:
    def run(source: str, type: str, works: list[str]) -> Iterator[Measurement]:
        subject = Subject(source, type)
        for work in works:
            if work in WORKS:
                needed = (
                    [subject.peer] if type in PATCHED and subject.is_available else _installed(selection, subject.peer)
                )
                with peers.configured(needed):
                    measurement = speed.measure(subject, WORKS[work], selection.peers, timer)
                yield measurement
            elif not subject.is_available or type in PATCHED:
                continue
            elif work == "strain":
                yield from strain.measure(subject, timer)
            else:
                yield from (breakdown.measure(subject, is_prefill, timer) for is_prefill in (False, True))

    for source in [MODELS.get(name.upper(), name) for name in selection.model] or MODELS.values():
        is_default_large = source == _LARGE and not selection.model
        if _keeps(selection.work, "startup") and not is_default_large and (selection.work or not selection.type):
            yield Task(f"starting {speed.label(source)}", partial(startup.measure, source, timer.rounds))
        for type in _types(source, with_checkpoint=not is_default_large):
            works = [
                work
                for work in (*WORKS, "breakdown", "strain")
                if work in selection.work or (not selection.work and _ONLY_ON.get(work) in (None, (source, type)))
            ]
            if works and selection.has_type(type):
                yield Task(f"{speed.label(source)} {type}", partial(run, source, type, works))


def _types(source: str, with_checkpoint: bool) -> list[str]:
    if not source.endswith(".gguf"):
        return [*FILE_TYPES, *[CHECKPOINT, *PATCHED] * with_checkpoint]
    if not os.path.isfile(source):
        raise ValueError(f"--model needs a .gguf file to be on disk, got {source}")
    return ["GGUF"]


def _installed(selection: Selection, *names: str) -> list[str]:
    return [name for name in names if name in selection.peers and peers.is_installed(name)]


def _keeps(wanted: Collection[Any], value: Any) -> bool:
    return not wanted or value in wanted


def _require_known(option: str, given: Iterable[Any], known: Iterable[Any]) -> None:
    choices = list(dict.fromkeys(known))
    for value in given:
        if value not in choices:
            raise ValueError(f"--{option} needs to be {one_of(choices)}, got {value!r}")
