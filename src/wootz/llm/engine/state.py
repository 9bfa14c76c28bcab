"""What a few sequences keep between passes, and the index arrays that place a pass's tokens in it."""

import math
import sys
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

import wootz as wz
from wootz.core.arrays import Array, HostArray
from wootz.core.dtypes import DType, float32, int8, int32
from wootz.core.sizes import ceil_div
from wootz.llm.blocks.block import Batch, Paged, Placement, StateKind, scales_of
from wootz.llm.blocks.decoder import Decoder

PAGE = 64  # tokens
CHUNK = 512  # the most tokens in a pass


class Span(NamedTuple):
    """New tokens of one sequence."""

    row: int  # of the page table
    start: int  # the position of the first
    ids: list[int]

    @property
    def end(self) -> int:
        return self.start + len(self.ids)


def _ring_pages(window: int | None) -> int:
    """Count the pages that hold a pass's tokens and all that those can see. A sequence uses them round and round."""
    return sys.maxsize // PAGE if window is None else ceil_div(window - 1 + CHUNK, PAGE)


def state_bytes(decoder: Decoder, sequences: int, tokens: int) -> int:
    """Count the state of so many sequences, with so many tokens in all."""

    def count(kind: StateKind) -> int:
        if not isinstance(kind, Paged):
            return sequences * math.prod(kind.shape) * float32.itemsize
        row = kind.dim * decoder.kv_dtype.itemsize + (float32.itemsize if decoder.kv_dtype == int8 else 0)
        return min(tokens, sequences * _ring_pages(kind.window) * PAGE) * kind.heads * row

    return sum(count(kind) for kinds in decoder.state_kinds for kind in kinds.values())


class Cache:
    """Room for sequences of the given lengths. Each owns a run of pages, which take memory once they are written.

    Where state has a window, that run is a ring: new tokens take the place of those that have left the window.
    """

    def __init__(self, decoder: Decoder, capacities: Sequence[int]) -> None:
        self._device = decoder.device
        kinds = [kind for layer in decoder.state_kinds for kind in layer.values()]
        self.is_recurrent = not all(isinstance(kind, Paged) for kind in kinds)
        self.sequences = np.arange(len(capacities), dtype=int32)
        self.page_tables: dict[int | None, HostArray] = {}  # by window
        needed, totals = np.array([ceil_div(capacity, PAGE) for capacity in capacities]), {}
        for window in {kind.window for kind in kinds if isinstance(kind, Paged)}:
            owned, index = np.minimum(needed, _ring_pages(window)), np.arange(needed.max())
            table = (owned.cumsum() - owned)[:, None] + index % _ring_pages(window)
            self.page_tables[window] = np.where(index < needed[:, None], table, -1).astype(int32)
            totals[window] = int(owned.sum())

        self.layers: list[dict[str, Array]] = [{} for _ in decoder.state_kinds]
        self._arrays: list[tuple[StateKind, Array]] = []
        for layer, declared in zip(self.layers, decoder.state_kinds, strict=True):
            for name, kind in declared.items():
                if isinstance(kind, Paged):
                    arrays = self._new_pages(name, kind, totals[kind.window], decoder.kv_dtype)
                else:
                    arrays = {name: wz.zeros((len(capacities), *kind.shape), float32, self._device)}
                layer |= arrays
                self._arrays += [(kind, array) for array in arrays.values()]

    def _new_pages(self, name: str, kind: Paged, pages: int, dtype: DType) -> dict[str, Array]:
        def allocate(width: int, dtype: DType) -> Array:
            # Attention streams one head at a time, so each head's share of a page is contiguous.
            return wz.zeros((pages, kind.heads, PAGE, width), dtype, self._device).transpose(0, 2, 1, 3)

        scales = {scales_of(name): allocate(1, float32)} if dtype == int8 else {}
        return {name: allocate(kind.dim, dtype), **scales}

    def slot(self, window: int | None, row: int, position: int) -> int:
        """Give the place where a sequence keeps this position."""
        index, offset = divmod(position, PAGE)
        return self.page_tables[window].item(row, index) * PAGE + offset

    def holds_window(self, length: int, reached: int) -> bool:
        """Tell whether Paged state still has all that the token at `length` sees, once `reached` have been written."""
        return all(
            max(0, length - window + 1) >= reached - _ring_pages(window) * PAGE for window in self.page_tables if window
        )

    def batch(self, spans: Sequence[Span]) -> Batch:
        """Make the index arrays of a pass, on the device: else each layer's eager calls would send them again."""
        places = [(span.row, position) for span in spans for position in range(span.start, span.end)]
        rows = [span.row for span in spans]
        placements = {
            window: Placement(self._indices([self.slot(window, *at) for at in places]), self._indices(table[rows]))
            for window, table in self.page_tables.items()
        }
        return Batch(
            ids=self._indices([token for span in spans for token in span.ids]),
            positions=self._indices([position for _, position in places]),
            placements=placements,
            kv_lens=self._indices([span.end for span in spans]),
            q_lens=self._indices([len(span.ids) for span in spans]),
            sequences=self._indices(self.sequences[rows]),
        )

    def keep(self, rows: list[int]) -> None:
        """Make these sequences rows 0, 1 and so on."""
        self.page_tables = {window: table[rows] for window, table in self.page_tables.items()}
        self.sequences = self.sequences[rows]

    def recurrent(self) -> list[Array]:
        return [array for kind, array in self._arrays if not isinstance(kind, Paged)]

    def in_use(self, length: int) -> list[Array]:
        """Give views of all that the only sequence holds when it has this length."""
        return [array[: ceil_div(length, PAGE) if isinstance(kind, Paged) else 1] for kind, array in self._arrays]

    def _indices(self, values: list[int] | HostArray) -> Array:
        array = np.asarray(values, int32)
        # `to_device` would wait for the copy, which a capture does not allow.
        return array if self._device == "cpu" else wz.copy(array, out=wz.zeros(array.shape, int32, self._device))
