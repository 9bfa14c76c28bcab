"""The twins of the readers in matrices.cuh."""

from typing import Any, NamedTuple

from wootz.backends.cuda.arguments import Row, row, tag
from wootz.backends.gpu.layouts import CodedRows, as_array
from wootz.backends.sizes import divide_up, has_vectors
from wootz.core.dtypes import float16
from wootz.core.quantized import BLOCK
from wootz.core.spec import Spec

MAX_COLUMNS = 2**21  # up to here, multiplying by `span_inverse` divides exactly


class Dense(NamedTuple):
    first: Row
    pitch: int
    columns: int


class Coded(NamedTuple):
    codes: Spec | None
    high_bits: Spec | None
    scales: Spec | None
    wide_scales: Spec | None
    factors: Spec | None
    zeros: Spec | None
    mins: Spec | None
    min_factors: Spec | None
    columns: int
    spans: int
    span_inverse: int
    zero: int


class Reader(NamedTuple):
    type: str  # in C++
    argument: Dense | Coded
    chunk: int  # columns
    bits: int  # of an element, apart from its high bits
    order: Spec | None = None


def dense(matrix: Spec) -> Dense:
    return Dense(row(matrix), matrix.strides[0], matrix.shape[1])


def reader(weight: Spec) -> Reader:
    layout = weight.layout
    if not isinstance(layout, CodedRows):
        array = as_array(weight)
        return Reader(f"Dense<{tag(array, has_vectors(8, array))}>", dense(array), 8, 8 * array.dtype.itemsize)
    planes = {name: Spec.dense(shape, dtype, weight.slot, offset) for name, shape, dtype, offset in layout.planes}
    order, scheme, spans = planes.pop("order", None), layout.scheme, planes["scales"].shape[1]
    if planes["scales"].dtype != float16:
        planes["wide_scales"] = planes.pop("scales")
    extras = (
        "SCALES" if planes.keys() <= {"codes", "high_bits", "scales"} else "MINS" if "mins" in planes else "NO_MINS"
    )
    inverse = divide_up(2**32, scheme.span // BLOCK)
    fields: dict[str, Any] = dict.fromkeys(Coded._fields) | planes
    fields |= {"columns": layout.stored, "spans": spans, "span_inverse": inverse, "zero": scheme.zero}
    return Reader(f"Coded<{scheme.bits}, {extras}>", Coded(**fields), BLOCK, 8 if scheme.bits == 8 else 4, order)
