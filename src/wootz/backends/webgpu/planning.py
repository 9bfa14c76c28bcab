"""This module turns a validated call into its Program.

It raises UnsupportedError for a call past the adapter's limits.
"""

from wootz.backends.planners import planner_of
from wootz.backends.webgpu.program import Program, Traits
from wootz.core.device import HOST
from wootz.core.op import Call


def plan(call: Call, traits: Traits) -> Program:
    program = Program(traits)
    if not call.writes_nothing:
        specs = {
            name: program.setting(spec) if spec and spec.device == HOST else spec for name, spec in call.specs.items()
        }
        planner_of("webgpu", call.op)(program, **specs, **call.options)
    return program
