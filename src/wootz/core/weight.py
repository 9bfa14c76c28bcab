"""A matrix in the layout of one backend. `wootz.Weight` is its public face."""

from typing import NamedTuple, Protocol

from wootz.core.arrays import HostArray
from wootz.core.dtypes import DType
from wootz.core.exchange import AnyArray, on_host
from wootz.core.quantized import Quantized


class Layout(Protocol):
    """A layout is how a backend arranges one matrix in a buffer of bytes. Equal layouts hash alike."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def format(self) -> str: ...

    @property
    def dtype(self) -> DType:
        """This is the narrowest type that holds every value."""

    def unpack(self, data: HostArray) -> HostArray | Quantized:
        """Return the matrix in the form that every backend packs from."""


class Stack(NamedTuple):
    """A stack is `[E, N, K]`: the rows of E matrices, laid out one after another as one matrix."""

    shape: tuple[int, ...]
    flat: Layout

    @property
    def format(self) -> str:
        return self.flat.format

    @property
    def dtype(self) -> DType:
        return self.flat.dtype

    def unpack(self, data: HostArray) -> HostArray | Quantized:
        return self.flat.unpack(data)


def shaped(shape: tuple[int, ...], layout: Layout, data: AnyArray) -> tuple[Layout, AnyArray]:
    """Give a matrix that has just been packed its shape, which may be that of a stack."""
    return (layout if len(shape) == 2 else Stack(tuple(shape), layout)), data


class Packed:
    __slots__ = ("__weakref__", "_data", "_layout")

    def __init__(self, layout: Layout, data: AnyArray) -> None:
        self._layout = layout
        self._data = data


def unpacked(matrix: Packed | HostArray) -> HostArray | Quantized:
    """Return the matrix in host memory, in the form that every backend packs from. A stack's rows are joined."""
    return matrix._layout.unpack(on_host(matrix._data)) if isinstance(matrix, Packed) else matrix


def values(matrix: Packed | HostArray) -> HostArray:
    """Return a plain array of the matrix's exact values."""
    plain = unpacked(matrix)
    plain = plain.values() if isinstance(plain, Quantized) else plain
    return plain.reshape(matrix._layout.shape) if isinstance(matrix, Packed) else plain
