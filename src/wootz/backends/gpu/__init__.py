"""The GPU backends share this base. Their libraries load only when something asks for them."""

import itertools
import os
import threading
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

from wootz.backends.planners import PlanningBackend
from wootz.core.device import DeviceArray
from wootz.core.dtypes import INDICES, STORAGE
from wootz.core.errors import UnsupportedError
from wootz.core.op import Backend, Operands, Runner
from wootz.core.spec import Spec


def copy_specs(array: DeviceArray, out: DeviceArray) -> tuple[Spec, Spec]:
    if array.dtype != out.dtype and not any({array.dtype, out.dtype} <= set(kind) for kind in (STORAGE, INDICES)):
        raise TypeError(f"an array of {array.dtype} cannot become one of {out.dtype} on {out.device}")
    return Spec.of(array, 0), Spec.of(out, 1)


class GpuBackend(PlanningBackend):
    """Its runners have the `device` that they run on."""

    def __init__(self) -> None:
        self._devices: dict[int, Any] = {}
        self._opening = threading.Lock()
        if hasattr(os, "register_at_fork"):  # a child lacks the thread that would release it
            os.register_at_fork(after_in_child=self._opening._at_fork_reinit)  # type: ignore[attr-defined]

    @abstractmethod
    def _new_device(self, number: int) -> Any: ...

    @abstractmethod
    def _recording(self, steps: Sequence[tuple[Any, Operands]], device: Any) -> Callable[[], object]: ...

    def open(self, number: int) -> Any:
        if number not in self._devices:
            if reason := self.unavailable():
                raise UnsupportedError(f"{self.name} is not available: {reason}")
            with self._opening:
                self._devices[number] = self._devices.get(number) or self._new_device(number)
        return self._devices[number]

    def synchronize(self) -> None:
        for device in list(self._devices.values()):
            device.synchronize()

    def record(self, steps: Sequence[tuple[Runner, Operands]]) -> Callable[[], object]:
        # A call on host data has no device: it copies and waits, which cannot be part of a GPU's graph.
        runs = [
            self._recording(list(run), device) if device else Backend.record(self, list(run))
            for device, run in itertools.groupby(steps, key=lambda step: getattr(step[0], "device", None))
        ]
        return lambda: [run() for run in runs]
