"""On a GPU a dense Weight is stored row by row."""

from typing import NamedTuple

import numpy as np

from wootz.core.arrays import HostArray
from wootz.core.device import Device, DeviceArray
from wootz.core.dtypes import DType
from wootz.core.sizes import round_up
from wootz.core.spec import Spec

BYTE = np.dtype(np.uint8)


class DenseRows(NamedTuple):
    """The rows have the matrix's own type, and are padded with zeros to whole vectors."""

    shape: tuple[int, int]
    dtype: DType

    @property
    def format(self) -> str:
        return self.dtype.name

    @property
    def padded(self) -> tuple[int, int]:
        return self.shape[0], round_up(self.shape[1], 8)

    def unpack(self, data: HostArray) -> HostArray:
        return data.view(self.dtype).reshape(self.padded)[:, : self.shape[1]]


def pack_dense(device: Device, source: HostArray | DeviceArray) -> tuple[DenseRows, DeviceArray]:
    layout = DenseRows((source.shape[0], source.shape[1]), source.dtype)
    if isinstance(source, DeviceArray):
        rows = device.zeros(layout.padded, source.dtype)
        device.copy(source[...], rows[:, : source.shape[1]])
    else:
        padding = layout.padded[1] - source.shape[1]
        rows = device.holding(np.pad(source, ((0, 0), (0, padding))) if padding else source)
    return layout, rows._view((rows.nbytes,), (1,), BYTE)


def as_array(weight: Spec) -> Spec:
    """Views a dense Weight as the plain array that it holds, padding included."""
    layout = weight.layout
    return Spec.dense(layout.padded, layout.dtype, weight.slot) if isinstance(layout, DenseRows) else weight
