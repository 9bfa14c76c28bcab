"""The layout of a Weight on the CPU."""

from typing import NamedTuple

from wootz.core import arrays
from wootz.core.arrays import HostArray
from wootz.core.dtypes import DType


class DensePanels(NamedTuple):
    shape: tuple[int, int]
    dtype: DType

    @property
    def format(self) -> str:
        return self.dtype.name

    def unpack(self, data: HostArray) -> HostArray:
        return data.copy()


class Coded:
    def __init__(self, matrix):
        self.matrix, self.shape, self.format = matrix, matrix.shape, matrix.scheme.format
        self.dtype = arrays.np.dtype("float32")

    def unpack(self, data):
        return self.matrix


def pack(matrix: HostArray) -> tuple[DensePanels, HostArray]:
    if hasattr(matrix, "codes"):
        return Coded(matrix), matrix.codes
    return DensePanels(matrix.shape, matrix.dtype), matrix.copy()
