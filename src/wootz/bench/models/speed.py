"""Tokens per second of one model file, in wootz and in the peer that reads the same file."""

import itertools
from collections.abc import Collection
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import wootz as wz
from wootz.bench import gguf_files, limits, peers
from wootz.bench.models.runners import Prompts, Runner, Transformers, Wootz
from wootz.bench.ops.case import is_close
from wootz.bench.results import ABSENT, OURS, Measurement
from wootz.bench.timing import Contender, Timer
from wootz.llm import Model

FILE_TYPES = ("BF16", "Q8_0", "Q4_K_M", "Q4_0")
CHECKPOINT = "safetensors"  # the type of a model as it was published
# And those of it in transformers, in bfloat16, with the options of `patch`.
PATCHED: dict[str, dict[str, str]] = {"patched": {}, "patched-q4_0": {"quantize": "q4_0"}}
_TEXT = (
    "Wootz steel was made in southern India by sealing iron and leaves in a clay crucible, and heating it "
    "until the metal took up carbon and melted. Traders carried the cakes west, where smiths forged them into "
    "blades whose surface showed a pattern like flowing water. "
)
_CHECKED_TOKENS = 24
_TOLERANCE = 0.2  # on centred logits: two ways of rounding activations to 8 bits differ by a few percent
_OF_4_BITS = 0.6  # against a peer that is not quantized; unrelated logits differ by 1.4


class Work(NamedTuple):
    title: str
    context: int
    sequences: int = 1
    steps: int = 0  # of decoding, in one turn; without any, the prefill is what is timed


WORKS = {
    "prefill": Work("prefill of 512", 512),
    "decode": Work("decode", 32, steps=16),
    "long": Work("decode after 2048", 2048, steps=8),
    "batch": Work("decode of 8 sequences", 16, sequences=8, steps=4),
}


def label(source: str) -> str:
    return Path(source).name.removesuffix("-Instruct")


class Subject:
    """A model as one type of file. It loads when first needed."""

    def __init__(self, source: str, type: str) -> None:
        self.source, self.type = source, type
        self.peer = peers.TRANSFORMERS if type in (CHECKPOINT, *PATCHED) else peers.LLAMA
        self._is_made = type in gguf_files.TYPES

    @property
    def is_available(self) -> bool:
        return not (self._is_made or self.type in PATCHED) or peers.is_installed(self.peer)

    @cached_property
    def path(self) -> Path:
        return gguf_files.gguf_file(self.source, self.type) if self._is_made else Path(self.source)

    @cached_property
    def model(self) -> Model:
        return wz.llm.load(self.source if self.peer == peers.TRANSFORMERS else self.path)

    def prompts(self, count: int, length: int) -> Prompts:
        ids = self.model.encode(_TEXT)
        return [list(itertools.islice(itertools.cycle(ids), row, row + length)) for row in range(count)]

    def ours(self) -> Runner:
        return Transformers(self.source, "bfloat16", PATCHED[self.type]) if self.type in PATCHED else Wootz(self.model)

    def rivals(self, sequences: int, length: int) -> dict[str, Runner]:
        if self.type in PATCHED:
            return {f"{self.peer} {dtype}": Transformers(self.source, dtype) for dtype in ("bfloat16", "float32")}
        if self.peer == peers.TRANSFORMERS:
            return {f"{self.peer} float32": Transformers(self.source)}
        from wootz.bench.models import llama

        file = llama.File(self.path)
        return {
            f"{self.peer} flash {'on' if flash else 'off'}": llama.Context(file, flash, sequences, length)
            for flash in (True, False)
        }


def measure(subject: Subject, work: Work, chosen: Collection[str], timer: Timer) -> Measurement:
    tokens = work.sequences * (work.steps or work.context)
    measurement = Measurement("model", work.title, label(subject.source), 0, subject.type, tokens, "tokens")
    if subject.peer in chosen and not peers.is_installed(subject.peer):
        measurement.missing[subject.peer] = ABSENT
    if not subject.is_available:
        measurement.missing[OURS] = (
            "needs transformers" if subject.type in PATCHED else "making the file needs gguf and llama-cpp-python"
        )
        return measurement
    budget = 2 + work.steps * timer.rounds
    if (length := max(work.context + budget, _CHECKED_TOKENS)) > subject.model.max_context:
        measurement.missing[OURS] = f"needs a context of {length}, and the model has {subject.model.max_context}"
        return measurement

    ours = subject.ours()
    has_peer = subject.peer in chosen and not measurement.missing
    rivals = subject.rivals(work.sequences, length) if has_peer else {}
    [ids] = subject.prompts(1, _CHECKED_TOKENS)
    logits = ours.logits(ids)
    for name, rival in rivals.items():
        theirs = rival.logits(ids)
        if not is_close(
            logits - logits.mean(), theirs - theirs.mean(), _TOLERANCE if subject.type != "patched-q4_0" else _OF_4_BITS
        ):
            measurement.fault = f"the logits differ from those of {name}"
            return measurement

    prompts = subject.prompts(work.sequences, work.context)
    if not work.steps and subject.type not in PATCHED:
        subject.model._generation(prompts, 1, temperature=0).prepare()
    runners: dict[str, Runner] = {OURS: ours, **rivals}
    contenders = {name: contender(runner, work, prompts, budget) for name, runner in runners.items()}
    if subject.type in PATCHED:  # the targets name both types, so neither leaves the rounds
        contenders = {name: each._replace(optional=False) for name, each in contenders.items()}
    is_streaming = work == WORKS["decode"] and subject.peer == peers.LLAMA
    ceiling = limits.read(work.steps * subject.path.stat().st_size) if is_streaming else {}
    # One call a turn, so that all contexts grow alike.
    timings = replace(timer, turn_seconds=0).race(contenders | ceiling, list(rivals))
    measurement.limits = {name: timings.pop(name) for name in ceiling}
    measurement.times = timings
    return measurement


def contender(runner: Runner, work: Work, prompts: Prompts, budget: int) -> Contender:
    if not work.steps:
        return Contender(lambda: next(runner.generate(prompts, 1)), optional=True)
    steps = runner.generate(prompts, budget)
    next(steps), next(steps)  # the prefill, and the step that builds a graph
    return Contender(lambda: list(itertools.islice(steps, work.steps)), optional=True)
