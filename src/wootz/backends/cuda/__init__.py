"""This is the CUDA backend. NVIDIA's bindings load only when something asks for it."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from wootz.backends.gpu import GpuBackend
from wootz.core.op import Call, Operands, Runner


class CudaBackend(GpuBackend):
    name = device = "cuda"

    def unavailable(self) -> str | None:
        return _absence()

    def describe(self) -> dict[str, str]:
        from wootz.backends.cuda import driver

        return driver.describe()

    def declines(self, call: Call) -> str | None:
        from wootz.backends.cuda import planning

        return super().declines(call) or planning.refusal(call)

    def prepare(self, call: Call) -> Runner:
        from wootz.backends.cuda import planning
        from wootz.backends.cuda.launches import Executable

        device = self.open(int(call.device.partition(":")[2]))
        return Executable(planning.plan(call, device.traits), device)

    def _new_device(self, number: int) -> Any:
        from wootz.backends.cuda.device import CudaDevice

        return CudaDevice(number)

    def _recording(self, steps: Sequence[tuple[Any, Operands]], device: Any) -> Callable[[], object]:
        from wootz.backends.cuda.graph import Recording

        return Recording(steps, device)


@functools.cache
def _absence() -> str | None:
    try:
        from wootz.backends.cuda import driver
    except ImportError as error:
        return f"it needs the extra wootz[cuda13], or wootz[cuda12] for a driver older than 580 ({error})"
    return driver.absence()
