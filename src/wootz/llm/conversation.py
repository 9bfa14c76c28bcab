"""Answers in a conversation, whose earlier turns stay in the KV cache."""

import bisect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Unpack

import numpy as np

import wootz as wz
from wootz.llm.engine.sampler import Sampling
from wootz.llm.model import Model
from wootz.llm.stream import FinishReason
from wootz.llm.text.messages import Variables
from wootz.llm.text.tokenizer import TooLongError
from wootz.llm.text.transcript import Transcript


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
    """An answer may be interrupted at any point, and the next one still starts from a right cache."""

    def __init__(self, model: Model, variables: Variables | None = None) -> None:
        self._model, self._sequence, self._variables = model, model.sequence(), variables
        self._ids: list[int] = []  # of which the sequence holds a prefix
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
        model, sequence = self._model, self._sequence
        ids = model.encode(messages, chat_template_kwargs=self._variables)
        # A template may rewrite earlier turns, so the ids decide. The last one is fed anew, for its logits.
        pairs = zip(self._ids[: len(sequence)], ids[:-1], strict=False)
        self.reused = next((n for n, (old, new) in enumerate(pairs) if old != new), min(len(sequence), len(ids) - 1))
        sequence.truncate(self.reused)
        self._ids, transcript = ids, Transcript(model._tokenizer, ids, stop or [])
        budget = min(max_tokens, model.max_context - len(ids))
        history = np.array(ids + [-1] * budget)  # of one shape, so that `sample` is planned once
        has_ended = False
        while not has_ended and self.new_tokens < budget:
            logits = sequence.feed(ids[len(sequence) :])
            token = int(wz.sample(logits, history=history, step=len(ids), **sampling))
            self.new_tokens += 1
            if token not in model.eos_ids:
                history[len(ids)] = token
                ids.append(token)
                yield transcript.add(token)
            has_ended = token in model.eos_ids or transcript.stopped
        yield transcript.finish()
        self.finish_reason = "stop" if has_ended or transcript.stopped else "length"
