"""One sequence of tokens that keeps its KV cache between calls."""

from typing import Any

import numpy as np

import wootz as wz
from wootz.core.arrays import HostArray, as_numpy
from wootz.core.errors import prefixed
from wootz.llm.decoder import Decoder
from wootz.llm.engine import Engine, Step, require_fit
from wootz.ops import require


def as_ids(ids: Any, vocab_size: int) -> list[int]:
    """A list or an array of token ids, checked."""
    array = np.array(ids) if isinstance(ids, list | tuple | range) else as_numpy("ids", ids)
    if array.size and array.dtype.kind not in "iu":
        raise TypeError(f"ids needs to hold integers, got {ids!r:.60}")
    if array.ndim != 1:
        raise ValueError(f"ids needs shape [T], got {array.shape}")
    require.within("ids", array, 0, vocab_size - 1, "the model's vocabulary")
    return array.tolist()


def require_room(what: str, tokens: int, context: int) -> None:
    if tokens > context:
        raise ValueError(f"{what} needs to fit in the context of {context} tokens, got {tokens}")


class Sequence:
    """Made by `Model.sequence`. It belongs to one thread at a time; a model can have any number of them."""

    def __init__(self, decoder: Decoder) -> None:
        self._config = decoder.config
        self._engine = Engine(decoder, [decoder.config.max_context])
        self._step: Step | None = None
        self._length = 0

    def __len__(self) -> int:
        return self._length

    def feed(self, ids: Any, *, all_logits: bool = False) -> HostArray:
        """Append tokens. Gives the float32 logits `[vocab]` after the last, or `[T, vocab]` after each."""
        with prefixed("feed"):
            tokens = as_ids(ids, self._config.vocab_size)
            if not tokens:
                raise ValueError("ids needs at least one token, got none")
            require_room("the sequence", self._length + len(tokens), self._config.max_context)
            require_fit(self._engine.decoder, self._length + len(tokens), len(tokens) if all_logits else 1)
        if len(tokens) == 1 and not all_logits:
            self._step = self._step or Step(self._engine)
            logits = wz.to_numpy(self._step(tokens, [self._length])).copy()
        else:
            logits = wz.to_numpy(self._engine.prefill([tokens], self._length, all_logits=all_logits))
        self._length += len(tokens)  # last, so that an interrupted call leaves the sequence as it was
        return logits if all_logits else logits[0]

    def truncate(self, n: int) -> None:
        """Keep the first `n` tokens."""
        if not 0 <= require.integer("truncate: n", n) <= self._length:
            raise ValueError(f"truncate: n needs to be from 0 to {self._length}, the length, got {n}")
        self._length = int(n)
