"""What the `use_backend` and `capture` blocks around a call have set, for each thread and asyncio task."""

import copy
import functools
import os
import threading
import weakref
from collections.abc import Callable, Hashable
from contextvars import ContextVar
from typing import Any, Generic, ParamSpec, TypeVar

Chain = str | tuple[str, ...] | None  # one strict name, names to try in order, or the default
Intercept = Callable[..., Any] | None  # takes the place of running a call, with the arguments of `calls.run`
Value = TypeVar("Value")
Returned = TypeVar("Returned")
Arguments = ParamSpec("Arguments")

plans: dict[Hashable, Any] = {}  # by signature, for all threads


class _WatchedExit:
    """An `__exit__` that ends its block even if Ctrl-C comes before its first line, where no `finally` can help.

    A `with` statement looks up `__exit__` before it enters, and drops it however it ends. The callback of a weak
    reference notices that, and as it runs no Python code, nothing can interrupt it.
    """

    def __get__(self, block: "Block[Any] | None", kind: "type[Block[Any]]") -> Callable[..., None]:
        if block is None:  # `ExitStack` asks the class
            return kind._exit
        method = functools.partial(block._exit)
        if block.outer is None:
            block._watch = weakref.ref(method, functools.partial(setattr, block, "is_over"))
        return method


class Block(Generic[Value]):
    """A context manager, or decorator, that sets a value until it ends. A context variable holds the innermost one."""

    __slots__ = ("_watch", "is_over", "outer", "value", "variable")
    __exit__ = _WatchedExit()

    def __init__(self, variable: "ContextVar[Block[Value]]", value: Value) -> None:
        self.variable, self.value = variable, value
        self.outer: Block[Value] | None = None  # set on entering
        self.is_over: object = False  # if true, the block no longer counts, whatever variable still holds it
        self._watch: object = None

    def __enter__(self) -> Any:
        if self.outer is not None:
            raise RuntimeError("a block of use_backend or capture can be entered only once")
        self.outer, self.is_over = innermost(self.variable), False
        self.variable.set(self)

    def _exit(self, *_: Any) -> None:
        if self.outer is not None and innermost(self.variable) is self:
            self.variable.set(self.outer)
        else:  # a generator has left it out of order, or in another context
            self.is_over = True
        self._watch = None

    def __call__(self, function: Callable[Arguments, Returned]) -> Callable[Arguments, Returned]:
        @functools.wraps(function)
        def within(*arguments: Arguments.args, **options: Arguments.kwargs) -> Returned:
            with copy.copy(self):
                return function(*arguments, **options)

        return within


def innermost(variable: "ContextVar[Block[Value]]") -> Block[Value]:
    """Return the innermost block that is not over."""
    block = variable.get()
    while block.is_over and block.outer is not None:
        block = block.outer
    return block


def _from_environment() -> Chain:
    names = tuple(os.environ.get("WOOTZ_BACKEND", "").replace(",", " ").split())
    return names[0] if len(names) == 1 else names or None


def _variable(name: str, default: Value) -> "ContextVar[Block[Value]]":
    outermost: Block[Value] = Block(None, default)  # type: ignore[arg-type]  # it is never entered
    return ContextVar(name, default=outermost)


CHAIN = _variable("wootz.chain", _from_environment())
INTERCEPT: "ContextVar[Block[Intercept]]" = _variable("wootz.intercept", None)


class Interception(Block[Intercept]):
    """A block in which op calls go to a function. Unlike a default backend, it ends for the tasks started in it too."""

    is_capture = False

    def __init__(self, intercept: Intercept) -> None:
        super().__init__(INTERCEPT, intercept)

    def __enter__(self) -> Any:
        self.thread = threading.get_ident()
        super().__enter__()

    def _exit(self, *error: Any) -> None:
        super()._exit(*error)
        self.is_over = True


def interceptions() -> list[Interception]:
    """List those around this call, from the inside out. `asyncio.to_thread` hands on other threads' blocks."""
    found, block = [], INTERCEPT.get()
    while isinstance(block, Interception) and block.outer is not None:
        if not block.is_over and block.thread == threading.get_ident():
            found.append(block)
        block = block.outer
    return found


def current_intercept() -> Intercept:
    blocks = interceptions()
    return blocks[0].value if blocks else None


def refuse_in_capture(name: str) -> None:
    if INTERCEPT.get().outer is not None and any(block.is_capture for block in interceptions()):
        raise RuntimeError(f"{name}: not allowed inside capture(), which only records ops")
