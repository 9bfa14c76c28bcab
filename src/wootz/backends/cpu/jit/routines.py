"""Routines are the functions whose loops and branches happen at run time. Numba compiles them."""

import inspect
from collections.abc import Callable
from typing import Any, cast

from wootz.backends.cpu.jit.tracing import Traced, emit


class Routine(Traced):
    """Calling a routine emits a call of its compiled code."""

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        if keywords:
            raise TypeError("a routine takes its arguments by position")
        try:
            bound = inspect.signature(self.function).bind(*arguments)
        except TypeError:
            wanted = ", ".join(inspect.signature(self.function).parameters)
            raise TypeError(f"{self.function.__name__} takes ({wanted}), got {len(arguments)} arguments") from None
        bound.apply_defaults()
        emit()  # raises outside of a kernel
        from wootz.backends.cpu.jit import bridge  # Numba loads only when there is something to compile

        return bridge.call(self, bound.args)


def routine(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compiles a function with Numba, once for each kind of arguments, and inlines it into its callers."""
    return cast(Callable[..., Any], Routine(function))
