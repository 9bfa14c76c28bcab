"""Lets threads share work that only one may do at a time. Whoever needs a result does the work, for all of them."""

import os
import queue
import threading
from collections.abc import Callable
from typing import NamedTuple


class _Place(NamedTuple):
    news: queue.SimpleQueue[None]
    has_own_work: bool  # which no other thread will do for it

    def wake(self) -> None:
        if self.news.empty():
            self.news.put(None)


class Turns:
    """Threads stand in line, and the first works. Unlike with a lock, any leaves once another has done what it needs.

    Each process has a line of its own, so a forked child never waits for a thread that it lacks.
    """

    def __init__(self) -> None:
        self._lines: dict[int, dict[int, _Place]] = {}

    def repeat(self, work: Callable[[], object], until: Callable[[], object]) -> None:
        """Call `work` again and again, or wait while another thread has the turn, until the condition holds."""
        self._stand_in_line(work, until, has_own_work=False)

    def once(self, work: Callable[[], object]) -> None:
        """Call `work` on this thread, after at most one turn of each that came before."""
        done: list[object] = []
        self._stand_in_line(lambda: done.append(work()), lambda: done, has_own_work=True)

    def _stand_in_line(self, work: Callable[[], object], until: Callable[[], object], has_own_work: bool) -> None:
        line, thread = self._lines.setdefault(os.getpid(), {}), threading.get_ident()
        if thread in line:
            raise RuntimeError("a model cannot be used from within one of its own steps")
        try:
            own = line[thread] = _Place(queue.SimpleQueue(), has_own_work)
            while not until():
                if next(iter(line.copy())) != thread:
                    own.news.get()
                    continue
                work()
                if any(place.has_own_work for place in line.copy().values()):
                    line[thread] = line.pop(thread)
                for place in line.copy().values():
                    place.wake()
            _leave(line, thread)
        except BaseException:  # a `finally` could itself be where the first interrupt falls
            _leave(line, thread)
            raise


def _leave(line: dict[int, _Place], thread: int) -> None:
    line.pop(thread, None)
    if first := next(iter(line.copy().values()), None):
        first.wake()
