"""Routines are the functions whose loops and branches happen at run time. Numba compiles them."""

from collections.abc import Callable
from typing import Any, cast

from wootz.backends.cpu.jit.tracing import Traced


class Routine(Traced):
    """Calling a routine emits a call of its compiled code."""

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        assert not keywords, "a routine takes its arguments by position"
        from wootz.backends.cpu.jit import bridge  # Numba loads only when there is something to compile

        return bridge.call(self, arguments)


def routine(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compiles a function with Numba, once for each kind of arguments, and inlines it into its callers."""
    return cast(Callable[..., Any], Routine(function))
