"""Tokens per second of one model file, in wootz and in the peers that read the same file."""

import itertools
from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

import wootz as wz
from wootz.bench import limits, peers
from wootz.bench.models.runners import Generator, Runner, Wootz
from wootz.bench.models.subject import PATCHED, QUANTIZED, Subject, label
from wootz.bench.ops.case import is_close
from wootz.bench.results import ABSENT, OURS, Measurement
from wootz.bench.timing import Contender, Timer

ROUNDED = "BF16 with dtype=bfloat16"  # the type of a measurement in which we round activations as llama.cpp does
_CHECKED_TOKENS = 24
_TOLERANCE = 0.2  # on centred logits: two ways of rounding activations to 8 bits differ by a few percent
_OF_4_BITS = 0.6  # against a peer that is not quantized; unrelated logits differ by 1.4
_DRAWN, _WORST_RANK = 4, 10  # a peer without logits draws so many tokens, each among so many of our likeliest


class Work(NamedTuple):
    title: str
    context: int
    sequences: int = 1
    steps: int = 0  # of decoding, in one turn; without any, the prefill is what is timed

    def timer(self, of_ops: Timer) -> Timer:
        """One call makes a turn, so that all contexts grow alike. Decode follows the bandwidth, and needs longer."""
        return replace(of_ops, turn_seconds=0, patience=of_ops.patience * (16 if self.steps else 4))


WORKS = {
    "prefill": Work("prefill of 512", 512),
    "decode": Work("decode", 32, steps=16),
    "long": Work("decode after 2048", 2048, steps=8),
    "batch": Work("decode of 8 sequences", 16, sequences=8, steps=4),
}


def measure(subject: Subject, work: Work, chosen: Collection[str], timer: Timer) -> list[Measurement]:
    """Gives a measurement for each way in which we run the file. They share the peers' turns."""
    tokens = work.sequences * (work.steps or work.context)
    measurement = Measurement("model", work.title, label(subject.source), 0, subject.type, tokens, "tokens")
    readers = (subject.peer, peers.OPENVINO) if subject.peer == peers.LLAMA else (subject.peer,)
    measurement.missing = {peer: ABSENT for peer in readers if peer in chosen and not peers.is_installed(peer)}
    present = [peer for peer in readers if peer in chosen and peer not in measurement.missing]
    if not subject.is_available:
        measurement.missing[OURS] = (
            "needs transformers" if subject.type in PATCHED else "making the file needs gguf and llama-cpp-python"
        )
        return [measurement]
    budget = 2 + work.steps * timer.rounds
    if (length := max(work.context + budget, _CHECKED_TOKENS + _DRAWN)) > subject.model.max_context:
        measurement.missing[OURS] = f"needs a context of {length}, and the model has {subject.model.max_context}"
        return [measurement]

    ours = {subject.type: subject.ours()}
    if subject.type == "BF16" and not work.steps:
        ours[ROUNDED] = Wootz(wz.llm.load(subject.path, dtype="bfloat16"))
    rivals = subject.rivals(work.sequences, length) if subject.peer in present else {}
    tolerance = _OF_4_BITS if subject.type == "patched-q4_0" else _TOLERANCE
    if fault := disagreement(subject.text(_CHECKED_TOKENS), ours.values(), rivals, tolerance):
        return [replace(measurement, type=type, fault=fault) for type in ours]

    for runner in ours.values():
        if isinstance(runner, Wootz) and not work.steps:
            runner.prepare(subject.prompts(work.sequences, work.context))
    contenders = {name: contender(subject, runner, work, budget) for name, runner in (ours | rivals).items()}
    if subject.type in PATCHED:  # the targets name both types, so neither leaves the rounds
        contenders = {name: each._replace(optional=False) for name, each in contenders.items()}
    if peers.OPENVINO in present:
        try:
            contenders[peers.OPENVINO] = _in_openvino(subject, work, budget)
        except RuntimeError as error:  # it reads few families and formats
            measurement.missing[peers.OPENVINO] = peers.reason(error)
    ceiling = _limits(subject, work)
    timings = work.timer(timer).race(contenders | ceiling, list(rivals))
    measurement.limits = {name: timings.pop(name) for name in ceiling}
    own = {type: timings.pop(type) for type in ours}
    return [replace(measurement, type=type, times={OURS: timing, **timings}) for type, timing in own.items()]


def contender(subject: Subject, runner: Generator, work: Work, budget: int) -> Contender:
    if not work.steps:
        return Contender(lambda: next(runner.generate(subject.prompts(work.sequences, work.context), 1)), optional=True)
    steps = runner.generate(subject.prompts(work.sequences, work.context), budget)
    next(steps), next(steps)  # the prefill, and the step that builds a graph
    return Contender(lambda: list(itertools.islice(steps, work.steps)), optional=True)


def disagreement(
    ids: list[int], ours: Collection[Runner], rivals: dict[str, Runner], tolerance: float = _TOLERANCE
) -> str:
    our_logits = [runner.logits(ids) for runner in ours]
    for name, rival in rivals.items():
        theirs = rival.logits(ids)
        if not all(is_close(own - own.mean(), theirs - theirs.mean(), tolerance) for own in our_logits):
            return f"the logits differ from those of {name}"
    return ""


def _in_openvino(subject: Subject, work: Work, budget: int) -> Contender:
    pipeline, ids = subject.openvino(), subject.text(_CHECKED_TOKENS)
    drawn = [token for [token] in pipeline.generate([ids], _DRAWN)]
    for logits, token in zip(subject.model.logits(ids + drawn[:-1])[-_DRAWN:], drawn, strict=True):
        if (logits > logits[token]).sum() >= _WORST_RANK:
            raise RuntimeError("its result is wrong")
    timed = contender(subject, pipeline, work, budget)
    if not work.steps:
        timed.call()  # it compiles kernels for each new shape
    return timed


def _limits(subject: Subject, work: Work) -> dict[str, Contender]:
    if work == WORKS["decode"] and subject.peer == peers.LLAMA:
        return limits.read(work.steps * subject.bytes_per_token())
    if work == WORKS["prefill"] and subject.type in QUANTIZED:
        return limits.int8(subject.product_ops(work.context, logits=1))
    return {}
