"""A custom op is one that a user has defined. It brings its own planner, and no table knows its name."""

from collections.abc import Callable, Mapping
from typing import Any

from wootz.core.op import OPS, Checked, Op
from wootz.core.spec import Spec


class CustomOp(Op):
    is_custom = True
    definition: Callable[..., Any]  # as the user wrote it; `reference` widens its inputs and checks its results
    planner: Callable[..., None] | None = None  # for the `cpu` backend

    def check(self, specs: Mapping[str, Spec | None], options: Mapping[str, Any]) -> Checked:
        checked = super().check(specs, options)
        for name, array in self.reads.items():  # none of our own inputs has one axis twice
            if spec := specs[name]:
                named = list(zip(reversed(array.form(spec.ndim)), reversed(spec.shape), strict=False))
                if len(set(named)) != len(dict(named)):
                    raise ValueError(f"{name} needs shape [{array.axes}], got {spec.shape}")
        return checked


def custom_op_of(function: object) -> CustomOp | None:
    """Returns the op behind a function that `wootz.kernel.op` has made."""
    op = getattr(function, "_op", None)
    return op if isinstance(op, CustomOp) and op.function is function else None


def op_of(op: object) -> Op:
    """Returns one of our ops by its name, or a custom op by its function."""
    if found := OPS.get(op) if isinstance(op, str) else custom_op_of(op):
        return found
    raise ValueError(f"op needs to be one of {', '.join(sorted(OPS))}, got {op!r}")
