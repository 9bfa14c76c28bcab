"""Where a pass of a model spends its time: the calls of each op, replayed as a graph of their own.

The graphs follow each other without a pause, once each: the threads stay awake, and the other graphs push each
one's weights out of the cache, as within a pass. Activations come from elsewhere, so the sum is not the whole.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import wootz as wz
from wootz.bench.models.speed import WORKS
from wootz.bench.models.subject import Subject, label
from wootz.bench.results import Measurement
from wootz.bench.timing import Contender, Timer
from wootz.dispatch import calls
from wootz.llm.engine.passes import Runner
from wootz.llm.engine.state import own_layout

WHOLE = "whole pass"
_Call = tuple[Any, ...]  # the arguments of `calls.run`


def measure(subject: Subject, is_prefill: bool, timer: Timer) -> Measurement:
    length = WORKS["prefill"].context if is_prefill else 128
    name = f"prefill of {length}" if is_prefill else f"decode step after {length}"
    measurement = Measurement("breakdown", name, label(subject.source), type=subject.type)
    [ids] = subject.prompts(1, length)
    runner = Runner(decoder := subject.model._decoder, own_layout(decoder, length + 1))
    table = runner.cache.new_table()
    if not is_prefill:
        runner.feed(table, ids, wanted=0)
    recorded = _calls_of(lambda: wz.argmax(runner.feed(table, ids if is_prefill else ids[:1], 1, may_record=False)))

    parts = defaultdict(list)
    for call in recorded:
        op, arguments = call[:2]
        shape = " " + "×".join(map(str, arguments[1].shape)) if op.name.endswith("linear") else ""
        parts[op.name + shape].append(call)
    graphs = {WHOLE: recorded} | {f"{name} ({len(part)}×)": part for name, part in parts.items()}
    rounds = timer.rounds if is_prefill else 10 * timer.rounds
    timer = replace(timer, rounds=rounds, turn_seconds=0, pause=lambda: None)
    measurement.times = timer.race({name: Contender(_replayer(part)) for name, part in graphs.items()})
    return measurement


def _calls_of(function: Callable[[], object]) -> list[_Call]:
    """Runs them too, so that the buffers hold real values."""
    recorded = []

    def note(*call: Any) -> Any:
        recorded.append(call)
        with calls.intercepted(None):
            return calls.run(*call)

    with calls.intercepted(note):
        function()
    return recorded


def _replayer(recorded: list[_Call]) -> Callable[[], None]:
    with wz.capture() as graph:
        for call in recorded:
            calls.run(*call)
    return graph.replay
