"""This module turns a validated call into its Program."""

import numpy as np

from wootz.backends.cuda.arguments import MAX_AXES
from wootz.backends.cuda.kernels.recurrent import MAX_KEY_DIM
from wootz.backends.cuda.kernels.transfer import as_bytes, move
from wootz.backends.cuda.program import Program, Traits
from wootz.backends.planners import planner_of
from wootz.backends.sizes import is_aligned
from wootz.core.device import HOST
from wootz.core.errors import UnsupportedError
from wootz.core.op import Call
from wootz.core.spec import Spec


def refusal(call: Call) -> str | None:
    """Returns the limit of the CUDA kernels that the call exceeds, if any."""
    for name, spec in call.specs.items():
        if spec and name == "logits" and spec.shape[-1] >= np.iinfo(np.uint32).max:
            return "takes fewer than 2**32 - 1 ids"
    keys = {"gated_delta_rule": "k", "ssm_scan": "b"}.get(call.op.name)
    if keys and (spec := call.specs[keys]) and spec.shape[-1] > MAX_KEY_DIM:
        return f"takes {keys} of at most {MAX_KEY_DIM} channels, which fill a block's shared memory"
    if call.device != HOST and any(spec and spec.ndim > MAX_AXES for spec in call.specs.values()):
        try:
            plan(call, Traits(75, 1, has_cublas=False))
        except UnsupportedError as reason:
            return str(reason)
    return None


def plan(call: Call, traits: Traits) -> Program:
    program = Program(traits)
    if call.writes_nothing:
        return program
    op, specs = call.op, dict(call.specs)
    # Kernels take it that an element is aligned to its size. The rare array that is not goes through a copy.
    copies: dict[str, tuple[Spec, Spec]] = {}
    for name, spec in call.specs.items():
        if spec and spec.device == HOST:
            specs[name] = program.setting(spec)
        elif spec and not spec.layout and not is_aligned(spec.expand_last(), spec.dtype.itemsize):
            specs[name] = aligned = program.scratch(spec.shape, spec.dtype)
            copies[name] = as_bytes(spec), as_bytes(aligned)
    for name, (own, aligned) in copies.items():
        if name in op.inputs:
            move(program, own, aligned)
    planner_of("cuda", op)(program, **specs, **call.options)
    for name, (own, aligned) in copies.items():
        if name in op.outputs + op.updates:
            move(program, aligned, own)
    return program
