"""Times a pass of a few tokens with all their logits, beside one of a single token. Speculation lives on that ratio."""

from collections.abc import Iterator
from dataclasses import replace

import wootz as wz
from wootz.bench import limits
from wootz.bench.models.subject import QUANTIZED, Subject, label
from wootz.bench.results import OURS, Measurement
from wootz.bench.timing import Contender, Timer
from wootz.llm.engine.passes import Runner, Span
from wootz.llm.engine.state import own_layout

GROUP, ONE_ROW = "passes", "one row"
ROWS = (4, 8)
_CONTEXT = 128


def measure(subject: Subject, timer: Timer) -> Iterator[Measurement]:
    [ids] = subject.prompts(1, _CONTEXT + max(ROWS))
    runner = Runner(decoder := subject.model._decoder, own_layout(decoder, len(ids)))
    runner.feed(table := runner.cache.new_table(), ids, wanted=0)

    def replayed(rows: int) -> Contender:
        batch, logits = runner.batch([Span(table, _CONTEXT, ids[_CONTEXT:][:rows], rows)]), runner.new_logits(rows)
        with wz.capture() as graph:
            runner.forward(batch, logits)
        graph.replay()
        return Contender(graph.replay)

    # Short turns without a pause meet the same bandwidth, and keep the threads awake as a generation does.
    timer = replace(timer, rounds=5 * timer.rounds, turn_seconds=0, pause=lambda: None, patience=4 * timer.patience)
    one_row = replayed(1)
    for rows in ROWS:
        peak = limits.int8(subject.product_ops(rows, logits=rows)) if subject.type in QUANTIZED else {}
        times = timer.race({OURS: replayed(rows), ONE_ROW: one_row, **peak})
        measurement = Measurement(GROUP, "pass with all logits", label(subject.source), rows, subject.type)
        yield replace(measurement, limits={name: times.pop(name) for name in peak}, times=times)
