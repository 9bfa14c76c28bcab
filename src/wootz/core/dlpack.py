"""DLPack through NumPy, which refuses bfloat16 and CUDA memory: a capsule crosses with those two relabelled."""

import ctypes
from typing import Any

import numpy as np

from wootz.core.dtypes import bfloat16

CPU, CUDA, _CUDA_HOST, _METAL, _CUDA_MANAGED, WEBGPU = 1, 2, 3, 8, 13, 15  # DLDeviceType
_UINT, _BFLOAT = 1, 4  # DLDataTypeCode
_DEVICE_FIELD, _CODE_FIELD = 8, 20  # offsets of DLTensor.device and DLTensor.dtype.code
_TENSOR_FIELD = {b"dltensor": 0, b"dltensor_versioned": 32}  # offset of the DLTensor, by capsule name

_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_pointer_of = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Relabelled:
    """This exports what `source` does as being on `device`, with type code `old` replaced by `new`."""

    def __init__(self, source: Any, old: int | None, new: int, device: tuple[int, int], **options: Any) -> None:
        self.source, self.old, self.new, self.device, self.options = source, old, new, device, options
        self.changed = False

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.device

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self.source.__dlpack__(**options | self.options)
        name = _name_of(capsule)
        tensor = _pointer_of(capsule, name) + _TENSOR_FIELD[name]
        (ctypes.c_int32 * 2).from_address(tensor + _DEVICE_FIELD)[:] = [*self.device]
        code = ctypes.c_uint8.from_address(tensor + _CODE_FIELD)
        if code.value == self.old:
            code.value, self.changed = self.new, True
        return capsule


def is_on_host(array: Any) -> bool:
    return array.__dlpack_device__()[0] in (CPU, _CUDA_HOST)


def is_on_metal(array: Any) -> bool:
    return array.__dlpack_device__()[0] == _METAL


def is_on_cuda(value: Any) -> bool:
    return hasattr(value, "__dlpack__") and value.__dlpack_device__()[0] in (CUDA, _CUDA_MANAGED)


def to_numpy(array: Any, **options: Any) -> Any:
    """Return a NumPy array at the same addresses, which can be read only if they are the host's."""
    source = _Relabelled(array, _BFLOAT, _UINT, (CPU, 0), **options)
    view = np.from_dlpack(source)
    return view.view(bfloat16) if source.changed else view


def exportable(array: Any, device: tuple[int, int] = (CPU, 0)) -> Any:
    """Return what to hand another library's `from_dlpack` for this NumPy array."""
    if array.dtype == bfloat16:
        return _Relabelled(array.view(np.uint16), _UINT, _BFLOAT, device)
    return array if device[0] == CPU else _Relabelled(array, None, 0, device)
