"""The text of a generation, piece by piece."""

import time
from collections.abc import Callable
from typing import NoReturn, Self

from wootz.llm.engine.engine import Engine
from wootz.llm.generation import FinishReason, Generation

_AHEAD = 64  # tokens that a stream may gain on its reader, in steps that are run for others


class Stream:
    """An iterator over the new text of one prompt, in pieces of whole characters, with its statistics so far.

    The prompt takes `prefill_seconds` and gives the first of the `new_tokens`; the others take
    `decode_seconds`. Time spent between pieces is not counted. Once it has ended, `finish_reason` is "stop" after
    an end-of-text token or a stop string, and "length" if `max_tokens` or the context cut it off. An interrupt ends it.
    `cached_tokens` of the `prompt_tokens` were not computed again.
    """

    def __init__(self, generation: Generation, find_engine: Callable[[], Engine]) -> None:
        self.prompt_tokens, self.new_tokens, self.cached_tokens = generation.prompt_tokens, 0, 0
        self.prefill_seconds = self.decode_seconds = 0.0
        self.finish_reason: FinishReason | None = "length" if generation.request.is_over else None
        self._generation, self._find_engine = generation, find_engine
        self._engine: Engine | None = None

    def prepare(self) -> None:
        """Load or compile the kernels now, so that the statistics leave that time out.

        Those for passes with guesses are among them if there is a draft, or `speculate` is True.
        """
        if not self.new_tokens:
            self._bound_engine().prepare([self._generation.request])

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        try:
            while not (text := self._next_piece()):
                pass
            return text
        except BaseException:
            self._generation.cancel()  # an interrupt may have dropped a piece, so no later one may follow
            raise

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Stream cannot be copied or pickled: start another with the same seed")

    def _bound_engine(self) -> Engine:
        self._engine = self._engine or self._find_engine()
        return self._engine

    def _next_piece(self) -> str:
        generation, request, start = self._generation, self._generation.request, time.perf_counter()
        if self.finish_reason or request.is_cancelled:
            raise StopIteration
        if not generation.has_news:
            # Only now: going on after each piece, it would take pages back from others for every token.
            request.horizon = self.prompt_tokens + self.new_tokens + _AHEAD
            (engine := self._bound_engine()).submit(request)
            engine.run(until=lambda: generation.has_news)
        [token] = generation.read(most=1)
        if self.new_tokens:
            self.decode_seconds += time.perf_counter() - start
        else:
            self.prefill_seconds = time.perf_counter() - start
        self.new_tokens, self.cached_tokens = generation.new_tokens, generation.cached_tokens
        self.finish_reason = generation.finish_reason
        return token.text
