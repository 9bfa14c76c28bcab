"""The caller's arrays wherever they are: a NumPy view in host memory, and a DeviceArray elsewhere."""

import sys

from wootz.core import arrays, device, dlpack
from wootz.core.arrays import Array, HostArray
from wootz.core.device import OPENERS, DeviceArray
from wootz.core.libraries import CUPY, TORCH, Library

AnyArray = HostArray | DeviceArray


def as_array(name: str, value: Array) -> AnyArray:
    """Return a view of argument `name`, sharing its memory."""
    if isinstance(value, DeviceArray):
        return value
    if arrays.is_tensor(value):
        return adopt(name, value, TORCH) if value.is_cuda else arrays.as_numpy(name, value)
    if (cupy := sys.modules.get("cupy")) and isinstance(value, cupy.ndarray):
        return adopt(name, value, CUPY)
    return device.from_dlpack(value) if dlpack.is_on_cuda(value) else arrays.as_numpy(name, value)


def adopt(name: str, value: Array, library: Library) -> DeviceArray:
    number, address, shape, strides, dtype = library.describe(name, value)
    return DeviceArray(OPENERS["cuda"](number), address, shape, strides, dtype, value, library)


def like(model: Array, array: AnyArray) -> Array:
    """Return a new output in the library that `model` comes from."""
    if not isinstance(array, DeviceArray):
        return arrays.like(model, array)
    if array._library is not None:
        return array._owner
    return model.__array_namespace__().from_dlpack(array) if hasattr(model, "__array_namespace__") else array


def on_host(array: AnyArray) -> HostArray:
    return array._device.download(array) if isinstance(array, DeviceArray) else array


def kept(array: AnyArray) -> AnyArray:
    """Return a view that stays as it is when the caller changes the array's shape or storage in place."""
    if not isinstance(array, DeviceArray):
        return array.view()
    view = array._view(array.shape, array.strides, array.dtype)
    if array._library is not None:
        view._owner, view._library = array._library.alias(array._owner), array._library
    return view
