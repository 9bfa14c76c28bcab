"""One sequence of tokens that keeps its KV cache between calls."""

import collections
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

import wootz as wz
from wootz.core.arrays import HostArray, as_numpy
from wootz.core.errors import prefixed
from wootz.llm.blocks.decoder import Decoder
from wootz.llm.engine.cache import MOST_SNAPSHOTS, Table
from wootz.llm.engine.passes import Runner
from wootz.llm.engine.state import CHUNK, own_layout, require_fit
from wootz.llm.engine.turns import Turns
from wootz.ops import require

SPACING = 64  # the fewest tokens from one snapshot to the next, so that a decode step seldom pays for a copy
Result = TypeVar("Result")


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


def all_logits_of(decoder: Decoder, ids: list[int]) -> HostArray:
    """Run tokens from the start, with every op called eagerly."""
    runner = Runner(decoder, own_layout(decoder, len(ids)), min(len(ids), CHUNK))
    return _feed(runner, runner.cache.new_table(), ids, len(ids), is_kept=False)


def _feed(runner: Runner, table: Table, ids: list[int], wanted: int, *, is_kept: bool = True) -> HostArray:
    """Add tokens a chunk at a time, and give the logits of the last `wanted`. A table that is kept takes snapshots."""
    logits = np.empty((wanted, runner.decoder.architecture.vocab_size), np.float32)
    for start in range(0, len(ids), CHUNK):
        chunk, end = ids[start : start + CHUNK], min(start + CHUNK, len(ids)) - (len(ids) - wanted)
        if is_kept and table.length + len(chunk) - max(table.snapshots, default=0) > SPACING:
            runner.cache.snapshot(table)
        rows = runner.feed(table, chunk, count := min(max(end, 0), len(chunk)), may_record=is_kept)
        if count:
            logits[end - count : end] = wz.to_numpy(rows)
    return logits


class _Relatives:
    """A sequence and its forks share a pool without a bound, and take turns with it."""

    def __init__(self, decoder: Decoder) -> None:
        self.decoder, self._turns = decoder, Turns()
        self._dropped: collections.deque[object] = collections.deque()
        self._restart()

    def new_member(self, sequence: "Sequence") -> object:
        """Give a sequence the key of its table."""
        weakref.finalize(sequence, self._dropped.append, key := object()).atexit = False
        return key

    def with_table(self, key: object, work: Callable[[Runner, Table], Result]) -> Result:
        results = []

        def take_turn() -> None:
            if not self.runner.is_sound:
                self._restart()
            self.runner.is_sound = False
            while self._dropped:
                if table := self.tables.pop(self._dropped.pop(), None):
                    self.runner.cache.clear(table)
            results.append(work(self.runner, self.tables.setdefault(key, self.runner.cache.new_table())))
            self.runner.is_sound = True

        self._turns.once(take_turn)
        return results[0]

    def _restart(self) -> None:
        self.tables: dict[object, Table] = {}
        self.runner = Runner(self.decoder, own_layout(self.decoder, self.decoder.architecture.max_context))


class Sequence:
    """Made by `Model.sequence`. It belongs to one thread at a time; a model can have any number of them.

    A copy is a `fork`. A pickle holds the model and the ids, and its first `feed` computes their state again.
    """

    def __init__(self, decoder: Decoder, relatives: _Relatives | None = None) -> None:
        self._relatives = relatives or _Relatives(decoder)
        self._key = self._relatives.new_member(self)
        self._ids: list[int] = []

    def __len__(self) -> int:
        return len(self._ids)

    def feed(self, ids: Any, *, all_logits: bool = False) -> HostArray:
        """Append tokens. Gives the float32 logits `[vocab]` after the last, or `[T, vocab]` after each."""
        decoder = self._relatives.decoder
        with prefixed("feed"):
            tokens, length = as_ids(ids, decoder.architecture.vocab_size), len(self._ids)
            if not tokens:
                raise ValueError("ids needs at least one token, got none")
            require_room("the sequence", length + len(tokens), decoder.architecture.max_context)
            require_fit(decoder, length + len(tokens), wanted := len(tokens) if all_logits else 1, 1 + MOST_SNAPSHOTS)

        def run(runner: Runner, table: Table) -> HostArray:
            self._catch_up(runner, table)
            return _feed(runner, table, tokens, wanted)

        try:
            logits = self._relatives.with_table(self._key, run)
            self._ids += tokens
            return logits if all_logits else logits[0]
        except BaseException:  # an interrupted call leaves the sequence as it was
            del self._ids[length:]
            raise

    def truncate(self, n: int) -> None:
        """Keep the first `n` tokens. The next `feed` computes again any of their state that has been overwritten."""
        if not 0 <= (n := require.integer("truncate: n", n)) <= len(self._ids):
            raise ValueError(f"truncate: n needs to be from 0 to {len(self._ids)}, the length, got {n}")
        del self._ids[n:]

    def fork(self) -> "Sequence":
        """Give a sequence with the same tokens that goes its own way. They share the pages that they have in common."""
        relatives = self._relatives
        twin = Sequence(relatives.decoder, relatives)

        def share(runner: Runner, table: Table) -> None:
            self._catch_up(runner, table)
            relatives.tables[twin._key] = runner.cache.fork(table)

        relatives.with_table(self._key, share)
        twin._ids = list(self._ids)
        return twin

    def __copy__(self) -> "Sequence":
        return self.fork()

    def __deepcopy__(self, memo: dict[int, Any]) -> "Sequence":
        return self.fork()

    def __reduce__(self) -> tuple[Any, ...]:
        return Sequence, (self._relatives.decoder,), {"_ids": self._ids}

    def _catch_up(self, runner: Runner, table: Table) -> None:
        """Bring the table to the length of the ids. Where it cannot be cut back to there, it computes forward again."""
        if table.length == len(self._ids) and not table.is_in_pass:
            return
        runner.cache.rewind(table, len(self._ids))
        _feed(runner, table, self._ids[table.length :], 0)
        runner.cache.snapshot(table)  # a caller that has come back here is likely to do so again
