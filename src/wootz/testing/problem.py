"""A validated op call with its data: the question that a kernel's outputs answer."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from wootz.core.arrays import HostArray
from wootz.core.errors import prefixed
from wootz.core.op import Op, Operands
from wootz.core.spec import Spec
from wootz.dispatch.calls import as_operands, intercepted, validate
from wootz.ops.sampling import SAMPLE

Outputs = Mapping[str, HostArray]  # what a call wrote, by the operands' names
TINY, SMALLEST_NORMAL = 2.0**-149, 2.0**-126  # of float32


@dataclass(frozen=True)
class Problem:
    op: Op
    arguments: dict[str, Any]  # every input and checked option, as `op.reference` takes them
    outputs: dict[str, Spec]  # all that the op writes, the inputs that it updates included
    tiny: float = TINY  # the absolute error of a float32 operation that underflows

    def __getitem__(self, name: str) -> Any:
        return self.arguments[name]

    def but(self, **changes: Any) -> Self:
        return replace(self, arguments=self.arguments | changes)

    def exact(self) -> Any:
        """Returns what the op's reference does: the float64 result, before its rounding."""
        return self.op.reference(**self.arguments | self._updated_copies())

    def exact_outputs(self) -> dict[str, HostArray]:
        """Returns each of `outputs` before its rounding, which for an updated input is its contents afterwards."""
        updated = self._updated_copies()
        returned = self.op.reference(**self.arguments | updated)
        values = dict(zip(self.op.outputs, (returned,) if len(self.op.outputs) == 1 else returned, strict=True))
        return {name: (values | updated)[name] for name in self.outputs}

    def _updated_copies(self) -> dict[str, HostArray]:
        """Returns float64 copies for the reference to write, so that the problem keeps its inputs."""
        return {name: np.array(self[name], np.float64) for name in self.op.updates if self[name] is not None}


def pose(op: Op, /, *args: Any, **kwargs: Any) -> Problem:
    """Returns the problem of calling the op's public function so. Raises what that call would, and runs nothing."""
    calls = []
    with intercepted(lambda *call: calls.append(call)):
        op.function(*args, **kwargs)
    _, arguments, options, _, out_dtype = calls[0]
    problem = from_call(op, arguments, options, out_dtype)
    # The seed that `sample` has just made up is not the one behind the result.
    return problem.but(seed=None) if op is SAMPLE and kwargs.get("seed") is None else problem


def from_call(op: Op, arguments: Operands, options: tuple[Any, ...], out_dtype: Any) -> Problem:
    """Returns the problem of an intercepted call. It shares the call's arrays."""
    with prefixed(op.name):
        operands = as_operands(op, arguments)
        call = validate(op, operands, options, out_dtype)
        named = dict(zip(op.operands, operands, strict=True))
        if check_values := call.value_check():
            check_values(op.inputs, [named[name] for name in op.operands])
    written = {name: spec for name in op.outputs + op.updates if (spec := call.specs[name])}
    return Problem(op, {name: named[name] for name in op.inputs} | call.options, written)
