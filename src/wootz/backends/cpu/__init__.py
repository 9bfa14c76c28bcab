"""This is the tuned CPU backend. Numba loads only when a call needs a kernel."""

from collections.abc import Callable, Sequence
from typing import Any

from wootz.backends import shelter
from wootz.backends.planners import PlanningBackend, planner_of
from wootz.core.arrays import HostArray
from wootz.core.op import Call, Operands, Runner
from wootz.core.quantized import Quantized
from wootz.core.stored import Stored
from wootz.core.weight import Layout


class CpuBackend(PlanningBackend):
    name = "cpu"

    def prepare(self, call: Call) -> Runner:
        shelter.import_module(f"{__name__}.program")
        from wootz.backends.cpu.program import Program

        program = Program()
        if not call.writes_nothing:
            planner_of(self.name, call.op)(program, **call.specs, **call.options)
        return program.finish(list(call.specs.values()))

    def record(self, steps: Sequence[tuple[Any, Operands]]) -> Callable[[], object]:
        shelter.import_module(f"{__name__}.program")
        from wootz.backends.cpu.program import Recording

        return Recording(steps)

    def pack(self, matrix: HostArray | Quantized | Stored) -> tuple[Layout, HostArray]:
        shelter.import_module(f"{__name__}.packing")
        from wootz.backends.cpu import packing

        return packing.pack(matrix)
