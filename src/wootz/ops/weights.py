"""Weights: matrices laid out once for the kernels that read them."""

from typing import Any

import numpy as np

from wootz.core.arrays import Array, HostArray, as_numpy
from wootz.core.dtypes import STORAGE, as_dtype, float32, one_of
from wootz.core.weight import Packed, values
from wootz.dispatch.choice import CPU

_PICKLE_VERSION = 1


class Weight(Packed):
    """An immutable `[N, K]` matrix for `linear` and `embedding`. Its pickle opens on any machine."""

    __slots__ = ()
    __module__ = "wootz"  # the name that pickles store

    @property
    def shape(self) -> tuple[int, int]:
        return self._layout.shape

    @property
    def format(self) -> str:
        """ "float32", "float16" or "bfloat16"."""
        return self._layout.format

    @property
    def nbytes(self) -> int:
        return self._data.nbytes

    def __repr__(self) -> str:
        return f"Weight(shape={self.shape}, format={self.format!r})"

    def __getstate__(self) -> dict[str, Any]:
        matrix = self._layout.unpack(self._data)
        return {"version": _PICKLE_VERSION, "format": self.format, "values": _to_plain(matrix)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["version"] != _PICKLE_VERSION:
            raise ValueError(f"this Weight has format version {state['version']}: it needs a newer wootz")
        self._layout, self._data = CPU.pack(_from_plain(*state["values"]))


def pack(weight: Array | Weight) -> Weight:
    """The `[N, K]` matrix with the same values and type, laid out for its device."""
    if isinstance(weight, Weight):
        return weight
    return Weight(*CPU.pack(_matrix("pack", weight)))


def dequantize(weight: Weight) -> HostArray:
    """The exact values of a Weight, as a float32 NumPy array."""
    if not isinstance(weight, Weight):
        raise TypeError(f"dequantize: weight needs to be a Weight, got {type(weight).__name__}")
    return values(weight).astype(float32, copy=False)


def _matrix(context: str, weight: Array) -> HostArray:
    matrix = as_numpy(f"{context}: weight", weight)
    if matrix.dtype not in STORAGE:
        raise TypeError(f"{context}: weight needs type {one_of(STORAGE)}, got {matrix.dtype}")
    if matrix.ndim != 2:
        raise ValueError(f"{context}: weight needs shape [N, K], got {matrix.shape}")
    return matrix


def _to_plain(array: HostArray) -> tuple[str, tuple[int, ...], bytes]:
    """Built-in types and little-endian bytes, which no library's release can change."""
    return (
        array.dtype.name,
        array.shape,
        array.view(f"u{array.itemsize}").astype(f"<u{array.itemsize}").tobytes(),
    )


def _from_plain(name: str, shape: tuple[int, ...], data: bytes) -> HostArray:
    dtype = as_dtype("a pickled Weight's type", name, STORAGE)
    words = np.frombuffer(data, f"<u{dtype.itemsize}").astype(f"u{dtype.itemsize}", copy=False)
    return words.view(dtype).reshape(shape)
