"""The values that kernels pass around, split into what is known at compile time and what is not."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple, Self, cast, dataclass_transform

from llvmlite import ir

_builders: list[ir.IRBuilder] = []


def emit() -> ir.IRBuilder:
    """Where the next instruction goes."""
    return _builders[-1]


@contextlib.contextmanager
def emitting(builder: ir.IRBuilder) -> Iterator[None]:
    _builders.append(builder)
    try:
        yield
    finally:
        _builders.pop()


class Leaf:
    """Run-time data: one or more parts of one kind."""

    def __init__(self, *parts: Any) -> None:
        self.parts = parts

    @property
    def kind(self) -> Hashable:
        raise NotImplementedError


@dataclass_transform(frozen_default=True)
class Record:
    """A structure for kernels. Fields that hold no Leaf are compile-time constants."""

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(frozen=True)(cls)

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)  # type: ignore[type-var]


class Method(Record):
    owner: Any
    name: str

    def __call__(self, *arguments: Any) -> Any:
        return getattr(self.owner, self.name)(*arguments)


class Tree(NamedTuple):
    """A value without its run-time parts. Code is compiled once per distinct tree."""

    cls: type | None  # None for a constant
    detail: Any  # a constant's value, a leaf's kinds, or the trees of the fields

    def kinds(self) -> list[Any]:
        if self.cls is None:
            return []
        if issubclass(self.cls, Leaf):
            return list(self.detail)
        return [kind for field in self.detail for kind in field.kinds()]

    def build(self, parts: Iterator[Any], leaf: type | None = None) -> Any:
        """The value again, from its parts in order. `leaf` replaces the class of its leaves."""
        if self.cls is None:
            return self.detail
        if issubclass(self.cls, Leaf):
            return (leaf or self.cls)(*(next(parts) for _ in self.detail))
        fields = [field.build(parts, leaf) for field in self.detail]
        return tuple(fields) if self.cls is tuple else self.cls(*fields)


def flatten(value: Any) -> tuple[Tree, list[Any]]:
    parts: list[Any] = []

    def visit(value: Any) -> Tree:
        if isinstance(value, Leaf):
            parts.extend(value.parts)
            return Tree(type(value), (value.kind,) * len(value.parts))
        if isinstance(value, Record):
            return Tree(type(value), tuple(map(visit, vars(value).values())))
        return Tree(tuple, tuple(map(visit, value))) if type(value) is tuple else Tree(None, value)

    return visit(value), parts


class Traced:
    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        functools.update_wrapper(self, function)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self.function(*arguments, **keywords)

    def __get__(self, owner: Any, cls: type | None = None) -> Any:
        return self if owner is None else functools.partial(self, owner)

    def __repr__(self) -> str:
        return f"{self.function.__module__}.{self.function.__qualname__}"


class Routine(Traced):
    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        assert not keywords, "a routine takes its arguments by position"
        from wootz.backends.cpu.jit import bridge  # Numba loads only when there is something to compile

        return bridge.call(self, arguments)


def traced(function: Callable[..., Any]) -> Callable[..., Any]:
    """Make a function that emits instructions callable from routines."""
    return cast(Callable[..., Any], Traced(function))


def routine(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a function with Numba, once for each kind of arguments, and inline it into its callers."""
    return cast(Callable[..., Any], Routine(function))
