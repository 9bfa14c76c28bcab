"""These records are the twins of the readers in matrices.cuh and coded.cuh."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from wootz.backends.cuda.arguments import Row, row, tag
from wootz.backends.cuda.tiles import TILE_COLUMNS, CodedTiles, Field
from wootz.backends.gpu.layouts import BYTE, as_array
from wootz.backends.sizes import has_vectors
from wootz.core.dtypes import int32
from wootz.core.spec import Spec
from wootz.core.weight import Stack


class Dense(NamedTuple):
    first: Row
    pitch: int
    columns: int


class Coded(NamedTuple):
    tiles: Spec
    columns: int
    zero: int
    table: tuple[int, int]  # sixteen bytes


class Reader(NamedTuple):
    """A reader is how kernels take one weight: their argument, and its C++ type."""

    argument: Dense | Coded
    type: str
    step: int  # the columns that a warp loads at once
    element: str = ""  # of a dense weight, as `tag` gives it
    order: Spec | None = None  # the matrix column of each stored one, if they differ
    is_light: bool = True  # whether decoding takes few registers

    @property
    def is_dense(self) -> bool:
        return isinstance(self.argument, Dense)


def dense(matrix: Spec) -> Dense:
    return Dense(row(matrix), matrix.strides[-2], matrix.shape[-1])


def as_stored(weight: Spec) -> Spec:
    """Views a dense Weight as the array that it holds, padding included, and a quantized stack as one matrix."""
    if not isinstance(weight.layout, Stack):
        return as_array(weight)
    flat = as_array(replace(weight, shape=weight.layout.flat.shape, layout=weight.layout.flat))
    return flat if flat.layout else Spec.dense((*weight.shape[:2], flat.shape[1]), flat.dtype, flat.slot)


def reader(weight: Spec) -> Reader:
    weight = as_stored(weight)
    if isinstance(weight.layout, CodedTiles):
        return _coded_reader(weight.layout, weight.slot)
    element = tag(weight, has_vectors(8, weight))
    return Reader(dense(weight), f"Dense<{element}>", 64, element)


def _coded_reader(layout: CodedTiles, slot: int) -> Reader:
    scheme, fields = layout.scheme, {field.name: field for field in layout.fields}
    first, second = np.array(scheme.table + (0,) * (16 - len(scheme.table)), np.uint8).view("<i8").tolist()
    argument = Coded(Spec.dense((1,), BYTE, slot), layout.steps * TILE_COLUMNS, scheme.zero, (first, second))
    if scheme.table:
        levels = "TABLE" if max(*scheme.table, scheme.zero) < 128 else "WIDE_TABLE"
    else:
        levels = "E4M3" if scheme.coding == "e4m3" else "CODES"
    if scheme.factor_bits == 4:
        factors = "NIBBLE", "NIBBLE"
    else:
        factors = _factor(fields.get("factors")), _factor(fields.get("min_factors"))
    scale = tag(Spec.dense((), fields["scales"].dtype, slot), True)
    has = (str(name in fields).lower() for name in ("mins", "zeros"))
    variant = scheme.bits, levels, scale, fields["scales"].entries, layout.groups, *factors, *has
    order = Spec.dense((layout.stored,), int32, slot, layout.order_offset) if layout.has_order else None
    is_light = scheme.bits <= 4 and not scheme.table and fields.keys() <= {"scales", "zeros"}
    return Reader(argument, f"Coded<{', '.join(map(str, variant))}>", TILE_COLUMNS, order=order, is_light=is_light)


def _factor(field: Field | None) -> str:
    return "ABSENT" if field is None else "INT8" if field.dtype == np.int8 else "FLOAT8"
