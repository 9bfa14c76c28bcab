"""This module has the twins of the structs in arrays.cuh, and turns any kernel argument into 64-bit words.

A struct is a NamedTuple with the C++ name and fields. A Spec stands for the address of its first element.
"""

import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

from wootz.backends.sizes import has_vectors, leading
from wootz.core.dtypes import DType, bfloat16, float16, float32, float64
from wootz.core.errors import UnsupportedError
from wootz.core.spec import WIDEST_ACCESS, Spec

TYPES = ("F32", "F16", "BF16", "F64", "I8", "I16", "I32", "I64")
MAX_AXES = 8
ANY = "Any"
_FLOATS = {float32: "f32", float16: "f16", bfloat16: "bf16", float64: "f64"}


class Row(NamedTuple):
    data: Spec | None
    step: int
    type: int


class Rows(NamedTuple):
    first: Row
    axes: int
    sizes: tuple[int, ...]
    strides: tuple[int, ...]


class Heads(NamedTuple):
    first: Row
    outer: int
    token: int
    head: int


def type_code(dtype: DType) -> int:
    """Any type but a float counts as an integer of its size."""
    return TYPES.index(_FLOATS.get(dtype, f"i{8 * dtype.itemsize}").upper())


def row(spec: Spec | None) -> Row:
    return Row(spec, spec.strides[-1], type_code(spec.dtype)) if spec else Row(None, 0, 0)


def rows(spec: Spec | None) -> Rows:
    axes = leading(spec) if spec else None
    sizes, strides = (axes.shape[::-1], axes.strides[::-1]) if axes else ((), ())
    if len(sizes) > MAX_AXES:
        raise UnsupportedError(f"numbers an array's rows through at most {MAX_AXES} axes that cannot be merged")
    padding = (0,) * (MAX_AXES - len(sizes))
    return Rows(row(spec), len(sizes), sizes + padding, strides + padding)


def heads(spec: Spec | None) -> Heads:
    """Describes an array with up to four axes."""
    return Heads(row(spec), *((0, 0, 0, *spec.strides[:-1])[-3:] if spec else (0, 0, 0)))


def vector_width(*specs: Spec) -> int:
    """Returns the elements in a 16-byte access to the widest of the types, or 1 unless all rows are such vectors."""
    width = WIDEST_ACCESS // max(spec.dtype.itemsize for spec in specs)
    return width if has_vectors(width, *specs) else 1


def tag(spec: Spec, is_fast: bool) -> str:
    """Names the array's type as a template argument."""
    return _FLOATS[spec.dtype] if is_fast else ANY


def encode(argument: Any) -> Iterator[int | Spec]:
    """An int is an i64. A float is a float32 in the first half of its word, and never inside a struct."""
    if isinstance(argument, tuple):
        for field in argument:
            yield from encode(field)
    elif isinstance(argument, float):
        yield struct.unpack("q", struct.pack("f4x", argument))[0]
    else:
        yield argument if isinstance(argument, Spec) else int(argument or 0)
