"""A weight is cut into slabs of rows, each of which fits one binding. matrices.wgsl reads one slab."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from wootz.backends.gpu.layouts import BYTE, DenseRows, as_array
from wootz.backends.sizes import count_rows
from wootz.backends.webgpu.coded import CodedRows, pack_coded
from wootz.backends.webgpu.program import Program, View, part, vectors_in
from wootz.core.arrays import HostArray
from wootz.core.dtypes import DType, float32
from wootz.core.quantized import BLOCK, Quantized
from wootz.core.spec import Spec
from wootz.core.weight import Stack

_ROWS = 4  # a slab has a multiple of so many, so that its outputs are whole vectors


class Slabs(NamedTuple):
    """Each slab of a quantized weight is a whole `CodedRows`, between two offsets."""

    shape: tuple[int, int]
    slabs: tuple[tuple[CodedRows, int, int], ...]

    @property
    def format(self) -> str:
        return self.slabs[0][0].format

    @property
    def dtype(self) -> DType:
        return float32

    def unpack(self, data: HostArray) -> Quantized:
        first, *others = slabs = [slab.unpack(data[start:end]) for slab, start, end in self.slabs]
        names = first.arrays().keys() - {"order"} if others else ()
        joined: dict[str, Any] = {name: np.concatenate([slab.arrays()[name] for slab in slabs]) for name in names}
        return replace(first, **joined)


def pack(matrix: Quantized, window: int) -> tuple[Slabs, HostArray]:
    def rows(first: int, count: int) -> tuple[CodedRows, HostArray]:
        return pack_coded(matrix.rows(slice(first, first + count)))

    fixed = rows(0, 0)[1].size
    step = max(1, (window - fixed) // max(1, rows(0, _ROWS)[1].size - fixed)) * _ROWS
    layouts, parts = zip(*(rows(first, step) for first in range(0, max(1, len(matrix.codes)), step)), strict=True)
    ends = np.cumsum([data.size for data in parts]).tolist()
    return Slabs(matrix.shape, tuple(zip(layouts, [0, *ends], ends, strict=False))), np.concatenate(parts)


class Slab(NamedTuple):
    first: int  # row
    rows: int
    arguments: dict[str, Any]
    options: dict[str, Any]


def _flat(weight: Spec) -> Spec:
    """Views a Weight of experts as the one matrix that has all their rows."""
    layout = weight.layout
    return replace(weight, shape=layout.flat.shape, layout=layout.flat) if isinstance(layout, Stack) else weight


def order_of(weight: Spec) -> Spec | None:
    """Returns the matrix column of each stored one, or -1 for padding. It is None if they are the same."""
    layout = _flat(weight).layout
    planes = layout.slabs[0][0].planes if isinstance(layout, Slabs) else ()
    return next(
        (Spec.dense(shape, dtype, weight.slot, at) for name, shape, dtype, at in planes if name == "order"), None
    )


def slabs(program: Program, weight: Spec) -> Iterator[Slab]:
    """A plain array of experts is cut only between them."""
    weight = _flat(weight)
    if isinstance(weight.layout, Slabs):
        yield from _coded(weight.layout, weight.slot)
        return
    array = as_array(weight)
    each, least = (1, _ROWS) if array.ndim == 2 else (array.shape[1], 1)  # an item's rows, and a slab's items
    pitch = max(abs(array.strides[0]), each * 4 * vectors_in(array) * array.dtype.itemsize, 1)
    step = max(1, program.traits.window_bytes // pitch // least) * least
    for first in range(0, max(1, array.shape[0]), step):
        rows = part(array, 0, first, first + step)
        view = program.vectors(rows)._replace(is_constant=isinstance(weight.layout, DenseRows))
        yield Slab(first * each, count_rows(rows), {"weight": view, "stored": 4 * vectors_in(array)}, {"bits": 0})


def _coded(layout: Slabs, slot: int) -> Iterator[Slab]:
    first = 0
    for slab, start, end in layout.slabs:
        data, planes = Spec.dense((end - start,), BYTE, slot, start), {plane.name: plane for plane in slab.planes}
        scheme, names = slab.scheme, tuple(name for name in planes if name != "order")
        arguments: dict[str, Any] = {
            "quads": View("quads", data, is_constant=True),
            "weight": View("words", data, is_constant=True),
        }
        arguments |= {"stored": slab.stored, "spans": planes["scales"].shape[1], "span_blocks": scheme.span // BLOCK}
        arguments |= {"zero": float(scheme.zero), "unit": None if scheme.unit == 1 else scheme.unit}
        arguments |= {name: planes[name].offset for name in names}
        options = {
            "bits": scheme.bits,
            "factors_per_block": BLOCK // scheme.group,
            "factor_bits": scheme.factor_bits,
            "planes": tuple((name, planes[name].dtype.name) for name in names),
            "table": tuple(np.frombuffer(bytes(scheme.table).ljust(16), "<u4").tolist()) if scheme.table else (),
            "is_e4m3": scheme.coding == "e4m3",
        }
        yield Slab(first, slab.shape[0], arguments, options)
        first += slab.shape[0]
