"""Answers in a conversation, whose earlier turns stay in the KV cache."""

import bisect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Unpack

from wootz.llm.engine.sampler import Sampling
from wootz.llm.generation import FinishReason
from wootz.llm.model import Model
from wootz.llm.options import Options
from wootz.llm.stream import Stream
from wootz.llm.text.messages import Variables
from wootz.llm.text.tokenizer import TooLongError


def turns_that_fit(
    model: Model, opening: list[dict[str, str]], turns: list[dict[str, str]], variables: Variables | None = None
) -> list[dict[str, str]]:
    """Gives the turns, without the oldest exchanges if they leave less than an eighth of the context for an answer.

    Forgetting moves every later token, so the whole context runs again. To make that rare, it frees half at once.
    """

    def fits(first: int, max_tokens: int) -> bool:
        try:
            model._tokenizer.encode([*opening, *turns[first:]], max_tokens, variables)
        except TooLongError:
            return False
        return True

    room, last = model.max_context - max(1, model.max_context // 8), len(turns) - 1
    if not fits(last, room):
        raise ValueError(f"that does not fit the context of {model.max_context} tokens")
    if fits(0, room):
        return turns
    exchanges = bisect.bisect_left(range(0, last, 2), True, key=lambda first: fits(first, room // 2))
    return turns[2 * exchanges :]


class Conversation:
    """The model's cache of prefixes holds the earlier turns, as far as a template leaves them as they were."""

    def __init__(self, model: Model, variables: Variables | None = None) -> None:
        self._model, self._variables = model, variables
        # These describe the latest answer. An interrupted one has no `finish_reason`.
        self.reused = self.new_tokens = 0
        self.finish_reason: FinishReason | None = None

    def answer(
        self,
        messages: Sequence[Mapping[str, Any]],
        max_tokens: int,
        stop: list[str] | None = None,
        **sampling: Unpack[Sampling],
    ) -> Iterator[str]:
        """Yields its text, piece by piece. A draw's step is its position, so that turns do not repeat their draws."""
        self.new_tokens, self.finish_reason = 0, None
        model, options = self._model, Options(max_tokens, stop, chat_template_kwargs=self._variables)
        [generation] = model._start([messages], options, sampling)
        generation.request.first_step = generation.prompt_tokens
        yield from (stream := Stream(generation, model._engine))
        self.reused, self.new_tokens, self.finish_reason = stream.cached_tokens, stream.new_tokens, stream.finish_reason
