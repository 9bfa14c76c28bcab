"""The tuned CPU backend. Numba loads only when a call needs a kernel."""

import importlib
from collections.abc import Callable, Sequence
from typing import Any

from wootz.core.arrays import HostArray
from wootz.core.op import Backend, Call, Operands, Runner
from wootz.core.quantized import Quantized
from wootz.core.weight import Layout

# The module of `kernels` that holds each op's planner, a function with the op's name.
_FAMILIES = {
    "attention": ("attention", "paged_attention"),
    "cache": ("write_kv",),
    "elementwise": ("add", "copy", "gelu", "gelu_mul", "mul", "silu", "silu_mul", "softcap"),
    "embedding": ("embedding",),
    "linear": ("linear",),
    "norm": ("add_rms_norm", "rms_norm"),
    "rope": ("rope",),
    "sampling": ("argmax", "sample"),
    "softmax": ("log_softmax", "softmax"),
}
_FAMILY_OF = {op: family for family, ops in _FAMILIES.items() for op in ops}


class CpuBackend(Backend):
    name = "cpu"

    @property
    def ops(self) -> list[str]:
        return list(_FAMILY_OF)

    def declines(self, call: Call) -> str | None:
        return "does not compute in float64" if call.is_double else None

    def prepare(self, call: Call) -> Runner:
        from wootz.backends.cpu.program import Program

        program = Program()
        if not call.writes_nothing:
            family = importlib.import_module(f"{__name__}.kernels.{_FAMILY_OF[call.op.name]}")
            getattr(family, call.op.name)(program, **call.specs, **call.options)
        return program.finish(list(call.specs.values()))

    def record(self, steps: Sequence[tuple[Any, Operands]]) -> Callable[[], object]:
        from wootz.backends.cpu.program import Recording

        return Recording(steps)

    def pack(self, matrix: HostArray | Quantized) -> tuple[Layout, HostArray]:
        from wootz.backends.cpu import panels

        return panels.pack(matrix)
