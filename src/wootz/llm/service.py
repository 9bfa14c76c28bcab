"""A thread that runs a model's steps, for callers that must not wait: a server's event loop."""

import atexit
import threading
import weakref
from collections.abc import Callable
from typing import Any, Self, cast

from wootz.llm.engine.engine import Statistics
from wootz.llm.engine.request import Request
from wootz.llm.engine.sampler import Sampling
from wootz.llm.generation import Generation
from wootz.llm.model import Model
from wootz.llm.options import Options


class Service:
    """Its requests share the batch and the pool with the model's other callers, and run even if they are not read."""

    def __init__(self, model: Model) -> None:
        self._model, self._engine = model, model._engine()
        self._submitted: weakref.WeakSet[Request] = weakref.WeakSet()
        self._is_closed, self._lock, self._news = False, threading.Lock(), threading.Event()
        self._thread = threading.Thread(target=self._serve, name="wootz-engine", daemon=True)
        self._thread.start()
        atexit.register(self.close)  # an exit would take the kernels away from under a pass

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def submit(self, prompt: Any, *, notify: Callable[[], object], **options: Any) -> Generation:
        """Check a request and queue it. `options` are the fields of `Options`, and those of `Sampling`.

        `notify` is called, on the thread that runs the steps, whenever there may be something to read.
        """
        own = Options(**{name: options.pop(name) for name in Options._fields if name in options})
        [generation] = self._model._start([prompt], own, cast(Sampling, options))
        generation.request.notify = notify
        with self._lock:
            if self._is_closed:
                raise RuntimeError("the service has been closed")
            self._submitted.add(generation.request)
            has_nothing_to_do = generation.request.is_over
            self._engine.submit(generation.request)
        self._news.set()
        if has_nothing_to_do:
            notify()
        return generation

    def statistics(self) -> Statistics:
        return self._engine.statistics()

    def close(self) -> None:
        """End the thread after its step in progress. Requests that have not ended fail."""
        with self._lock:
            self._is_closed = True
        self._news.set()
        self._thread.join()
        atexit.unregister(self.close)

    def _serve(self) -> None:
        try:
            while not self._is_closed:
                self._news.wait()
                self._news.clear()
                self._engine.run(until=lambda: self._is_closed or not self._engine.has_work())
        finally:
            with self._lock:
                self._is_closed = True
                unfinished = [request for request in self._submitted if not request.is_over]
            for request in unfinished:
                request.error = RuntimeError("the service was closed before the answer had ended")
                request.tell_reader()
