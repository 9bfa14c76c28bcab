"""Times what requests gain from each other: by sharing passes as they arrive, and by reusing an earlier turn."""

import collections
import copy
import time
from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from wootz.bench import limits, peers
from wootz.bench.models.runners import Arrival, Server
from wootz.bench.models.speculation import PLAIN
from wootz.bench.models.subject import QUANTIZED, Subject, label
from wootz.bench.results import ABSENT, OURS, Measurement, Timing
from wootz.bench.timing import FEWEST_ROUNDS, Contender, Timer
from wootz.llm import Model
from wootz.llm.engine.request import Request
from wootz.llm.engine.sampler import GREEDY

ARRIVALS, SECOND_TURN, AFRESH = "arrivals", "second turn", "first turn"
REQUESTS, CONVERSATION = 16, 2000
_TURN = 6  # steps. Short turns let all contenders meet the same bandwidth.
_QUESTIONS = (
    "Where was it made?",
    "What went into the crucible?",
    "What did the blades look like?",
)


class _Wootz:
    def __init__(self, model: Model) -> None:
        self._engine = copy.copy(model)._engine()

    def serve(self, arrivals: list[Arrival]) -> Iterator[list[list[int]]]:
        requests = [Request(list(prompt), len(prompt) + count, GREEDY) for _, prompt, count in arrivals]
        step = 0
        while not all(request.is_over for request in requests):
            for arrival, request in zip(arrivals, requests, strict=True):
                if arrival.step == step:
                    self._engine.submit(request)
            self._engine.step()
            for request in requests:
                if request.error:
                    raise request.error
            step += 1
            yield [request.ids[request.prompt_tokens :] for request in requests]


def workload(subject: Subject, requests: int) -> list[Arrival]:
    """One arrives before each pass, with a prompt of 8 to 36 tokens, for an answer of 28 to 84."""
    rng = np.random.default_rng(0)
    prompts, answers = (rng.permutation(np.linspace(*ends, requests, dtype=int)) for ends in ((8, 36), (28, 84)))
    return [Arrival(step, subject.prompts(1, prompts[step])[0], int(answers[step])) for step in range(requests)]


def arrivals(subject: Subject, chosen: Collection[str], timer: Timer, requests: int = REQUESTS) -> Measurement:
    """The figure is new tokens over all the time, the prompts' included. One run is long enough to even out noise."""
    work, ours = workload(subject, requests), _Wootz(subject.model)
    tokens = sum(arrival.new_tokens for arrival in work)
    name = f"{requests} requests that arrive over time"
    measurement = Measurement(ARRIVALS, name, label(subject.source), 0, subject.type, tokens, "tokens")
    servers: dict[str, Server] = {OURS: ours}
    if subject.peer == peers.LLAMA and peers.LLAMA in chosen:
        if peers.is_installed(peers.LLAMA):
            variants = subject.llama_servers(requests, max(len(ids) + count for _, ids, count in work))
            servers[peers.LLAMA] = _fastest(variants, [Arrival(0, ids[:1], 1) for _, ids, _ in work], timer)
        else:
            measurement.missing[peers.LLAMA] = ABSENT
    # This loads the kernels for each size of the batch. The graphs of the timed run are still its own to record.
    _finish(_Wootz(subject.model), [Arrival(0, ids[:2], 1 + step) for step, ids, _ in work])
    steps = {name: server.serve(work) for name, server in servers.items()}
    plain = subject.model._generation(subject.prompts(1, 32), tokens, temperature=0)
    plain.step(), plain.step()

    seconds, plain_steps = dict.fromkeys([*steps, PLAIN], 0.0), 0
    while steps:
        for name, own in list(steps.items()):
            timer.pause()
            start = timer.clock()
            if not all(next(own, None) for _ in range(_TURN)):
                del steps[name]
            seconds[name] += timer.clock() - start
        seconds[PLAIN] += replace(timer, turn_seconds=0).turn(lambda: [plain.step() for _ in range(_TURN)])
        plain_steps += _TURN
    seconds[PLAIN] *= tokens / plain_steps
    measurement.times = {name: Timing([spent]) for name, spent in seconds.items()}
    if subject.type in QUANTIZED:
        rows = tokens + sum(len(arrival.prompt) - 1 for arrival in work)
        measurement.limits = timer.race(limits.int8(subject.product_ops(rows, logits=tokens)))
    return measurement


def _fastest(variants: list[Server], trial: list[Arrival], timer: Timer) -> Server:
    """A short trial chooses, since the whole work would take each variant half a minute."""
    contenders = {str(n): Contender(partial(_finish, server, trial)) for n, server in enumerate(variants)}
    times = replace(timer, rounds=FEWEST_ROUNDS, turn_seconds=0).race(contenders)
    return variants[int(min(times, key=lambda name: times[name].median))]


def _finish(server: Server, work: list[Arrival]) -> None:
    collections.deque(server.serve(work), maxlen=0)


def second_turn(subject: Subject, length: int = CONVERSATION) -> Measurement:
    """The first turn is the shorter, so without reuse the second would take longer than it does."""
    name = f"first token of a second turn after {length} tokens"
    measurement = Measurement(SECOND_TURN, name, label(subject.source), type=subject.type)
    if subject.model.max_context < length + 200:
        measurement.missing[OURS] = f"needs a context of {length + 200}"
        return measurement
    model = copy.copy(subject.model)

    def turn(chat: list[dict[str, str]], max_tokens: int) -> tuple[float, str]:
        start = time.perf_counter()  # the template and the tokenizer count too
        stream = model.stream(chat, max_tokens=max_tokens, temperature=0)
        first = next(stream, "")
        return time.perf_counter() - start, first + "".join(stream)

    turn([{"role": "user", "content": _QUESTIONS[-1] * 8}], 2)  # which loads the kernels
    first = [{"role": "user", "content": model.decode(subject.text(length)) + "\n\nWhat is this text about?"}]
    afresh, answer = turn(first, 24)
    later = [
        [*first, {"role": "assistant", "content": answer}, {"role": "user", "content": text}] for text in _QUESTIONS
    ]
    # The later rounds also find the few tokens that open the question, so the slowest counts.
    measurement.times = {OURS: Timing([max(turn(chat, 1)[0] for chat in later)]), AFRESH: Timing([afresh])}
    return measurement
