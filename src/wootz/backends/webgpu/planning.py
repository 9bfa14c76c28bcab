"""From a validated call to its Program. It raises UnsupportedError for a call past the adapter's limits."""

from wootz.backends.gpu import planners
from wootz.backends.webgpu.kernels import attention, elementwise, linear, rope, rowwise, sampling
from wootz.backends.webgpu.program import Program, Traits
from wootz.core.device import HOST
from wootz.core.op import Call

PLANNERS = planners(attention, elementwise, linear, rope, rowwise, sampling)


def plan(call: Call, traits: Traits) -> Program:
    program = Program(traits)
    if not call.writes_nothing:
        specs = {
            name: program.setting(spec) if spec and spec.device == HOST else spec for name, spec in call.specs.items()
        }
        PLANNERS[call.op.name](program, **specs, **call.options)
    return program
