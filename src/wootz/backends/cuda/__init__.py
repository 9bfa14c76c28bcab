"""The CUDA backend. NVIDIA's bindings load only when something asks for it."""

import functools
import itertools
import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from wootz.core.errors import UnsupportedError
from wootz.core.op import Backend, Call, Operands, Runner

if TYPE_CHECKING:
    from wootz.backends.cuda.device import CudaDevice


class CudaBackend(Backend):
    name = device = "cuda"

    def __init__(self) -> None:
        self._devices: dict[int, CudaDevice] = {}
        self._opening = threading.Lock()

    def unavailable(self) -> str | None:
        return _absence()

    def open(self, number: int) -> "CudaDevice":
        if number not in self._devices:
            if reason := self.unavailable():
                raise UnsupportedError(f"cuda is not available: {reason}")
            from wootz.backends.cuda.device import CudaDevice

            with self._opening:
                self._devices[number] = self._devices.get(number) or CudaDevice(number)
        return self._devices[number]

    def describe(self) -> dict[str, str]:
        from wootz.backends.cuda import driver

        return driver.describe()

    def declines(self, call: Call) -> str | None:
        from wootz.backends.cuda import planning

        return planning.refusal(call)

    def prepare(self, call: Call) -> Runner:
        from wootz.backends.cuda import planning
        from wootz.backends.cuda.launches import Executable

        device = self.open(int(call.device.partition(":")[2]))
        return Executable(planning.plan(call, device.traits), device)

    def synchronize(self) -> None:
        for device in list(self._devices.values()):
            device.synchronize()

    def record(self, steps: Sequence[tuple[Runner, Operands]]) -> Callable[[], object]:
        from wootz.backends.cuda.graph import Recording

        # A call on host data has no device: it copies and waits, which no CUDA graph can.
        runs = [
            Recording(list(run), device) if device else Backend.record(self, list(run))
            for device, run in itertools.groupby(steps, key=lambda step: getattr(step[0], "device", None))
        ]
        return lambda: [run() for run in runs]


@functools.cache
def _absence() -> str | None:
    try:
        from wootz.backends.cuda import driver
    except ImportError as error:
        return f"it needs the extra wootz[cuda13], or wootz[cuda12] for a driver older than 580 ({error})"
    return driver.absence()
