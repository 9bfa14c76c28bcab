"""What a few sequences keep between passes, and the index arrays that place a pass's tokens in it."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

import wootz as wz
from wootz.core.arrays import Array, HostArray
from wootz.core.dtypes import float32, int32
from wootz.core.sizes import ceil_div
from wootz.llm.blocks.block import Batch, Paged, StateKind
from wootz.llm.blocks.decoder import Decoder

PAGE = 64  # tokens


class Span(NamedTuple):
    """New tokens of one sequence."""

    row: int  # of the page table
    start: int  # the position of the first
    ids: list[int]

    @property
    def end(self) -> int:
        return self.start + len(self.ids)


def state_bytes(decoder: Decoder, sequences: int, tokens: int) -> int:
    """Count the state of so many sequences, with so many tokens in all."""
    return sum(
        tokens * kind.heads * kind.dim * decoder.kv_dtype.itemsize
        if isinstance(kind, Paged)
        else sequences * math.prod(kind.shape) * float32.itemsize
        for kinds in decoder.state_kinds
        for kind in kinds.values()
    )


class Cache:
    """Room for sequences of the given lengths. Each owns a run of pages, which take memory once they are written."""

    def __init__(self, decoder: Decoder, capacities: Sequence[int]) -> None:
        self._kinds, self._device = decoder.state_kinds, decoder.device
        pages = np.array([ceil_div(capacity, PAGE) for capacity in capacities])

        def allocate(kind: StateKind) -> Array:
            if not isinstance(kind, Paged):
                return wz.zeros((len(pages), *kind.shape), float32, decoder.device)
            # Attention streams one head at a time, so each head's share of a page is contiguous.
            shape = (int(pages.sum()), kind.heads, PAGE, kind.dim)
            return wz.zeros(shape, decoder.kv_dtype, decoder.device).transpose(0, 2, 1, 3)

        self.layers = [{name: allocate(kind) for name, kind in kinds.items()} for kinds in self._kinds]
        self.is_recurrent = not all(isinstance(kind, Paged) for kind, _ in self._arrays())
        own, firsts = np.arange(pages.max()), pages.cumsum() - pages
        self.page_table = np.where(own < pages[:, None], firsts[:, None] + own, -1).astype(int32)
        self.sequences = np.arange(len(pages), dtype=int32)

    def slot(self, row: int, position: int) -> int:
        """Give the place where a sequence keeps this position."""
        index, offset = divmod(position, PAGE)
        return self.page_table.item(row, index) * PAGE + offset

    def batch(self, spans: Sequence[Span]) -> Batch:
        """Make the index arrays of a pass, on the device: else each layer's eager calls would send them again."""
        places = [(span.row, position) for span in spans for position in range(span.start, span.end)]
        rows = [span.row for span in spans]
        return Batch(
            ids=self._indices([token for span in spans for token in span.ids]),
            positions=self._indices([position for _, position in places]),
            slots=self._indices([self.slot(*place) for place in places]),
            page_table=self._indices(self.page_table[rows]),
            kv_lens=self._indices([span.end for span in spans]),
            q_lens=self._indices([len(span.ids) for span in spans]),
            sequences=self._indices(self.sequences[rows]),
        )

    def keep(self, rows: list[int]) -> None:
        """Make these sequences rows 0, 1 and so on."""
        self.page_table, self.sequences = self.page_table[rows], self.sequences[rows]

    def in_use(self, length: int) -> list[Array]:
        """Give views of all that the first sequence holds when it has this length."""
        pages = ceil_div(length, PAGE)
        return [array[: pages if isinstance(kind, Paged) else 1] for kind, array in self._arrays()]

    def _arrays(self) -> Iterator[tuple[StateKind, Array]]:
        for kinds, arrays in zip(self._kinds, self.layers, strict=True):
            yield from zip(kinds.values(), arrays.values(), strict=True)

    def _indices(self, values: list[int] | HostArray) -> Array:
        array = np.asarray(values, int32)
        # `to_device` would wait for the copy, which a capture does not allow.
        return array if self._device == "cpu" else wz.copy(array, out=wz.zeros(array.shape, int32, self._device))
