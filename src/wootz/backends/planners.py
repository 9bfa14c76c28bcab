"""Finds the kernels of the `cpu`, `cuda` and `webgpu` backends.

An op's planner is the function with the op's name in any module of the backend's `kernels` package. It takes the
backend's Program, then each operand's Spec and each option by name, and adds the launches that compute the call.
"""

import functools
import inspect
import pkgutil
from collections.abc import Callable, Iterator

from wootz.backends import shelter
from wootz.core.op import Backend, Call, Op

Planner = Callable[..., None]


class PlanningBackend(Backend):
    """A backend of our own kernels. It has a planner for every op that is not among its `gaps`."""

    def declines(self, call: Call) -> str | None:
        if call.is_double:
            return "does not compute in float64"
        if next(find_planners(self.name, call.op), None) is None:
            return f"has no planner for {call.op.name}, and declares no gap"
        return None


@functools.cache
def planner_of(backend: str, op: Op) -> Planner:
    return next(find_planners(backend, op))


def find_planners(backend: str, op: Op) -> Iterator[Planner]:
    """Yields the op's planners, of which there should be one. It imports a module only when it reaches it."""
    # The module named like the op, or like the op's own file, goes first, so that a first call seldom imports another.
    likely = op.name, op.function.__module__.rpartition(".")[2]
    for name in sorted(_modules(backend), key=lambda name: name not in likely):
        module = shelter.import_module(f"wootz.backends.{backend}.kernels.{name}")
        found = vars(module).get(op.name)
        if inspect.isfunction(found) and found.__module__.startswith(module.__name__):
            yield found


@functools.cache
def _modules(backend: str) -> list[str]:
    package = shelter.import_module(f"wootz.backends.{backend}.kernels")
    return [module.name for module in pkgutil.iter_modules(package.__path__)]
