"""Which measurements a run makes, and in what order."""

import math
import os
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any, NamedTuple

import wootz as wz
from wootz.bench import limits, ops, peers, random_experts
from wootz.bench.models import (
    breakdown,
    cache,
    hybrids,
    loading,
    passes,
    patched,
    requests,
    serving,
    speculation,
    speed,
    startup,
    strain,
)
from wootz.bench.models.speed import WORKS
from wootz.bench.models.subject import CHECKPOINT, FILE_TYPES, FURTHER_TYPES, PATCHED, QUANTIZED, Subject, label
from wootz.bench.ops import experts, gpu, overhead, recurrent
from wootz.bench.ops.case import Case
from wootz.bench.ops.measure import measure
from wootz.bench.results import PARTS, Measurement
from wootz.bench.timing import ROUNDS, Timer
from wootz.core.device import HOST
from wootz.core.dtypes import one_of

MODELS = {size: f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B")}
_SMALL, _MEDIUM, _LARGE = MODELS.values()
_LARGE_MODEL, _SMALL_MODELS, _ROWWISE, _PRODUCTS, _HYBRID, _EXPERTS = PARTS
_WITH_EXPERTS = {"1B-A400M": "ibm-granite/granite-3.1-1b-a400m-instruct", "30B-A3B": random_experts.NAME}
# Unless they are asked for by name, these take too long to run on every file.
_ONLY_ON = {
    "long": (_SMALL, "Q8_0"),
    "batch": (_MEDIUM, "Q4_0"),
    "passes": (_LARGE, "Q4_K_M"),
    "cache": (_LARGE, "Q4_K_M"),
    "speculation": (_LARGE, "Q4_K_M"),
    "arrivals": (_LARGE, "Q4_K_M"),
    "turn": (_LARGE, "Q4_K_M"),
    "serve": (_LARGE, "Q4_K_M"),
    "load": (_LARGE, "Q4_K_M"),
    "quantize": (_LARGE, "BF16"),
    "breakdown": (_SMALL, "Q8_0"),
    "strain": (_SMALL, "Q8_0"),
}
_WITH_OPENVINO = {(_MEDIUM, "Q4_0"), *((_LARGE, type) for type in FILE_TYPES[1:])}
_FILE_WORK = tuple(dict.fromkeys([*WORKS, *_ONLY_ON]))
_ALL_WORK = (*_FILE_WORK, "startup", "patch")
_PATIENCE = 1.0  # seconds, for an op


class Task(NamedTuple):
    title: str
    run: Callable[[], Iterable[Measurement]]


@dataclass(frozen=True)
class Selection:
    """The command's filters, each named as its option. One that is empty keeps everything."""

    part: Collection[str] = ()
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
        types = [*(case.type for case in self.cases), *map(str.lower, FILE_TYPES + FURTHER_TYPES)]
        types += [CHECKPOINT, *PATCHED]
        for option, given, known in (
            ("part", self.part, PARTS),
            ("op", self.op, ["all", *(case.op for case in self.cases)]),
            ("rows", self.rows, sorted(case.rows for case in self.cases if case.rows)),
            ("work", self.work, _ALL_WORK),
            ("type", map(str.lower, self.type), types),
            ("peer", self.peer, [*peers.ALL, "none"]),
            ("without", self.without, peers.ALL),
        ):
            _require_known(option, given, known)

    def __str__(self) -> str:
        filters = [field.name for field in fields(self) if field.name not in ("rounds", "device")]
        words = [f"--{name} {value}" for name in filters for value in getattr(self, name)]
        if self.device != HOST:
            words.append(f"--device {self.device}")
        if self.rounds < ROUNDS:
            words.append(f"--rounds {self.rounds}")
        return " ".join(words)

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
    timer = Timer(selection.rounds, patience=_PATIENCE if selection.rounds <= ROUNDS else math.inf)
    timer = timer if on_host else replace(timer, clock=_when_done)
    of_ops = selection.op or selection.rows or selection.shape or not on_host
    of_models = selection.model or selection.work
    chosen = [
        *(_model_tasks(selection, timer) if of_models or not of_ops else ()),
        *(_hybrid_tasks(selection, timer) if of_models or not of_ops else ()),
        *(_patch_tasks(selection, timer) if of_models or not of_ops else ()),
        *(_op_tasks(selection, timer) if of_ops or not of_models else ()),
    ]
    if not chosen:
        raise ValueError(f"nothing is measured with all of {selection}")
    return [Task("the machine's limits", partial(limits.measure, timer)), *chosen] if on_host else chosen


def _when_done() -> float:
    wz.synchronize()
    return time.perf_counter()


def _op_tasks(selection: Selection, timer: Timer) -> Iterator[Task]:
    def run(case: Case) -> Iterator[Measurement]:
        peers.keep_freed_memory()
        with peers.configured(_installed(selection, peers.TORCH, peers.COMPILED, peers.NUMPY, peers.TRANSFORMERS)):
            measurement = measure(case, selection.peers, timer)
        yield measurement

    for case in selection.cases:
        if (
            ("all" in selection.op or _keeps(selection.op, case.op))
            and _keeps(selection.part, _part_of(case))
            and _keeps(selection.rows, case.rows)
            and selection.has_type(case.type)
            and any(text.replace("x", "×") in case.shape for text in selection.shape or [""])
        ):
            yield Task(f"{case.name} {case.shape} × {case.rows} {case.type}", partial(run, case))


def _part_of(case: Case) -> str:
    if case.family == experts.FAMILY:
        return _EXPERTS
    if case.family in (recurrent.RECURRENT, recurrent.GATES):
        return _HYBRID
    return _PRODUCTS if "linear" in case.op or "attention" in case.op else _ROWWISE


def _hybrid_tasks(selection: Selection, timer: Timer) -> Iterator[Task]:
    works = [WORKS[work] for work in ("prefill", "decode") if _keeps(selection.work, work)]

    def run(name: str) -> Iterator[Measurement]:
        subject = hybrids.RandomSubject(name, hybrids.TYPE)
        for work in works:
            yield from speed.measure(subject, work, set(selection.peers) - {peers.OPENVINO}, timer)

    if works and not selection.model and _keeps(selection.part, _HYBRID) and selection.has_type(hybrids.TYPE):
        yield from (Task(f"{name} {hybrids.TYPE}", partial(run, name)) for name in hybrids.MODELS)


def _patch_tasks(selection: Selection, timer: Timer) -> Iterator[Task]:
    if not _keeps(selection.work, "patch") or (selection.model and not selection.work):
        return
    named = MODELS | _WITH_EXPERTS
    parts = {_SMALL: _SMALL_MODELS, _WITH_EXPERTS["1B-A400M"]: _EXPERTS, patched.QWEN: _HYBRID}
    types = [type for type in PATCHED if selection.has_type(type)]
    for source in [named.get(name.upper(), name) for name in selection.model] or parts:
        if types and _keeps(selection.part, parts.get(source, _SMALL_MODELS)):
            yield Task(f"{label(source)} beside the runner", partial(patched.measure, source, types, timer))
    if not (selection.model or selection.type) and _keeps(selection.part, _ROWWISE):
        yield Task(overhead.GROUP, partial(overhead.measure, timer))


def _model_tasks(selection: Selection, timer: Timer) -> Iterator[Task]:
    def run(source: str, type: str, works: list[str]) -> Iterator[Measurement]:
        subject = Subject(source, type)
        for work in works:
            yield from _measure_work(subject, work, selection, timer)

    named = MODELS | _WITH_EXPERTS
    for source in [named.get(name.upper(), name) for name in selection.model] or named.values():
        part = _EXPERTS if source in _WITH_EXPERTS.values() else _LARGE_MODEL if source == _LARGE else _SMALL_MODELS
        if not _keeps(selection.part, part):
            continue
        if part == _EXPERTS:
            if selection.has_type("Q4_K_M") and (works := _works(selection, source, "Q4_K_M")):
                yield Task(f"{label(source)} Q4_K_M", partial(run, source, "Q4_K_M", works))
            continue
        # A larger model's checkpoint runs only if a filter names the model, and 1.7B's only if one names the work too.
        has_checkpoint = source == _SMALL or bool(selection.model)
        if source == _LARGE:
            has_checkpoint = has_checkpoint and bool(selection.type or "startup" in selection.work)
        if _keeps(selection.work, "startup") and has_checkpoint and (selection.work or not selection.type):
            yield Task(f"starting {label(source)}", partial(startup.measure, source, timer.rounds))
        for type in _types(source, has_checkpoint):
            if selection.has_type(type) and (works := _works(selection, source, type)):
                yield Task(f"{label(source)} {type}", partial(run, source, type, works))


def _works(selection: Selection, source: str, type: str) -> list[str]:
    if selection.work:
        works = [work for work in _FILE_WORK if work in selection.work]
    else:
        works = [work for work in _FILE_WORK if _ONLY_ON.get(work) in (None, (source, type))]
    if (source, type) == (_LARGE, "BF16") and not selection.type:  # it is only the source of the others
        works = [work for work in works if work == "quantize"]
    if type in (CHECKPOINT, *PATCHED):
        works = [work for work in works if work not in ("load", "quantize")]
    if source == random_experts.NAME:  # it has no tokenizer
        works = [work for work in works if work not in ("speculation", "turn")]
    return [work for work in works if work != "quantize" or type not in QUANTIZED]


def _measure_work(subject: Subject, work: str, selection: Selection, timer: Timer) -> Iterable[Measurement]:
    if work in WORKS:
        is_patched = subject.type in PATCHED and subject.is_available
        with peers.configured([subject.peer] if is_patched else _installed(selection, subject.peer)):
            return speed.measure(subject, WORKS[work], _peers_of(subject, work, selection), timer)
    if not subject.is_available or subject.type in PATCHED:
        return []
    match work:
        case "passes":
            return passes.measure(subject, timer)
        case "cache":
            return [cache.measure(subject, timer)]
        case "speculation":
            has_draft = subject.source in (_MEDIUM, _LARGE) and subject.peer == peers.LLAMA
            return speculation.measure(subject, Subject(_SMALL, "Q8_0").path if has_draft else None)
        case "arrivals":
            return [requests.arrivals(subject, selection.peers, timer)]
        case "turn":
            return [requests.second_turn(subject)]
        case "serve":
            return serving.measure(subject, selection.peers, timer)
        case "load":
            return [loading.measure(subject, selection.peers, timer)]
        case "quantize":
            return loading.quantizing(subject, timer)
        case "strain":
            return strain.measure(subject, timer)
    return (breakdown.measure(subject, is_prefill, timer) for is_prefill in (False, True))


def _peers_of(subject: Subject, work: str, selection: Selection) -> list[str]:
    """OpenVINO takes long to load a file, so it meets only some of our own, unless it is named."""
    is_usual = (subject.source, subject.type) in _WITH_OPENVINO or subject.source not in (
        MODELS | _WITH_EXPERTS
    ).values()
    if peers.OPENVINO in selection.peer or (is_usual and work in ("prefill", "decode")):
        return selection.peers
    return [peer for peer in selection.peers if peer != peers.OPENVINO]


def _types(source: str, with_checkpoint: bool) -> list[str]:
    if not source.endswith(".gguf"):
        files = FILE_TYPES + FURTHER_TYPES if source == _LARGE else FILE_TYPES
        return [*files, CHECKPOINT, *PATCHED] if with_checkpoint else [*files]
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
