"""A model under strain, each time beside itself as usual: a crowded machine, ten times the job, and Ctrl-C."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial

import wootz as wz
from wootz.bench.models.runners import Wootz
from wootz.bench.models.speed import WORKS, Work, contender
from wootz.bench.models.subject import Subject, label
from wootz.bench.results import OURS, Measurement, Timing
from wootz.bench.timing import Contender, Timer
from wootz.core.host import usable_cores
from wootz.llm.blocks.attention import Attention

GROUP, USUAL = "strain", "as usual"
CROWDED = ("decode on twice as many threads as cores", "decode beside a busy process")
LARGE = ("prefill of 5120, beside one of 512", "decode of 80 sequences, beside 8")
INTERRUPTED = "answering Ctrl-C in a prefill of 5120"
_LONG = 10 * WORKS["prefill"].context
# It ends with its parent, so that a killed benchmark leaves no core busy.
_SPIN = "import os\nparent = os.getppid()\nprint()\nwhile os.getppid() == parent: sum(range(100_000))"


def measure(subject: Subject, timer: Timer) -> Iterator[Measurement]:
    named = partial(Measurement, GROUP, shape=label(subject.source), type=subject.type)
    if subject.model.max_context <= _LONG:
        yield named(LARGE[0], missing={OURS: f"needs a context of more than {_LONG}"})
        return
    race = WORKS["prefill"].timer(timer).race

    def running(work: Work, scale: float = 1) -> Contender:
        runner = Wootz(subject.model)
        runner.prepare(subject.prompts(work.sequences, work.context))
        return Contender(contender(subject, runner, work, 2 + work.steps * timer.rounds).call, scale)

    decode = WORKS["decode"]._replace(steps=32)
    for name, strain in zip(CROWDED, (_extra_threads, _busy_neighbour), strict=True):
        with strain() as during:
            strained = Contender(partial(during, running(decode).call))
            yield named(name, work=decode.steps, unit="tokens", times=race({OURS: strained, USUAL: running(decode)}))

    short, flops = WORKS["prefill"], _flops(subject, _LONG)
    pair = {OURS: running(short._replace(context=_LONG)), USUAL: running(short, flops / _flops(subject, short.context))}
    prefill, long_times = pair[OURS].call, race(pair)
    yield named(LARGE[0], work=flops / 1e9, unit="GFLOP", times=long_times)
    few = WORKS["batch"]
    pair = {OURS: running(few._replace(sequences=10 * few.sequences)), USUAL: running(few, 10)}
    yield named(LARGE[1], work=10 * few.sequences * few.steps, unit="tokens", times=race(pair))

    whole = long_times[OURS].median
    delays = [whole * 0.7 * (number + 1) / timer.rounds for number in range(timer.rounds)]
    yield named(INTERRUPTED, times={OURS: Timing([_interrupt(prefill, delay) for delay in delays])})


def _flops(subject: Subject, tokens: int) -> float:
    blocks = [branch.block for layer in subject.model._decoder.architecture.layers for branch in layer.branches]
    channels = sum(block.heads * block.head_dim for block in blocks if isinstance(block, Attention))
    return subject.product_ops(tokens, logits=1) + 2 * tokens * tokens * channels


@contextlib.contextmanager
def _extra_threads() -> Iterator[Callable[[Callable[[], object]], None]]:
    """Like `_busy_neighbour`, it gives a function that makes a call under that strain."""

    def during(call: Callable[[], object]) -> None:
        usual = wz.get_num_threads()
        wz.set_num_threads(2 * usable_cores())
        try:
            call()
        finally:
            wz.set_num_threads(usual)

    yield during


@contextlib.contextmanager
def _busy_neighbour() -> Iterator[Callable[[Callable[[], object]], None]]:
    def during(call: Callable[[], object]) -> None:
        neighbour.send_signal(signal.SIGCONT)
        call()
        neighbour.send_signal(signal.SIGSTOP)

    with subprocess.Popen([sys.executable, "-uc", _SPIN], stdout=subprocess.PIPE) as neighbour:
        try:
            assert neighbour.stdout is not None
            neighbour.stdout.read(1)
            neighbour.send_signal(signal.SIGSTOP)
            yield during
        finally:
            neighbour.kill()


def _interrupt(call: Callable[[], object], delay: float) -> float:
    """The seconds from the signal to the exception."""
    sender = threading.Timer(delay, os.kill, (os.getpid(), signal.SIGINT))
    usual, start = signal.signal(signal.SIGINT, signal.default_int_handler), time.perf_counter()
    try:
        sender.start()
        while True:
            call()
    except KeyboardInterrupt:
        return time.perf_counter() - start - delay
    finally:
        sender.cancel()
        signal.signal(signal.SIGINT, usual)
