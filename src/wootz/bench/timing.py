"""Times contenders in alternating rounds, so that a machine's drifting speed touches them all alike."""

import contextlib
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from wootz.bench.results import Timing

ROUNDS = 7
FEWEST_ROUNDS = 3  # that have a median
FAR_BEHIND = 3  # a peer that takes so many times as long as the best one cannot be the best by noise
_BEHIND = 1.5  # nor can one whose best turn takes so many times as long as the best one's worst
_LONG_CALL = 0.25  # seconds
_VERY_LONG_CALL, _NOISE = 2, 1.1  # a call of so many seconds evens out noise, to about this factor
_LONGEST_SPIN = 0.5
_THREADS = Path("/proc/self/task")


class Contender(NamedTuple):
    call: Callable[[], object]
    scale: float = 1.0  # the measured work, as a multiple of one call's
    optional: bool = False  # a peer that matters only if it is the fastest


def settle() -> None:
    """Wait until the last contender's threads stop spinning: OpenBLAS and ONNX Runtime take over 0.1 s."""
    if not _THREADS.is_dir():
        return time.sleep(_LONGEST_SPIN / 2)
    deadline = time.perf_counter() + _LONGEST_SPIN
    while _running_threads() > 1 and time.perf_counter() < deadline:
        time.sleep(0.001)


def _running_threads() -> int:
    count = 0
    for thread in _THREADS.iterdir():
        with contextlib.suppress(OSError):  # it has just ended
            count += (thread / "stat").read_text().rpartition(")")[2].split()[0] == "R"
    return count


@dataclass(frozen=True)
class Timer:
    rounds: int = ROUNDS
    turn_seconds: float = 0.01  # a turn is as many calls as fill this time; at 0, exactly one
    clock: Callable[[], float] = time.perf_counter
    pause: Callable[[], None] = settle
    patience: float = math.inf  # a race that has taken so many seconds ends at its next odd round from the third

    def race(self, contenders: dict[str, Contender], peers: Sequence[str] = ()) -> dict[str, Timing]:
        """Give each a turn a round. An optional one stops once it clearly trails the best of `peers`."""
        timings, start = {name: Timing() for name in contenders}, self.clock()
        for number in range(self.rounds):
            running = [name for name, timing in timings.items() if not timing.note]
            # Each round starts with another, so that none always has the same place.
            first = number % len(running)
            for name in running[first:] + running[:first]:
                timings[name].seconds.append(self.turn(contenders[name].call) * contenders[name].scale)
            if number + 1 >= FEWEST_ROUNDS and number % 2 == 0 and self.clock() - start > self.patience:
                break
            rivals = [name for name in running if name in peers]
            if rivals and number + 1 < self.rounds:
                best = min((timings[name] for name in rivals), key=lambda timing: timing.median)
                for name in rivals:
                    if contenders[name].optional:
                        timings[name].note = _reason_to_stop(timings[name], best, contenders[name].scale)
        return timings

    def turn(self, call: Callable[[], object]) -> float:
        """The seconds of one call."""
        self.pause()
        seconds = self._mean(call, 1)
        if seconds >= 2 * self.turn_seconds:
            return seconds
        # That call woke the threads and filled the caches. Batches double, to read the clock only rarely.
        calls, spent = 0, 0.0
        while spent < self.turn_seconds:
            batch = min(calls, math.ceil((self.turn_seconds - spent) * calls / spent)) if spent else 1
            spent += batch * self._mean(call, batch)
            calls += batch
        return spent / calls

    def _mean(self, call: Callable[[], object], count: int) -> float:
        start = self.clock()
        for _ in range(count):
            call()
        return (self.clock() - start) / count


def _reason_to_stop(timing: Timing, best: Timing, scale: float) -> str:
    rounds, is_long = len(timing.seconds), min(timing.seconds) / scale > _LONG_CALL
    # One stall can spoil a short turn, so it gets a second chance.
    if (is_long or rounds > 1) and min(timing.seconds) > FAR_BEHIND * best.median:
        return f"stopped after round {rounds}: over {FAR_BEHIND}× the best peer's time"
    is_very_long = min(timing.seconds) / scale > _VERY_LONG_CALL
    if min(timing.seconds) > max(best.seconds) * (_NOISE if is_very_long else _BEHIND if rounds > 1 else math.inf):
        return f"stopped after round {rounds}: its best turn was well behind the best peer's worst"
    always_behind = all(own > other for own, other in zip(timing.seconds, best.seconds, strict=True))
    if is_long and rounds >= FEWEST_ROUNDS and always_behind:
        return f"stopped after round {rounds}: behind the best peer in each"
    return ""
