"""The kinds of tensors that a block can declare.

A declaration holds sizes and a role, such as "q". A family says what a role is called in its files, and a block finds
the loaded tensor under that role in its `Weights`.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

import wootz as wz
from wootz.core.arrays import Array, HostArray

Weights = Mapping[str, Any]  # of one layer, or of what lies outside the layers, by role


class Vector(NamedTuple):
    """Loads as a float32 array."""

    role: str
    size: int


class Floats(NamedTuple):
    """Loads as a float32 array of this shape. A file may store it flat, or with other axes of size 1."""

    role: str
    shape: tuple[int, ...]
    convert: Callable[[HostArray], Any] | None = None  # from the values that are stored


class Table(NamedTuple):
    """Loads as a Weight with a row for each token of the vocabulary."""

    role: str
    shape: tuple[int, int]


class Ignored(NamedTuple):
    """A file may hold this tensor, but the model's makers do not read it."""

    role: str


class Projection(NamedTuple):
    """What a `Linear` loads as. Neighbouring parts of one format are joined into one matrix."""

    matrices: tuple[wz.Weight, ...]
    bias: Array | None
    is_exact: bool = False  # if so, no product rounds its input to 8 bits


@dataclass(frozen=True)
class Linear:
    """Matrices that multiply the same input, with their outputs side by side."""

    role: str
    columns: int
    parts: Mapping[str, int]  # the rows of each, by its own role
    biased: frozenset[str] = frozenset()  # the roles that need a bias. Those of other matrices may be among them.
    is_sensitive: bool = False  # if so, `quantize` leaves it as it is stored

    @property
    def rows(self) -> int:
        return sum(self.parts.values())

    def __call__(self, x: Array, weights: Weights, out: Array) -> Array:
        (matrices, bias, is_exact), start = weights[self.role], 0
        for matrix in matrices:
            own = np.s_[start : start + matrix.shape[0]]
            product(x, matrix, None if bias is None else bias[own], out[:, own], is_exact)
            start = own.stop
        return out


@dataclass(frozen=True)
class ExpertLinear:
    """A `Linear` for each expert. It loads as a Projection of Weights `[E, N, K]`."""

    role: str
    experts: int
    chosen: int  # for each token
    columns: int
    parts: Mapping[str, int]
    biased: bool = False

    @property
    def rows(self) -> int:
        return sum(self.parts.values())

    def __call__(self, x: Array, ids: Array, weights: Weights, out: Array) -> Array:
        (matrices, bias, is_exact), start = weights[self.role], 0
        for matrix in matrices:
            own = np.s_[..., start : start + matrix.shape[1]]
            own_bias = None if bias is None else bias[own]
            wz.expert_linear(x, matrix, ids, own_bias, activations=_activations(matrix, is_exact), out=out[own])
            start += matrix.shape[1]
        return out


def product(x: Array, matrix: wz.Weight, bias: Array | None, out: Array, is_exact: bool) -> None:
    wz.linear(x, matrix, bias, activations=_activations(matrix, is_exact), out=out)


def _activations(matrix: wz.Weight, is_exact: bool) -> str:
    """Round x to 8 bits, but no more coarsely than llama.cpp would. A float matrix stays exact."""
    # For the K formats llama.cpp has one scale of x per 256 columns, and "mxint8" is measured to be more accurate.
    return "exact" if is_exact else "mxint8" if matrix.format.endswith("_k") else "int8"


def matrix(role: str, rows: int, columns: int, biased: frozenset[str] = frozenset()) -> Linear:
    """Declare a product with one matrix."""
    return Linear(role, columns, {role: rows}, biased)


class ByPosition(Protocol):
    """Loads as a tuple of arrays with a row for each position, which no file holds. Equal ones are made once."""

    @property
    def role(self) -> str: ...

    @property
    def columns(self) -> int:
        """The float32 values in a row of all its arrays together."""

    def tables(self, context: int) -> tuple[HostArray, ...]: ...


Declaration = Vector | Floats | Table | Ignored | Linear | ExpertLinear | ByPosition
