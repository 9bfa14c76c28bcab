"""Moving arrays and weights between the host and a device, on request or around a call."""

from collections.abc import Callable
from typing import Any

from wootz.core.arrays import HostArray
from wootz.core.device import HOST, Device, DeviceArray, open_device
from wootz.core.exchange import AnyArray, on_host
from wootz.core.op import Backend, Call, Operands, Runner
from wootz.core.quantized import Quantized
from wootz.core.stored import Stored
from wootz.core.weight import Layout, Packed, shaped, unpacked
from wootz.dispatch.choice import CPU


def device_of(operand: AnyArray | Packed) -> Device | None:
    data = operand._data if isinstance(operand, Packed) else operand
    return data._device if isinstance(data, DeviceArray) else None


def pack_on(device: Device | None, matrix: AnyArray | Quantized | Stored) -> tuple[Layout, AnyArray]:
    if device is not None:
        return device.pack(matrix.read() if isinstance(matrix, Stored) else matrix)
    return CPU.pack(on_host(matrix) if isinstance(matrix, DeviceArray) else matrix)


def moved(operand: AnyArray | Packed, device: Device | None) -> Any:
    """Return the operand on `device`, which is None for the host. It is not copied if it is there already."""
    if device_of(operand) is device:
        return operand
    if isinstance(operand, Packed):
        return type(operand)(*shaped(operand._layout.shape, *pack_on(device, unpacked(operand))))
    values: HostArray = on_host(operand)
    return values if device is None else device.holding(values)


def needs_staging(call: Call, backend: Backend) -> bool:
    return backend.device != HOST and any(spec.device == HOST for spec in call.data.values())


def staged(call: Call, backend: Backend, run: Callable[..., Any]) -> Runner:
    """Return a runner that copies host data to the backend's device, calls `run` as an op does, and copies back."""
    op, device = call.op, open_device(backend.device if call.device == HOST else call.device)
    options = tuple(call.options[name] for name in op.options)

    def there(name: str, operand: Any) -> Any:
        if operand is None or device_of(operand) or (name not in call.data and not operand.shape):
            return operand
        return device.empty(operand.shape, operand.dtype) if name in op.outputs else moved(operand, device)

    def runner(operands: Operands) -> None:
        arguments = tuple(map(there, op.operands, operands))
        run(op, arguments, options, backend.name)
        for name, own, copy in zip(op.operands, operands, arguments, strict=True):
            if name in op.outputs + op.updates and copy is not own:
                own[...] = device.download(copy)

    return runner
