"""From a validated call to its Program. It raises UnsupportedError for a call past the adapter's limits."""

from wootz.backends.webgpu.kernels import attention, elementwise, linear, rope, rowwise, sampling
from wootz.backends.webgpu.program import Program, Traits
from wootz.core.device import HOST
from wootz.core.op import Call

_FAMILIES = {
    attention: ("attention", "paged_attention", "write_kv"),
    elementwise: ("add", "copy", "gelu", "gelu_mul", "mul", "silu", "silu_mul", "softcap"),
    linear: ("embedding", "linear"),
    rope: ("rope",),
    rowwise: ("add_rms_norm", "log_softmax", "rms_norm", "softmax"),
    sampling: ("argmax", "sample"),
}
_PLANNERS = {op: getattr(family, op) for family, ops in _FAMILIES.items() for op in ops}


def plan(call: Call, traits: Traits) -> Program:
    program = Program(traits)
    if not call.writes_nothing:
        specs = {
            name: program.setting(spec) if spec and spec.device == HOST else spec for name, spec in call.specs.items()
        }
        _PLANNERS[call.op.name](program, **specs, **call.options)
    return program
