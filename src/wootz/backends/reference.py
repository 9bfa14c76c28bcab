"""Runs each op's own float64 definition, and rounds the result into the output."""

import numpy as np

from wootz.core.dtypes import bfloat16, float16, float32, float64
from wootz.core.op import Backend, Call, Operands, Runner


class ReferenceBackend(Backend):
    name = "reference"
    runs_custom_ops = True

    def prepare(self, call: Call) -> Runner:
        op = call.op
        first = call.specs[op.inputs[0]]
        is_double = first is not None and first.dtype == float64

        def run(operands: Operands) -> None:
            if call.writes_nothing:
                return
            with np.errstate(all="ignore"):
                values = op.reference(**dict(zip(op.inputs, operands, strict=False)), **call.options)
                values = (values,) if len(op.outputs) == 1 else values
                for out, value in zip(operands[len(op.inputs) :], values, strict=True):
                    if out is None:  # an optional output
                        continue
                    # Arithmetic is defined in float32, so a 16-bit result is the rounding of a float32 one.
                    by_float32 = out.dtype in (float16, bfloat16) and not is_double
                    out[...] = np.asarray(value, float32) if by_float32 else value

        return run
