"""Answers in a conversation, whose earlier turns stay in the KV cache."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import wootz as wz
from wootz.llm.model import Model
from wootz.llm.text.transcript import Transcript


class Conversation:
    """An answer may be interrupted at any point, and the next one still starts from a right cache."""

    def __init__(self, model: Model) -> None:
        self._model, self._sequence = model, model.sequence()
        self._ids: list[int] = []  # of which the sequence holds a prefix
        self.reused = 0  # tokens, by the latest answer

    def answer(
        self, messages: Sequence[Mapping[str, Any]], max_tokens: int, temperature: float, seed: int | None = None
    ) -> Iterator[str]:
        """Its text, piece by piece. A draw's step is its position, so that turns do not repeat their draws."""
        model, sequence, ids = self._model, self._sequence, self._model.encode(messages)
        # A template may rewrite earlier turns, so the ids decide. The last one is fed anew, for its logits.
        pairs = zip(self._ids[: len(sequence)], ids[:-1], strict=False)
        self.reused = next((n for n, (old, new) in enumerate(pairs) if old != new), min(len(sequence), len(ids) - 1))
        sequence.truncate(self.reused)
        self._ids, transcript = ids, Transcript(model._tokenizer, ids, [])
        for _ in range(min(max_tokens, model.max_context - len(ids))):
            logits = sequence.feed(ids[len(sequence) :])
            token = int(wz.sample(logits, temperature=temperature, seed=seed, step=len(ids)))
            if token in model.eos_ids:
                break
            ids.append(token)
            yield transcript.add(token)
        yield transcript.finish()
