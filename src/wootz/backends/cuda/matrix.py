"""These records are the twins of the readers in matrices.cuh."""

from typing import Literal, NamedTuple

from wootz.backends.cuda.arguments import Row, row, tag
from wootz.backends.gpu.layouts import CodedRows, as_array
from wootz.backends.sizes import has_vectors
from wootz.core.dtypes import float16
from wootz.core.quantized import BLOCK
from wootz.core.sizes import ceil_div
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
    """A reader is how kernels take one weight: their argument, and what picks its C++ type."""

    argument: Dense | Coded
    chunk: int  # the columns that a thread loads at once
    bits: int  # of an element, apart from its high bits
    element: str = ""  # of a dense weight, as `tag` gives it
    code_bits: int = 0  # of a quantized one
    extras: Literal["SCALES", "MINS", "NO_MINS"] = "SCALES"  # what its blocks have besides codes
    order: Spec | None = None  # the matrix column of each stored one, if they differ

    @property
    def is_dense(self) -> bool:
        return isinstance(self.argument, Dense)

    @property
    def type(self) -> str:
        """Names the reader in C++."""
        return f"Dense<{self.element}>" if self.is_dense else f"Coded<{self.code_bits}, {self.extras}>"


def dense(matrix: Spec) -> Dense:
    return Dense(row(matrix), matrix.strides[0], matrix.shape[1])


def reader(weight: Spec) -> Reader:
    if isinstance(weight.layout, CodedRows):
        return _coded_reader(weight.layout, weight.slot)
    array = as_array(weight)
    return Reader(dense(array), chunk=8, bits=8 * array.dtype.itemsize, element=tag(array, has_vectors(8, array)))


def _coded_reader(layout: CodedRows, slot: int) -> Reader:
    planes = {name: Spec.dense(shape, dtype, slot, offset) for name, shape, dtype, offset in layout.planes}
    order, scales, scheme = planes.pop("order", None), planes["scales"], layout.scheme
    argument = Coded(
        codes=planes["codes"],
        high_bits=planes.get("high_bits"),
        scales=scales if scales.dtype == float16 else None,
        wide_scales=None if scales.dtype == float16 else scales,
        factors=planes.get("factors"),
        zeros=planes.get("zeros"),
        mins=planes.get("mins"),
        min_factors=planes.get("min_factors"),
        columns=layout.stored,
        spans=scales.shape[1],
        span_inverse=ceil_div(2**32, scheme.span // BLOCK),
        zero=scheme.zero,
    )
    coded = Reader(argument, chunk=BLOCK, bits=8 if scheme.bits == 8 else 4, code_bits=scheme.bits, order=order)
    if argument.scales and planes.keys() <= {"codes", "high_bits", "scales"}:
        return coded
    return coded._replace(extras="MINS" if argument.mins else "NO_MINS")
