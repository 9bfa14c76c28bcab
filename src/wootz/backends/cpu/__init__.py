"""This is the tuned CPU backend. Numba loads only when a call needs a kernel."""

from collections.abc import Callable, Sequence
from typing import Any

from wootz.backends import shelter
from wootz.backends.planners import PlanningBackend, planner_of
from wootz.core.arrays import HostArray
from wootz.core.custom import CustomOp
from wootz.core.op import Call, Operands, Runner
from wootz.core.quantized import Quantized
from wootz.core.stored import Stored
from wootz.core.weight import Layout


class CpuBackend(PlanningBackend):
    name = "cpu"
    runs_custom_ops = True

    def declines(self, call: Call) -> str | None:
        if isinstance(call.op, CustomOp) and not call.is_double:
            return None if call.op.planner else "has no kernel for it: give it a planner"
        return super().declines(call)

    def prepare(self, call: Call) -> Runner:
        if call.op.is_custom and not call.writes_nothing:
            return shelter.import_module(f"{__name__}.custom.runner").CustomRunner(call)
        shelter.import_module(f"{__name__}.program")
        from wootz.backends.cpu.program import Program

        program = Program()
        if not call.writes_nothing:
            planner_of(self.name, call.op)(program, **call.specs, **call.options)
        return program.finish(list(call.specs.values()))

    def frozen(self, run: Runner) -> Runner:
        # Only a CustomRunner has this method, and its module may not be loaded.
        return run.current() if hasattr(run, "current") else run

    def record(self, steps: Sequence[tuple[Any, Operands]]) -> Callable[[], object]:
        shelter.import_module(f"{__name__}.program")
        from wootz.backends.cpu.program import Recording
        from wootz.backends.cpu.program import Runner as NativeRunner

        if not all(isinstance(run, NativeRunner) for run, _ in steps):
            return shelter.import_module(f"{__name__}.custom.runner").record(steps)
        return Recording(steps)

    def pack(self, matrix: HostArray | Quantized | Stored) -> tuple[Layout, HostArray]:
        shelter.import_module(f"{__name__}.packing")
        from wootz.backends.cpu import packing

        return packing.pack(matrix)
