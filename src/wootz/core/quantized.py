"""Every quantized format is read into this one form, and every backend packs from it."""

from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple

import numpy as np

from wootz.core.arrays import HostArray
from wootz.core.dtypes import float32
from wootz.core.sizes import round_up

BLOCK = 32  # stored rows are whole blocks, and int8 activations share a scale per block


class Scheme(NamedTuple):
    format: str
    bits: int  # of a code: 4, 5, 6 or 8
    zero: int  # the code of 0, where there are no `zeros`
    span: int = BLOCK  # columns per entry of `scales`, `zeros` and `mins`: whole blocks
    group: int = BLOCK  # columns per entry of `factors` and `min_factors`: a block or half of one


@dataclass(frozen=True)
class Quantized:
    """The matrix has the values `scale * factor * (code - zero) - min * min_factor`, in float32 arithmetic.

    An absent factor is 1, and an absent min is 0.
    """

    scheme: Scheme
    columns: int  # K; `codes` may have more, as padding
    codes: HostArray  # uint8 [N, stored columns]
    scales: HostArray  # float [N, spans]
    factors: HostArray | None = None  # int8 [N, groups]
    zeros: HostArray | None = None  # int8 [N, spans]
    mins: HostArray | None = None  # float16 [N, spans]
    min_factors: HostArray | None = None  # int8 [N, groups]
    order: HostArray | None = None  # int32 [stored columns]: the matrix column of each, -1 for padding

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.codes), self.columns

    def arrays(self) -> dict[str, HostArray]:
        named = ((field.name, getattr(self, field.name)) for field in fields(self))
        return {name: value for name, value in named if isinstance(value, np.ndarray)}

    def rows(self, which: Any) -> "Quantized":
        parts: dict[str, Any] = {name: part[which] for name, part in self.arrays().items() if name != "order"}
        return replace(self, **parts)

    def values(self) -> HostArray:
        (rows, stored), scheme = self.codes.shape, self.scheme
        group_starts = np.arange(0, stored, scheme.group)

        def per_group(spans: HostArray, factors: HostArray | None = None) -> HostArray:
            wide = spans.astype(float32)[:, group_starts // scheme.span]
            return (wide if factors is None else wide * factors)[..., None]

        values: HostArray = self.codes.reshape(rows, len(group_starts), scheme.group).astype(float32)
        with np.errstate(invalid="ignore"):
            values -= scheme.zero if self.zeros is None else per_group(self.zeros)
            values *= per_group(self.scales, self.factors)
            if self.mins is not None:
                values -= per_group(self.mins, self.min_factors)
        values = values.reshape(rows, stored)
        if self.order is None:
            return np.ascontiguousarray(values[:, : self.columns])
        return values.take(stored_columns(self.order), axis=1)


def stored_columns(order: HostArray) -> HostArray:
    """Returns where each column of the matrix is stored."""
    return np.argsort(order)[np.count_nonzero(order < 0) :]


def whole_blocks(columns: int) -> int:
    return round_up(columns, BLOCK)
