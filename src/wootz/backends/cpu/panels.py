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


def pack(matrix: HostArray) -> tuple[DensePanels, HostArray]:
    return DensePanels(matrix.shape, matrix.dtype), matrix.copy()
