"""One sequence of tokens that keeps its KV cache between calls."""

from typing import Any

import numpy as np

import wootz as wz
from wootz.core.arrays import HostArray, as_numpy
from wootz.core.errors import prefixed
from wootz.llm.blocks.decoder import Decoder
from wootz.llm.engine.passes import Engine, Step, require_fit
from wootz.llm.engine.snapshots import MOST, Snapshots
from wootz.ops import require

_MOST_REPLAYED = 16  # tokens; the calls of a longer pass cost little beside its work


def as_ids(ids: Any, vocab_size: int) -> list[int]:
    """Check a list or an array of token ids."""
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


def _new_engine(decoder: Decoder) -> Engine:
    engine = Engine(decoder, [decoder.architecture.max_context])
    if engine.cache.is_recurrent:
        engine.snapshots = Snapshots(engine.cache.recurrent(), decoder.device)
    return engine


class Sequence:
    """Made by `Model.sequence`. It belongs to one thread at a time; a model can have any number of them.

    A copy is independent of its original, and shares the model.
    """

    def __init__(self, decoder: Decoder) -> None:
        self._architecture = decoder.architecture
        self._engine = _new_engine(decoder)
        self._steps: dict[int, Step] = {}  # by their number of tokens
        self._ids: list[int] = []
        # How many tokens the recurrent state has taken in, or None in the middle of a pass, where it is neither.
        self._taken_in: int | None = 0
        self._reached = 0  # the greatest length that the cache has been written to

    def __len__(self) -> int:
        return len(self._ids)

    def feed(self, ids: Any, *, all_logits: bool = False) -> HostArray:
        """Append tokens. Gives the float32 logits `[vocab]` after the last, or `[T, vocab]` after each."""
        with prefixed("feed"):
            tokens, length = as_ids(ids, self._architecture.vocab_size), len(self._ids)
            if not tokens:
                raise ValueError("ids needs at least one token, got none")
            require_room("the sequence", length + len(tokens), self._architecture.max_context)
            copies = 1 + MOST if self._engine.snapshots else 1  # of recurrent state
            require_fit(self._engine.decoder, length + len(tokens), len(tokens) if all_logits else 1, copies)
        self._catch_up()
        try:
            self._taken_in, self._reached = None, max(self._reached, length + len(tokens))
            if (count := len(tokens)) <= (_MOST_REPLAYED if all_logits else 1):
                if self._engine.snapshots:
                    self._engine.snapshots.before_pass(length, count)
                if count not in self._steps:
                    self._steps[count] = Step(self._engine, count=count)
                logits = wz.to_numpy(self._steps[count](tokens, [length])).copy()
            else:
                logits = wz.to_numpy(self._engine.prefill([tokens], length, all_logits=all_logits))
            self._ids += tokens
            self._taken_in = len(self._ids)
            return logits if all_logits else logits[0]
        except BaseException:  # an interrupted call leaves the sequence as it was
            del self._ids[length:]
            raise

    def truncate(self, n: int) -> None:
        """Keep the first `n` tokens. The next `feed` computes again any of their state that has been overwritten."""
        if not 0 <= (n := require.integer("truncate: n", n)) <= len(self._ids):
            raise ValueError(f"truncate: n needs to be from 0 to {len(self._ids)}, the length, got {n}")
        del self._ids[n:]

    def __reduce__(self) -> tuple[Any, ...]:
        # A recorded step holds addresses, so a copy records its own.
        self._catch_up()
        held = [wz.to_numpy(array) for array in self._engine.cache.in_use(len(self._ids))]
        return Sequence, (self._engine.decoder,), (self._ids, self._reached, held)

    def __setstate__(self, state: tuple[list[int], int, list[HostArray]]) -> None:
        ids, self._reached, held = state
        for values, array in zip(held, self._engine.cache.in_use(len(ids)), strict=True):
            if isinstance(array, np.ndarray):  # `copy` takes no int8
                array[...] = values
            else:
                wz.copy(values, out=array)
        self._ids, self._taken_in = list(ids), len(ids)

    def _catch_up(self) -> None:
        """Compute the state again if it cannot be cut back to the ids: from a snapshot, or else from the start.

        Recurrent state never can, and a window's cache cannot once later tokens have taken the place of its last ones.
        """
        cache, snapshots, length = self._engine.cache, self._engine.snapshots, len(self._ids)
        if (self._taken_in == length or not snapshots) and cache.holds_window(length, self._reached):
            return
        self._taken_in = None  # until the last line, an interrupt leaves all still to be done
        if snapshots:
            snapshots.forget_after(length)
        if snapshots and (start := snapshots.newest()) and cache.holds_window(start, self._reached):
            snapshots.restore()
        else:
            start, self._steps = 0, {}
            self._engine = _new_engine(self._engine.decoder)
        if start < length:
            self._engine.prefill([self._ids[start:]], start)
        if self._engine.snapshots:
            self._engine.snapshots.save(length)  # a caller that has come back here is likely to do so again
        self._taken_in, self._reached = length, self._reached if start else length
