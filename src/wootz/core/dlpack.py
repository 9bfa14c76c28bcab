"""DLPack for bfloat16, which NumPy refuses: the capsule crosses with its type relabelled as uint16."""

import ctypes
from typing import Any

import numpy as np

from wootz.core.dtypes import bfloat16

_HOST_DEVICES = (1, 3)  # kDLCPU, kDLCUDAHost
_UINT, _BFLOAT = 1, 4  # DLDataTypeCode
_CODE_FIELD = 20  # offset of DLTensor.dtype.code
_TENSOR_FIELD = {b"dltensor": 0, b"dltensor_versioned": 32}  # offset of the DLTensor, by capsule name

_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_pointer_of = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Relabelled:
    """Exports what `source` does, with type code `old` replaced by `new`."""

    def __init__(self, source: Any, old: int, new: int) -> None:
        self.source, self.old, self.new = source, old, new
        self.changed = False

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.source.__dlpack_device__()

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self.source.__dlpack__(**options)
        name = _name_of(capsule)
        code = ctypes.c_uint8.from_address(_pointer_of(capsule, name) + _TENSOR_FIELD[name] + _CODE_FIELD)
        if code.value == self.old:
            code.value, self.changed = self.new, True
        return capsule


def is_on_host(array: Any) -> bool:
    return array.__dlpack_device__()[0] in _HOST_DEVICES


def to_numpy(array: Any) -> Any:
    source = _Relabelled(array, _BFLOAT, _UINT)
    view = np.from_dlpack(source)
    return view.view(bfloat16) if source.changed else view


def exportable(array: Any) -> Any:
    """What to hand another library's `from_dlpack` for this NumPy array."""
    return _Relabelled(array.view(np.uint16), _UINT, _BFLOAT) if array.dtype == bfloat16 else array
