"""A call needs memory besides its operands: scratch space, and copies of its settings from the host."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

from wootz.core.arrays import HostArray, address
from wootz.core.device import DeviceArray
from wootz.core.dtypes import DType
from wootz.core.op import Operands
from wootz.core.sizes import round_up
from wootz.core.spec import Shape, Spec
from wootz.core.weight import Packed

SCRATCH, SETTINGS = -1, -2  # slots after the operands'
_ALIGNMENT = 256  # as cuBLAS and WebGPU's bindings want


class Temporaries:
    def __init__(self) -> None:
        self.scratch_bytes = self.settings_bytes = 0
        self.settings: list[tuple[int, int]] = []  # the slot of each, and its offset in SETTINGS

    def scratch(self, shape: Shape, dtype: DType) -> Spec:
        spec = Spec.dense(shape, dtype, SCRATCH, self.scratch_bytes)
        self.scratch_bytes += round_up(spec.size * dtype.itemsize, _ALIGNMENT)
        return spec

    def setting(self, spec: Spec) -> Spec:
        """Reserves a dense copy on the device of an operand in host memory."""
        self.settings.append((spec.slot, self.settings_bytes))
        self.settings_bytes += round_up(spec.size * spec.dtype.itemsize, 16)
        return replace(Spec.dense(spec.shape, spec.dtype, SETTINGS, self.settings[-1][1]), device=spec.device)


class Settings:
    """This lays the settings of some calls end to end. Calls that read the same host arrays share them."""

    def __init__(self, calls: Sequence[tuple[Temporaries, Operands]]) -> None:
        self.size = 0
        self.starts: list[int] = []  # of each call's
        self._arrays: list[tuple[int, HostArray]] = []
        known: dict[Hashable, int] = {}
        for program, operands in calls:
            own = [(offset, operands[slot]) for slot, offset in program.settings]
            key = tuple((address(x), x.shape, x.strides, x.dtype) for _, x in own)
            if key not in known:
                known[key] = self.size
                self._arrays += [(self.size + offset, x) for offset, x in own]
                self.size += program.settings_bytes
            self.starts.append(known[key])

    def read(self) -> bytearray:
        """Returns their values as they are now."""
        data = bytearray(self.size)
        for offset, values in self._arrays:
            data[offset : offset + values.nbytes] = values.tobytes()
        return data


def on_device(operands: Operands) -> list[Any]:
    """Returns each operand's DeviceArray, or None."""
    return [x if type(x) is DeviceArray else x._data if isinstance(x, Packed) else None for x in operands]
