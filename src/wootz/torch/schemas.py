"""Derives an op's overloads and their torch schemas from its `Op` and its function's signature."""

import inspect
import json
import string
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from wootz.core.dtypes import INDICES
from wootz.core.op import Op

# An option's type in a schema, by its annotation. Only the options that name a dtype are annotated `Any`.
_OPTION_TYPES: dict[Any, str] = {
    bool: "bool",
    int: "int",
    float: "float",
    str: "str",
    int | None: "int",
    float | None: "float",
    str | None: "str",
    Any: "ScalarType",
}


@dataclass(frozen=True)
class Overload:
    """One schema of an op. An op has several where its function takes or returns more than one kind of thing."""

    op: Op
    suffix: str = ""
    numbers: tuple[str, ...] = ()  # the inputs that are numbers here, not tensors
    weights: tuple[str, ...] = ()  # the inputs that are a Weight here, given by its number
    flag: str | None = None  # an option that is True here, and so adds an output

    @property
    def name(self) -> str:
        return f"{self.op.name}.{self.suffix}" if self.suffix else self.op.name

    @property
    def outputs(self) -> list[str]:
        return [name for name, output in self.op.returns.items() if output.when in (None, self.flag)]

    @property
    def parameters(self) -> list[inspect.Parameter]:
        """Lists the positional parameters, then the keyword options, then the keyword inputs."""
        left_out = {"backend", *self.op.outputs, *(output.when for output in self.op.returns.values())}
        kept = [parameter for name, parameter in self.op.parameters.items() if name not in left_out]
        return sorted(kept, key=lambda each: (each.kind, each.kind is each.KEYWORD_ONLY and each.name in self.op.reads))

    @property
    def schema(self) -> str:
        positional = [self._declaration(each) for each in self.parameters if each.kind is not each.KEYWORD_ONLY]
        keywords = [self._declaration(each) for each in self.parameters if each.kind is each.KEYWORD_ONLY]
        arguments = ", ".join([*positional, "*", *keywords] if keywords else positional)
        results = ", ".join("Tensor" for _ in self.outputs)
        return f"{self.name}({arguments}) -> ({results})"

    def _declaration(self, parameter: inspect.Parameter) -> str:
        name, kind, default = parameter.name, self._type(parameter), parameter.default
        # A Weight's number does not tell a compiled graph its type, so an output cannot follow that.
        needs_dtype = name == "out_dtype" and self.op.like("out") in self.weights
        if default is parameter.empty or needs_dtype:
            return f"{kind} {name}"
        if default is None or kind.startswith("Tensor"):
            return f"{kind}? {name}=None"
        return f"{kind} {name}={json.dumps(default) if isinstance(default, str) else default}"

    def _type(self, parameter: inspect.Parameter) -> str:
        name = parameter.name
        if name in self.weights:
            return "int"
        if name in self.numbers:
            return "int" if self.op.reads[name].dtypes == INDICES else "float"
        if name in self.op.updates:
            return f"Tensor({string.ascii_lowercase[self.op.updates.index(name)]}!)"
        if name in self.op.reads:
            return "Tensor"
        if parameter.annotation not in _OPTION_TYPES:
            raise TypeError(f"{self.op.name}: {name} needs a type that a schema has, got {parameter.annotation}")
        return _OPTION_TYPES[parameter.annotation]


def overloads(op: Op) -> Iterator[Overload]:
    """Yields the default overload, and then `.scalar`, `.per_row`, `.packed` and one per optional output, if due."""
    numbers = tuple(name for name, array in op.reads.items() if array.may_be_number)
    # A number with a default, such as a temperature, is a setting. Any other stands in for a tensor.
    settings = tuple(name for name in numbers if op.parameters[name].default is not inspect.Parameter.empty)
    yield Overload(op, numbers=settings)
    if numbers != settings:
        yield Overload(op, "scalar", numbers)
    if settings:
        yield Overload(op, "per_row")
    if op.weights:
        yield Overload(op, "packed", settings, op.weights)
    for name, output in op.returns.items():
        if output.when is not None:
            yield Overload(op, name, settings, flag=output.when)
