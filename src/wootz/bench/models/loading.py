"""Times the loading of a GGUF file from the page cache. A first token ends it, so that no work can be put off."""

import gc
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import wootz as wz
from wootz.bench import peers
from wootz.bench.models.runners import Generator, Wootz
from wootz.bench.models.subject import Subject, label
from wootz.bench.results import ABSENT, OURS, Measurement, Timing
from wootz.bench.timing import Contender, Timer
from wootz.ops.formats.rounding import FORMATS

GROUP, LOADING, QUANTIZING = "loading", "loading, to a first token", "quantizing while loading"
_PROMPT = [[0]]
_DEFAULT_CONTEXT = 512  # llama.cpp's


def measure(subject: Subject, chosen: Collection[str], timer: Timer) -> Measurement:
    measurement, path = Measurement(GROUP, LOADING, label(subject.source), type=subject.type), subject.path
    loaders: dict[str, Callable[[], Generator]] = {OURS: partial(_in_wootz, path)}
    if peers.LLAMA in chosen and peers.is_installed(peers.LLAMA):
        from wootz.bench.models import llama

        loaders[peers.LLAMA] = lambda: llama.Context(llama.File(path), True, 1, _DEFAULT_CONTEXT)
    elif peers.LLAMA in chosen:
        measurement.missing[peers.LLAMA] = ABSENT
    for load in loaders.values():  # fills the page cache, and loads the kernels
        next(load().generate(_PROMPT, 1))
    return replace(measurement, times=_race(loaders, replace(timer, patience=4 * timer.patience)))


def quantizing(subject: Subject, timer: Timer) -> Iterator[Measurement]:
    """Gives the speed of a whole `load` with each `quantize`, in bytes of the file. The median drops a cold round."""
    path = subject.path
    for format in FORMATS:
        times = _race({OURS: partial(_in_wootz, path, format)}, timer)
        size = path.stat().st_size / 1e9
        yield Measurement(GROUP, QUANTIZING, label(subject.source), 0, f"{subject.type} to {format}", size, "GB", times)


def _in_wootz(path: Path, quantize: str | None = None) -> Generator:
    return Wootz(wz.llm.load(path, quantize=quantize))


def _race(loaders: dict[str, Callable[[], Generator]], timer: Timer) -> dict[str, Timing]:
    loaded: list[Generator] = []

    def first_token(load: Callable[[], Generator]) -> None:
        loaded.append(load())
        next(loaded[-1].generate(_PROMPT, 1))

    def unload() -> None:
        loaded.clear()
        gc.collect()
        timer.pause()

    contenders = {name: Contender(partial(first_token, load)) for name, load in loaders.items()}
    return replace(timer, turn_seconds=0, pause=unload).race(contenders)
