"""What can be checked: a backend by its name, or anyone's function."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from wootz.backends.registered import Kernel, RegisteredBackend
from wootz.core.arrays import torch_type
from wootz.core.device import kind_of
from wootz.core.errors import BackendError, UnsupportedError
from wootz.core.op import Op
from wootz.core.weight import Packed
from wootz.dispatch.choice import BACKENDS
from wootz.dispatch.devices import named
from wootz.ops import require


class Declined(Exception):
    """The subject does not take this call."""


@dataclass(frozen=True)
class Arrays:
    """The kind of array that a subject is handed. On a device, DeviceArrays stand in for NumPy's."""

    library: str = "numpy"
    device: str = "cpu"

    def __post_init__(self) -> None:
        require.choice("arrays", self.library, ("numpy", "torch"))
        if not isinstance(self.device, str):
            raise TypeError(f"device needs to be a string, got {self.device!r}")

    def unavailable(self) -> str | None:
        if self.library == "numpy":
            try:
                named(self.device)
            except UnsupportedError as error:
                return f"no arrays on {self.device}: {error}"
            return None
        try:
            import torch

            torch.empty(1, device=self.device).cpu()
        except (ImportError, AssertionError, RuntimeError) as error:
            return f"no torch tensors on {self.device}: {str(error).splitlines()[0]}"
        return None


class Subject(ABC):
    """One op of one implementation."""

    op: Op
    name: str
    arrays: Arrays
    is_backend: bool  # if so, wootz validates its calls, and it draws from the shared generator
    is_importable: bool  # whether a new process finds it by its name

    @property
    def device(self) -> str:
        return self.arrays.device

    @property
    def may_flush(self) -> bool:
        """Tells whether float32 subnormals may count as zeros."""
        return kind_of(self.device) == "webgpu"

    def unavailable(self) -> str | None:
        return replace(self.arrays, device=self.device).unavailable()

    def declines(self, arguments: Mapping[str, Any]) -> str | None:
        return None

    def takes(self, keyword: str) -> bool:
        return keyword in self.op.parameters

    @property
    def promises_same_bits(self) -> bool:
        """Tells whether it promises a row the same bits in any batch."""
        return False

    @abstractmethod
    def __call__(self, arguments: Mapping[str, Any]) -> Any: ...


class Named(Subject):
    """A backend. Its name is strict, so no other backend can stand in for it."""

    is_backend = True

    def __init__(self, op: Op, name: str, arrays: Arrays) -> None:
        self.op, self.name, self.arrays = op, name, arrays
        self.is_importable = not isinstance(BACKENDS.get(name), RegisteredBackend)

    @property
    def device(self) -> str:
        # Host arrays would be copied into dense ones, and the kernels would meet neither strides nor guards.
        return BACKENDS[self.name].device if self.arrays == Arrays() else self.arrays.device

    def unavailable(self) -> str | None:
        if self.name not in BACKENDS:
            return f"{self.name} is not a backend here (there are: {', '.join(BACKENDS)})"
        return BACKENDS[self.name].unavailable() or super().unavailable()

    def declines(self, arguments: Mapping[str, Any]) -> str | None:
        return BACKENDS[self.name].lacks_op(self.op)

    @property
    def promises_same_bits(self) -> bool:
        return self.name == "cpu"

    def __call__(self, arguments: Mapping[str, Any]) -> Any:
        try:
            return self.op.function(**arguments, backend=self.name)
        except UnsupportedError as error:
            raise Declined(str(error).removeprefix(f"{self.op.name}: {self.name} ")) from None
        except BackendError as error:
            if isinstance(error.__cause__, NotImplementedError):
                raise Declined(str(error.__cause__) or "raises NotImplementedError") from None
            raise


class Function(Subject):
    is_backend = False

    def __init__(self, op: Op, function: Callable[..., Any], arrays: Arrays, name: str | None = None) -> None:
        self.op, self.arrays, self._kernel = op, arrays, Kernel(op, function)
        module, own_name = getattr(function, "__module__", None), getattr(function, "__name__", "function")
        self.name = name or f"{module}:{own_name}"
        is_global = module != "__main__" and getattr(sys.modules.get(str(module)), own_name, None) is function
        self.is_importable = name is not None or is_global

    def takes(self, keyword: str) -> bool:
        return self._kernel.takes(keyword)

    def declines(self, arguments: Mapping[str, Any]) -> str | None:
        return next((f"does not take {name}" for name in arguments if not self.takes(name)), None)

    def __call__(self, arguments: Mapping[str, Any]) -> Any:
        kernel = self._kernel
        given = {name: self._convert(value) for name, value in arguments.items()}
        try:
            return kernel(given)
        except (NotImplementedError, UnsupportedError) as error:
            raise Declined(str(error) or "raises NotImplementedError") from None
        except Exception as error:
            # Its signature does not say whether it handles a Weight, or None for a required parameter.
            if not kernel.takes_weights and any(isinstance(value, Packed) for value in given.values()):
                raise Declined("cannot read a Weight") from None
            absent = [name for name in kernel.leading[: kernel.min_leading] if name not in given]
            if absent and isinstance(error, TypeError | AttributeError):
                raise Declined(f"needs {absent[0]}") from None
            raise

    def _convert(self, value: Any) -> Any:
        if self.arrays.library == "torch" and isinstance(value, np.dtype):
            return torch_type(value)
        return value
