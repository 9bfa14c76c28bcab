"""A backend made of someone's own functions, each of which looks like an op."""

import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from wootz.core.arrays import is_tensor, to_torch, torch_type
from wootz.core.device import HOST, DeviceArray, open_device
from wootz.core.dtypes import FLOATS
from wootz.core.errors import UnsupportedError
from wootz.core.exchange import as_array
from wootz.core.op import OPS, Backend, Call, Op, Operands, Runner


class Kernel:
    """A function with an op's leading arguments and any of its keywords."""

    def __init__(self, op: Op, function: Callable[..., Any]) -> None:
        self.op, self.function = op, function
        ours = op.parameters.values()
        self.defaults = {p.name: p.default for p in ours}
        self.leading = [p.name for p in ours if p.kind is p.POSITIONAL_OR_KEYWORD]
        try:
            theirs = list(inspect.signature(function).parameters.values())
        except ValueError:  # a built-in function without a signature
            theirs = [inspect.Parameter("args", inspect.Parameter.VAR_POSITIONAL)]
        positional = [p for p in theirs if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        # The leading arguments end where the function's own parameters take one of our keywords' names.
        positional = [p for p in positional if p.name in self.leading or p.name not in self.defaults]
        takes_all = any(p.kind is p.VAR_POSITIONAL for p in theirs)
        self.max_leading = len(self.leading) if takes_all else len(positional)
        self.min_leading = sum(p.default is p.empty for p in positional)
        self.named = {p.name for p in theirs}
        self.takes_any_keyword = any(p.kind is p.VAR_KEYWORD for p in theirs)
        self.takes_weights = any("Weight" in str(p.annotation) for p in theirs)
        # The op's defaults replace its own, but None is passed only where it has none.
        keywords = [p for p in theirs if p.name in self.defaults and p.name not in self.leading]
        self._filled = {
            p.name: self.defaults[p.name] for p in keywords if self.defaults[p.name] is not None or p.default is p.empty
        }

    def lacks(self, used: Collection[str]) -> list[str]:
        """Lists the arguments in `used` that the function cannot take."""
        return [name for name in self.defaults if name in used and not self.takes(name)]

    def takes(self, name: str) -> bool:
        if name in self.leading:
            return self.leading.index(name) < self.max_leading
        # **kwargs may swallow `out`, so only a function that names it is asked to write there.
        return name in self.named or (self.takes_any_keyword and name not in self.op.outputs)

    def __call__(self, arguments: Mapping[str, Any]) -> Any:
        leading = [arguments.get(name) for name in self.leading[: self.max_leading]]
        while len(leading) > self.min_leading and leading[-1] is None:
            leading.pop()
        keywords = {k: v for k, v in arguments.items() if k not in self.leading and self.takes(k)}
        return self.function(*leading, **self._filled | keywords)


class RegisteredBackend(Backend):
    def __init__(self, name: str, kernels: Mapping[str, Callable[..., Any]], device: str, arrays: str) -> None:
        if not isinstance(kernels, Mapping) or not all(map(callable, kernels.values())):
            raise TypeError(f"register_backend: kernels needs to map op names to functions, got {kernels!r}")
        if unknown := [op for op in kernels if op not in OPS]:
            raise ValueError(f"register_backend: kernels needs names of ops, got {unknown[0]!r}")
        if arrays not in ("numpy", "torch"):
            raise ValueError(f"register_backend: arrays needs to be 'numpy' or 'torch', got {arrays!r}")
        if not isinstance(device, str) or ":" in device:
            raise ValueError(f"register_backend: device needs to be a kind of device, such as 'cuda', got {device!r}")
        self.name, self.device, self._arrays = name, device, arrays
        self._kernels = {op: Kernel(OPS[op], function) for op, function in kernels.items()}

    @property
    def ops(self) -> Collection[str]:
        return self._kernels.keys()

    def unavailable(self) -> str | None:
        try:
            if self.device != HOST:
                open_device(self.device)
        except UnsupportedError as error:
            return str(error)
        return None

    def declines(self, call: Call) -> str | None:
        kernel = self._kernels[call.op.name]
        if any(spec and spec.layout for spec in call.specs.values()):
            return "cannot read a Weight, whose layout is private"
        used = [name for name in call.op.inputs if call.specs[name] is not None]
        used += [name for name, value in _options(call).items() if _differs(value, kernel.defaults[name])]
        out, first = call.specs.get("out"), call.specs[call.op.inputs[0]]
        if out and first and out.dtype in FLOATS and out.dtype != first.dtype and "out_dtype" not in kernel.defaults:
            used.append("out")  # its result would be rounded twice
        lacking = kernel.lacks(used)
        return f"does not take {', '.join(lacking)}" if lacking else None

    def prepare(self, call: Call) -> Runner:
        op, kernel = call.op, self._kernels[call.op.name]
        options = {name: self._convert(value) for name, value in _options(call).items()}
        # A scalar that users write as a Python number arrives as one. Indices are always arrays.
        numbers = {name for name, array in op.reads.items() if array.may_be_number}
        outputs = call.outputs
        device = None if call.device == HOST else open_device(call.device)

        def argument(name: str, value: Any) -> Any:
            if isinstance(value, np.ndarray) and name in numbers and value.ndim == 0:
                return value.item()
            return self._convert(device.holding(value) if device and isinstance(value, np.ndarray) else value)

        def run(operands: Operands) -> None:
            named = zip(op.operands, operands, strict=True)
            given = {name: argument(name, value) for name, value in named if value is not None and kernel.takes(name)}
            returned = kernel(given | options)
            if returned is not None or not all(map(kernel.takes, outputs)):
                _deliver(returned, {name: operands[spec.slot] for name, spec in outputs.items()})

        return run

    def _convert(self, value: Any) -> Any:
        if self._arrays == "torch" and isinstance(value, np.ndarray):
            return to_torch(value)
        if self._arrays == "torch" and isinstance(value, DeviceArray):
            import torch

            return value._owner if is_tensor(value._owner) and value._library else torch.from_dlpack(value)
        if self._arrays == "torch" and isinstance(value, np.dtype):
            return torch_type(value)
        return value


def _options(call: Call) -> dict[str, Any]:
    """Returns the call's options, with `out_dtype` where the output's type is not the first input's."""
    out, first = call.specs.get("out"), call.specs[call.op.inputs[0]]
    if "out_dtype" in call.op.parameters and out and first and out.dtype != first.dtype:
        return call.options | {"out_dtype": out.dtype}
    return call.options


def _differs(value: Any, default: Any) -> bool:
    return value is not None if default is None else value != default


def _deliver(returned: Any, outputs: Mapping[str, Any]) -> None:
    """Copies what a function returned into the call's outputs."""
    if not outputs:
        return
    values = (returned,) if len(outputs) == 1 else returned
    if not isinstance(values, tuple | list) or len(values) != len(outputs):
        raise TypeError(f"its result needs to be a tuple of {len(outputs)} arrays, got {type(values).__name__}")
    views = [as_array("its result", value) for value in values]
    for view, (name, out) in zip(views, outputs.items(), strict=True):
        if view.shape != out.shape:
            raise ValueError(f"its result for {name} needs shape {out.shape}, got {view.shape}")
        if view.device != out.device:
            raise ValueError(f"its result for {name} needs to be on {out.device}, got an array on {view.device}")
    for view, out in zip(views, outputs.values(), strict=True):
        if isinstance(out, DeviceArray) and isinstance(view, DeviceArray):
            out._device.copy(view, out)
        else:
            out[...] = view
