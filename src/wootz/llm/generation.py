"""A request's answer as it comes: its tokens, their text, and why it ended."""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from wootz.llm.engine.engine import Engine
from wootz.llm.engine.request import Request
from wootz.llm.engine.scoring import Score
from wootz.llm.engine.state import MAX_BATCH
from wootz.llm.text.transcript import Transcript

__all__ = ["Completion", "FinishReason", "Generation", "Lockstep", "Score", "Token", "completions"]

FinishReason = Literal["stop", "length"]


class Token(NamedTuple):
    id: int
    text: str  # what it settles, which may be nothing. The last one also has all that was held back.
    score: Score | None


@dataclass(frozen=True)
class Completion:
    """The answer to one prompt. `ids` leave out an end-of-text token, and go as far as the one that ends a stop string.

    `cached_tokens` of the `prompt_tokens` were not computed again. With `logprobs=n`, each of `ids` has its
    log-probability in the model's own distribution, and in `top_logprobs` the n best, by id and best first.
    """

    text: str
    ids: list[int]
    finish_reason: FinishReason
    prompt_tokens: int
    cached_tokens: int
    logprobs: list[float] | None = None
    top_logprobs: list[dict[int, float]] | None = None


class Generation:
    """The reader's side of a request. It is read by one thread at a time. Any may cancel it, as dropping it does."""

    def __init__(self, request: Request, transcript: Transcript | None) -> None:
        self.request, self._transcript = request, transcript
        self.prompt_tokens, self.new_tokens = request.prompt_tokens, 0
        self.finish_reason: FinishReason | None = None
        request.reader = weakref.ref(self)

    @property
    def prompt_ids(self) -> list[int]:
        return self.request.ids[: self.prompt_tokens]

    @property
    def cached_tokens(self) -> int:
        return self.request.cached_tokens or 0

    @property
    def prompt_scores(self) -> list[Score]:
        return self.request.prompt_scores

    @property
    def has_news(self) -> bool:
        return self.request.new_tokens > self.new_tokens or self.request.is_over

    def cancel(self) -> None:
        self.request.is_cancelled = True

    def read(self, most: int | None = None) -> list[Token]:
        """Give the tokens that have come since the last call, without waiting. After those, it raises any error."""
        request = self.request
        tokens: list[Token] = []
        while not self.finish_reason and self.new_tokens < request.new_tokens and len(tokens) != most:
            tokens.append(self._next_token())
        if not self.finish_reason and not tokens:
            if request.error:
                raise request.error
            if request.limit == self.prompt_tokens and not request.is_scoring:
                self.finish_reason = "length"
        elif not self.finish_reason and request.error:
            request.tell_reader()  # or its reader would wait for news of the error, which has come already
        return tokens

    def _next_token(self) -> Token:
        request, transcript, index = self.request, self._transcript, self.new_tokens
        token = request.ids[self.prompt_tokens + index]
        has_stopped = token in request.eos_ids
        text = transcript.add(token) if transcript and not has_stopped else ""
        self.new_tokens += 1
        if has_stopped or (transcript and transcript.stopped) or self.prompt_tokens + self.new_tokens == request.limit:
            text += transcript.finish() if transcript else ""
            self.finish_reason = "stop" if has_stopped or (transcript and transcript.stopped) else "length"
            self.cancel()
        return Token(token, text, None if request.logprobs is None else request.scores[index])


def completions(engine: Engine, generations: Sequence[Generation]) -> list[Completion]:
    """Run them all to their ends. Only two batches' worth are queued at a time, so other callers get their turn."""
    tokens: dict[Generation, list[Token]] = {generation: [] for generation in generations}
    unsent = list(reversed(generations))
    running: list[Generation] = []

    def are_done() -> bool:
        while True:
            for generation in running:
                tokens[generation] += generation.read()
            running[:] = [generation for generation in running if not generation.finish_reason]
            if not unsent or len(running) == 2 * MAX_BATCH:
                return not running
            while unsent and len(running) < 2 * MAX_BATCH:
                running.append(unsent.pop())
                engine.submit(running[-1].request)

    try:
        engine.run(until=are_done)
    finally:
        for generation in running:
            generation.cancel()
    return [_completion(generation, own) for generation, own in tokens.items()]


def _completion(generation: Generation, tokens: list[Token]) -> Completion:
    assert generation.finish_reason
    kept = [token for token in tokens if token.id not in generation.request.eos_ids]
    scores = None if generation.request.logprobs is None else [token.score for token in kept if token.score]
    return Completion(
        "".join(token.text for token in tokens),
        [token.id for token in kept],
        generation.finish_reason,
        generation.prompt_tokens,
        generation.cached_tokens,
        logprobs=None if scores is None else [score.logprob for score in scores],
        top_logprobs=None if scores is None else [score.top for score in scores],
    )


class Lockstep:
    """For benchmarks: each `step` gives one more token of every request."""

    def __init__(self, engine: Engine, requests: list[Request]) -> None:
        self._engine, self._requests = engine, requests

    def prepare(self) -> None:
        self._engine.prepare(self._requests)

    def step(self) -> list[int]:
        for request in self._requests:
            request.horizon = len(request.ids) + 1
            self._engine.submit(request)
        self._engine.run(until=lambda: not self._engine.has_work())
        for request in self._requests:
            if request.error:
                raise request.error
        return [request.ids[-1] for request in self._requests]
