"""What a block is, and what the engine gives it for a pass."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, Protocol

import wootz as wz
from wootz.core.arrays import Array
from wootz.core.dtypes import DType
from wootz.llm.blocks.tensors import Declaration, Weights


class Paged(NamedTuple):
    """State for each token of a sequence, in the cache's type: `[pages, page_size, heads, dim]`.

    If that type is int8, the state also has its scales `[pages, page_size, heads, 1]`, under `scales_of(name)`.
    """

    heads: int
    dim: int
    window: int | None = None  # no token reads further back than this, itself included


def scales_of(name: str) -> str:
    return f"{name} scales"


class Recurrent(NamedTuple):
    """State that each token overwrites, in float32: `[sequences, *shape]`. Zeros begin a sequence."""

    shape: tuple[int, ...]


StateKind = Paged | Recurrent
State = Mapping[str, Array]  # of one layer, by the names that its blocks declare


class Placement(NamedTuple):
    """Where the sequences of a batch keep Paged state."""

    slots: Array  # [T]: where each token goes
    page_table: Array  # [B, max_pages]


class Batch(NamedTuple):
    """The tokens of one pass: new ones of each sequence, end to end."""

    ids: Array  # [T]
    positions: Array  # [T]
    placements: Mapping[int | None, Placement]  # by the window of the state
    kv_lens: Array  # [B]
    q_lens: Array | None  # [B]; None is one each
    sequences: Array  # [B]: each one's index in Recurrent state


class Wanted(NamedTuple):
    """The tokens of a batch whose logits are needed."""

    rows: list[int]
    batch: Batch  # of only those


class Buffers:
    """Working space for passes of up to `capacity` tokens. Layers that ask for the same name and width share it."""

    def __init__(self, capacity: int, dtype: DType, device: str) -> None:
        self._capacity, self._dtype, self._device = capacity, dtype, device
        self._arrays: dict[tuple[str, int], Array] = {}

    def get(self, name: str, width: int, dtype: DType | None) -> Array:
        if (name, width) not in self._arrays:
            dtype = self._dtype if dtype is None else dtype
            self._arrays[name, width] = wz.zeros((self._capacity, width), dtype, self._device)
        return self._arrays[name, width]


def keep_rows(x: Array, rows: list[int]) -> Array:
    return wz.embedding(x, rows) if rows else x[:0]


class Pass:
    """One run of the layers over a batch."""

    def __init__(self, batch: Batch, states: Sequence[State], buffers: Buffers) -> None:
        self.batch, self.tokens = batch, len(batch.ids)
        self.states = states  # by layer
        self.carried: dict[str, Array] = {}  # arrays `[T, n]` that one block leaves for later ones
        self.wanted: Wanted | None = None  # set for the last block with state, after which no other token matters
        self._buffers = buffers

    def narrow(self, x: Array) -> Array:
        """Go on with only the wanted tokens, if the others no longer matter, and give those rows of `x[T, n]`.

        A block may call this once it has written its state. Its result then has only those rows.
        """
        if self.wanted is None:
            return x
        (rows, self.batch), self.wanted = self.wanted, None
        self.tokens = len(rows)
        self.carried = {name: keep_rows(values, rows) for name, values in self.carried.items()}
        return keep_rows(x, rows)

    def buffer(self, name: str, width: int, dtype: DType | None = None) -> Array:
        """Give working space `[T, width]`, by default in the type of the activations."""
        return self._buffers.get(name, width, dtype)[: self.tokens]


class Block(Protocol):
    """A step of a model. It holds only settings, so layers can share one."""

    def tensors(self) -> Iterable[Declaration]: ...

    def state(self) -> Mapping[str, StateKind]:
        """Declare what it writes for each sequence and reads again in later passes."""
        return {}

    def prepare_int8_cache(self, device: str) -> None:
        """Make what it needs for an int8 cache, which it could not within a captured pass, or refuse one."""
        return None

    def __call__(self, x: Array, weights: Weights, state: State, run: Pass) -> Array:
        """Compute the update `[T, C]` from `x[T, C]`, with its own layer's weights and state."""
