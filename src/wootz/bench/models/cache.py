"""Times a decode step after a long context with an int8 cache, beside one with a float16 cache.

The caches are filled with made-up values: a prefill of that length would take minutes, and the time is the same.
"""

from dataclasses import replace

import numpy as np

import wootz as wz
from wootz.bench.models.subject import Subject, label
from wootz.bench.results import OURS, Measurement
from wootz.bench.timing import Contender, Timer
from wootz.core.dtypes import DType, float16, float32, int8
from wootz.llm.engine.passes import Runner, Span
from wootz.llm.engine.state import CHUNK, own_layout

GROUP, FLOAT16 = "cache", "float16 cache"
CONTEXT = 16384


def measure(subject: Subject, timer: Timer, context: int = CONTEXT) -> Measurement:
    timer = replace(timer, rounds=2 * timer.rounds, turn_seconds=0, pause=lambda: None, patience=4 * timer.patience)
    times = timer.race({OURS: _step(subject, int8, context), FLOAT16: _step(subject, float16, context)})
    name = f"decode step after {context} with an int8 cache"
    return Measurement(GROUP, name, label(subject.source), type=subject.type, times=times)


def _step(subject: Subject, kv_dtype: DType, context: int) -> Contender:
    decoder, rng = replace(subject.model._decoder, kv_dtype=kv_dtype), np.random.default_rng(0)
    runner = Runner(decoder, own_layout(decoder, context + 1))
    table = runner.cache.new_table()
    while count := min(CHUNK, context + 1 - table.length):
        runner.cache.reserve(table, count)
        runner.cache.advance(table, count)
    runner.prepare_storage()
    for array in (array for layer in runner.storage.layers for array in layer.values()):
        largest = {int8: 127, float16: 1, float32: 1 / 127}[array.dtype]
        array[...] = (largest * rng.uniform(-1, 1, array.shape[-1])).astype(array.dtype)
    batch, logits = runner.batch([Span(table, context, subject.text(1), 1)]), runner.new_logits(1)
    with wz.capture() as graph:  # RoPE's tables may be shorter than this context
        runner.forward(batch._replace(positions=np.zeros_like(batch.positions)), logits)
    graph.replay()
    return Contender(graph.replay)
