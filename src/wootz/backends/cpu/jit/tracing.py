"""Tracing splits the values that kernels pass around into what is known at compile time and what is not."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple, Self, cast, dataclass_transform

from llvmlite import ir

_builders: list[ir.IRBuilder] = []


def emit() -> ir.IRBuilder:
    """Returns the builder that takes the next instruction."""
    if not _builders:
        raise RuntimeError("tiles and routines exist only within a kernel, which a planner has to launch")
    return _builders[-1]


@contextlib.contextmanager
def emitting(builder: ir.IRBuilder) -> Iterator[None]:
    """Sends the instructions that the block emits to `builder`."""
    _builders.append(builder)
    try:
        yield
    finally:
        _builders.pop()


class Leaf:
    """A leaf is run-time data: one or more parts of one kind."""

    def __init__(self, *parts: Any) -> None:
        self.parts = parts

    @property
    def kind(self) -> Hashable:
        raise NotImplementedError


@dataclass_transform(frozen_default=True)
class Record:
    """A record is a structure for kernels. Its fields that hold no Leaf are compile-time constants."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        dataclasses.dataclass(frozen=True)(cls)

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)  # type: ignore[type-var]


class Method(Record):
    """A method that is bound to its record is a record too, so that a routine can hold it."""

    owner: Any
    name: str

    def __call__(self, *arguments: Any) -> Any:
        return getattr(self.owner, self.name)(*arguments)


class Tree(NamedTuple):
    """A tree describes a value without its run-time parts. Code is compiled once per distinct tree."""

    cls: type | None  # None for a constant
    detail: Any  # a constant's value, a leaf's kinds, or the trees of the fields

    def kinds(self) -> list[Any]:
        """Lists the kind of each run-time part, in order."""
        if self.cls is None:
            return []
        if issubclass(self.cls, Leaf):
            return list(self.detail)
        return [kind for field in self.detail for kind in field.kinds()]

    def build(self, parts: Iterator[Any], leaf: type | None = None) -> Any:
        """Makes the value again from its parts, in order. `leaf` replaces the class of its leaves."""
        if self.cls is None:
            return self.detail
        if issubclass(self.cls, Leaf):
            return (leaf or self.cls)(*(next(parts) for _ in self.detail))
        fields = [field.build(parts, leaf) for field in self.detail]
        return tuple(fields) if self.cls is tuple else self.cls(*fields)


def flatten(value: Any) -> tuple[Tree, list[Any]]:
    """Splits a value into its tree and its run-time parts."""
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
    """This wrapper marks a function as one that routines may call."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        functools.update_wrapper(self, function)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self.function(*arguments, **keywords)

    def __get__(self, owner: Any, cls: type | None = None) -> Any:
        return self if owner is None else functools.partial(self, owner)

    def __repr__(self) -> str:
        return f"{self.function.__module__}.{self.function.__qualname__}"


def traced(function: Callable[..., Any]) -> Callable[..., Any]:
    """Makes a function that emits instructions callable from routines.

    Given a Record's class, it lets them make one.
    """
    return cast(Callable[..., Any], Traced(function))
