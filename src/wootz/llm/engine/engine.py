"""Continuous batching: requests from any thread join and leave between steps, each of which is one pass for all."""

import contextvars
import os
from collections.abc import Callable, Sequence
from typing import NamedTuple

from wootz.llm.blocks.decoder import Decoder
from wootz.llm.engine.draft import Draft
from wootz.llm.engine.guesses import MOST_GUESSES, Guesser
from wootz.llm.engine.passes import MOST_REPLAYED, Runner
from wootz.llm.engine.request import Request
from wootz.llm.engine.rows import draw_at, draws_of, span_of, take
from wootz.llm.engine.scheduler import Piece, Scheduler
from wootz.llm.engine.signals import raised_by_handler
from wootz.llm.engine.state import CHUNK, MAX_BATCH, shared_layout
from wootz.llm.engine.turns import Turns

_BESIDE_DECODING = 128  # tokens of prompts in a pass that others wait for, on the CPU. More would gain little speed.


class Statistics(NamedTuple):
    running: int
    waiting: int
    pages_used: int
    pages_cached: int
    pages_free: int
    steps: int
    preemptions: int
    guessed_tokens: int
    accepted_tokens: int


class Engine:
    """It has no thread: a caller who waits for tokens runs the steps, so Ctrl-C, fork and exit need nothing stopped.

    A request's ids are all that it needs to go on. Whatever an interrupt or an error leaves in doubt is computed again.
    """

    def __init__(
        self,
        decoder: Decoder,
        draft: Decoder | None = None,
        cache_tokens: int | None = None,
        *,
        batch: int = MAX_BATCH,
        is_shared: bool = False,
    ) -> None:
        """The steps of a shared engine ignore the `use_backend` blocks of the thread that happens to run them."""
        self._decoder, self._draft, self._cache_tokens, self._batch = decoder, draft, cache_tokens, batch
        self._is_shared, self._turns = is_shared, Turns()
        self._queues: dict[int, dict[Request, None]] = {}  # by process, so that a forked child starts with none
        self._suspects: dict[Request, int] = {}  # of a step that failed, with their lengths then
        self._steps = self._preemptions = self._guessed = self._accepted = 0
        self._restart()

    def submit(self, request: Request) -> None:
        """Queue a request, unless it is queued already. It never waits."""
        self._queue.setdefault(request)

    def run(self, until: Callable[[], object]) -> None:
        """Run steps, or wait while another thread does, until the condition holds."""
        self._turns.repeat(self._in_context(self._step), until)

    def step(self) -> None:
        """Run one step, once it is this thread's turn."""
        self._turns.once(self._in_context(self._step))

    def has_work(self) -> bool:
        return any(request.is_over or not request.is_idle for request in self._queue.copy())

    def statistics(self) -> Statistics:
        """Count without waiting for a step in progress. A request that has ended has its pages until the next step."""
        pools, running = self._runner.cache.pools.values(), len(self._scheduler.seated)
        used, cached = sum(pool.used for pool in pools), sum(pool.cached for pool in pools)
        pages = used, cached, sum(pool.capacity for pool in pools) - used - cached
        totals = self._steps, self._preemptions, self._guessed, self._accepted
        return Statistics(running, max(0, len(self._live()) - running), *pages, *totals)

    def prepare(self, requests: Sequence[Request]) -> None:
        """Load or compile the kernels that these requests are sure to need, by recording passes that do not run."""
        first, draws = requests[0], [draw_at(request, len(request.ids) - 1, []) for request in requests]
        prompts = [length := min(len(first.ids), CHUNK)] * min(len(requests), CHUNK // length)
        will_guess = len(requests) == 1 and (first.speculate or (first.speculate is None and self._draft))

        def rehearse() -> None:
            self._runner.rehearse(prompts, 1, draws[: len(prompts)])
            self._runner.rehearse([1] * len(requests), 1, draws)
            for rows in range(2, min(MOST_REPLAYED, first.limit - len(first.ids) - 1) + 1) if will_guess else ():
                self._runner.rehearse([rows], rows, draws * rows)
            if will_guess and self._guesser.draft:
                self._guesser.draft.prepare(first)

        self._turns.once(self._in_context(rehearse))

    @property
    def _queue(self) -> dict[Request, None]:
        return self._queues.setdefault(os.getpid(), {})

    def _in_context(self, work: Callable[[], None]) -> Callable[[], None]:
        return (lambda: contextvars.Context().run(work)) if self._is_shared else work

    def _restart(self) -> None:
        decoder, draft, share = self._decoder, None, None
        if self._draft:
            draft = Draft(self._draft, shared_layout(self._draft, self._cache_tokens, self._batch))
            share = self._draft.weights.least_bytes / decoder.weights.least_bytes
        self._guesser = Guesser(draft, share, decoder.architecture.vocab_size)
        layout = shared_layout(decoder, self._cache_tokens, self._batch)
        runner = Runner(decoder, layout, CHUNK + self._batch + MOST_GUESSES)
        self._scheduler = Scheduler(runner.cache, self._batch, _BESIDE_DECODING if decoder.device == "cpu" else CHUNK)
        self._runner = runner  # last, since a sound runner says that all the rest is too

    def _step(self) -> None:
        queue, live = self._queue, self._live()
        involved = self._next_suspect(live) or [request for request in live if not request.is_idle]
        try:
            pieces = self._plan(live, involved)
            involved = [piece.request for piece in pieces]
            if pieces:
                self._run(pieces)
        except Exception as error:
            self._blame(involved, error)
        if ended := [request for request in queue.copy() if request.is_over]:
            try:
                self._keep(self._live())  # before any reader hears of it
            except Exception as error:  # of a restart, which the next step tries again
                self._blame([], error)
        for request in [*(request for request in involved if request.new_tokens), *ended]:
            request.tell_reader()
        for request in ended:  # only now, so that an interrupt leaves no reader untold
            del queue[request]

    def _live(self) -> dict[Request, None]:
        return {request: None for request in self._queue.copy() if not request.is_over}

    def _blame(self, requests: list[Request], error: Exception) -> None:
        if interrupt := raised_by_handler(error):  # like Ctrl-C, it is for this thread and no fault of a request
            raise interrupt from None
        if len(requests) == 1:
            requests[0].error = error
        else:
            self._suspects = {request: len(request.ids) for request in requests}

    def _next_suspect(self, live: dict[Request, None]) -> list[Request]:
        """Each runs alone until it fails or draws a token, so even a fault that needs several lets them get on."""
        self._suspects = {own: n for own, n in self._suspects.items() if own in live and len(own.ids) == n}
        return list(self._suspects)[:1]

    def _keep(self, live: dict[Request, None]) -> None:
        """Release the pages of all other requests."""
        if not self._runner.is_sound:
            self._restart()
        self._runner.is_sound = False
        self._scheduler.keep(live)
        self._runner.is_sound = True
        self._guesser.keep(self._scheduler.seated)  # whoever is set back gives up the draft's pages too

    def _plan(self, live: dict[Request, None], queue: list[Request]) -> list[Piece]:
        self._keep(live)
        scheduler, guesses = self._scheduler, {}
        if any(request.speculate is not False for request in queue):
            guesses = self._guesser.guess(list(filter(scheduler.is_decoding, queue))[: self._batch])
        self._runner.is_sound, before = False, scheduler.preemptions
        pieces = scheduler.plan(queue, guesses)
        self._preemptions += scheduler.preemptions - before
        self._runner.is_sound = not pieces
        return pieces

    def _run(self, pieces: list[Piece]) -> None:
        spans = list(map(span_of, pieces))
        draws = [draw for piece, span in zip(pieces, spans, strict=True) for draw in draws_of(piece, span.wanted)]
        logits, tokens, seconds = self._runner.run(spans, draws)

        row = taken = 0
        for piece, span in zip(pieces, spans, strict=True):
            before = len(piece.request.ids)
            try:
                take(piece, logits, tokens, range(row, row + span.wanted))
            except Exception as error:
                self._blame([piece.request], error)
            self._scheduler.settle(piece)
            row += span.wanted
            taken += len(piece.request.ids) - before
            self._guessed += piece.guesses
            self._accepted += max(0, len(piece.request.ids) - before - 1)
        self._runner.is_sound = True
        if seconds and any(piece.request.speculate is not False for piece in pieces):
            self._guesser.note_pass(len(pieces), row, seconds, taken)
        self._steps += 1
