"""Every quantized format is read into this one form, and every backend packs from it."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Literal, NamedTuple

import ml_dtypes
import numpy as np

from wootz.core.arrays import HostArray
from wootz.core.dtypes import float32
from wootz.core.sizes import round_up

BLOCK = 32  # stored rows are whole blocks, and int8 activations share a scale per block
E4M3 = np.dtype(ml_dtypes.float8_e4m3fn)

# "ternary" codes are at most 2. With "shared top bit", the codes of each 8 columns have the same highest bit. Both let
# a layout save room. An "e4m3" code is the bits of that float, and never a NaN.
Coding = Literal["plain", "ternary", "shared top bit", "e4m3"]


class Scheme(NamedTuple):
    format: str
    bits: int  # of a code: 2 to 6, or 8
    zero: int  # the level of 0, where there are no `zeros`
    span: int = BLOCK  # columns per entry of `scales`, `zeros` and `mins`: whole blocks
    group: int = BLOCK  # columns per entry of `factors` and `min_factors`: a block or half of one
    table: tuple[int, ...] = ()  # for codes of up to 4 bits, the level of each, from 0 to 255; else a code is its level
    unit: float = 1.0  # a power of two, which would make float16 scales inexact if they held it
    factor_bits: int = 8  # or 4, if there are factors and min factors, and all are from 0 to 15
    coding: Coding = "plain"


BASIC_FIELDS = Scheme._fields.index("table")


@dataclass(frozen=True)
class Quantized:
    """The matrix has the values `unit * scale * factor * (level - zero) - min * min_factor`, in float32 arithmetic.

    An absent factor is 1, and an absent min is 0.
    """

    scheme: Scheme
    columns: int  # K; `codes` may have more, as padding
    codes: HostArray  # uint8 [N, stored columns]
    scales: HostArray  # float [N, spans]
    factors: HostArray | None = None  # int8, or float8_e4m3fnuz of at least 0, [N, groups]
    zeros: HostArray | None = None  # int8, or for 8-bit codes uint8, [N, spans]
    mins: HostArray | None = None  # float16 [N, spans]
    min_factors: HostArray | None = None  # int8 [N, groups]
    order: HostArray | None = None  # int32 [stored columns]: the matrix column of each, -1 for padding

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.codes), self.columns

    @property
    def is_basic(self) -> bool:
        """Tells whether GPUs and the first version of pickles take it: its codes are evenly spaced, and not narrow."""
        scheme, integers = self.scheme, (array for array in (self.factors, self.zeros) if array is not None)
        has_basic_scheme = scheme.bits >= 4 and scheme[BASIC_FIELDS:] == Scheme("", 0, 0)[BASIC_FIELDS:]
        return has_basic_scheme and all(array.dtype == np.int8 for array in integers)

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
            return (wide if factors is None else wide * factors.astype(float32))[..., None]

        values = levels(scheme)[self.codes] if scheme.table or scheme.coding == "e4m3" else self.codes.astype(float32)
        values = values.reshape(rows, len(group_starts), scheme.group)
        with np.errstate(invalid="ignore", over="ignore"):
            values -= scheme.zero if self.zeros is None else per_group(self.zeros)
            values *= per_group(self.scales, self.factors) * scheme.unit
            if self.mins is not None:
                values -= per_group(self.mins, self.min_factors)
        values = values.reshape(rows, stored)
        if self.order is None:
            return np.ascontiguousarray(values[:, : self.columns])
        return values.take(stored_columns(self.order), axis=1)


def levels(scheme: Scheme) -> HostArray:
    """Returns the level of each code, in float32."""
    codes = np.arange(2**scheme.bits, dtype=np.uint8)
    return np.array(codes.view(E4M3) if scheme.coding == "e4m3" else scheme.table or codes, float32)


def joined(matrices: Sequence[Quantized]) -> Quantized:
    """Returns the matrix that has the rows of all these."""
    first, *others = matrices
    if not others:
        return first
    kinds = {(each.scheme, *((name, array.dtype) for name, array in each.arrays().items())) for each in matrices}
    if len(kinds) > 1 or any(each.order is not None for each in matrices):
        raise ValueError("need to be quantized alike and without act-order, to be joined")
    parts: dict[str, Any] = {
        name: np.concatenate([getattr(each, name) for each in matrices]) for name in first.arrays()
    }
    return replace(first, **parts)


def stored_columns(order: HostArray) -> HostArray:
    """Returns where each column of the matrix is stored."""
    return np.argsort(order)[np.count_nonzero(order < 0) :]


def whole_blocks(columns: int) -> int:
    return round_up(columns, BLOCK)
