"""Lets threads share work that only one may do at a time. Whoever needs a result does the work, for all of them."""

import os
import queue
import threading
from collections.abc import Callable


class Turns:
    """Unlike a lock, it lets a thread go on as soon as another has done what it waits for.

    All is kept by process id, so a forked child never waits for a thread that it lacks.
    """

    def __init__(self) -> None:
        self._holders: dict[int, int] = {}
        self._waiters: dict[int, dict[int, queue.SimpleQueue[None]]] = {}

    def repeat(self, work: Callable[[], object], until: Callable[[], object]) -> None:
        """Call `work` again and again, or wait while another thread has the turn, until the condition holds."""
        process, thread = os.getpid(), threading.get_ident()
        if self._holders.get(process) == thread:
            raise RuntimeError("a model cannot be used from within one of its own steps")
        try:
            news = self._waiters.setdefault(process, {})[thread] = queue.SimpleQueue()
            while not until():
                if self._holders.setdefault(process, thread) == thread:
                    work()
                    self._wake_others(process, thread)
                else:
                    news.get()
            self._leave(process, thread)
        except BaseException:  # a `finally` could itself be where the first interrupt falls
            self._leave(process, thread)
            raise

    def once(self, work: Callable[[], object]) -> None:
        done: list[object] = []
        self.repeat(lambda: done.append(work()), until=lambda: done)

    def _leave(self, process: int, thread: int) -> None:
        self._waiters.get(process, {}).pop(thread, None)
        if self._holders.get(process) == thread:
            del self._holders[process]
        if process not in self._holders:
            self._wake_others(process, thread)

    def _wake_others(self, process: int, thread: int) -> None:
        for other, news in self._waiters.get(process, {}).copy().items():
            if other != thread:
                news.put(None)
