"""A matrix in the layout of one backend. `wootz.Weight` is its public face."""

from typing import Protocol

from wootz.core.arrays import HostArray
from wootz.core.dtypes import DType
from wootz.core.exchange import AnyArray, on_host
from wootz.core.quantized import Quantized


class Layout(Protocol):
    """A layout is how a backend arranges one matrix in a buffer of bytes. Equal layouts hash alike."""

    @property
    def shape(self) -> tuple[int, int]: ...

    @property
    def format(self) -> str: ...

    @property
    def dtype(self) -> DType:
        """This is the narrowest type that holds every value."""

    def unpack(self, data: HostArray) -> HostArray | Quantized:
        """Return the matrix in the form that every backend packs from."""


class Packed:
    __slots__ = ("__weakref__", "_data", "_layout")

    def __init__(self, layout: Layout, data: AnyArray) -> None:
        self._layout = layout
        self._data = data


def unpacked(matrix: Packed | HostArray) -> HostArray | Quantized:
    """Return the matrix in host memory, in the form that every backend packs from."""
    return matrix._layout.unpack(on_host(matrix._data)) if isinstance(matrix, Packed) else matrix


def values(matrix: Packed | HostArray) -> HostArray:
    """Return a plain array of the matrix's exact values."""
    plain = unpacked(matrix)
    return plain.values() if isinstance(plain, Quantized) else plain
