"""This module makes an op of a user's NumPy definition and the axes of its arrays."""

import inspect
import keyword
from collections.abc import Callable, Collection, Mapping
from dataclasses import KW_ONLY, dataclass
from inspect import Parameter
from pathlib import Path
from typing import Any, Protocol, TypeVar, cast

import numpy as np

from wootz.backends.cpu.custom.planning import MAX_ARRAYS
from wootz.core import operand
from wootz.core.custom import CustomOp
from wootz.core.dtypes import FLOATS, INDICES, float64
from wootz.core.errors import BackendError, KernelError, prefixed
from wootz.core.op import Operands
from wootz.core.operand import LEADING
from wootz.dispatch.calls import run
from wootz.ops import require

Planner = TypeVar("Planner", bound=Callable[..., None])
_RESERVED = ("backend", "out_dtype", "program", "self")
_WRITTEN_HERE = str(Path(__file__).with_name("<op>"))  # a file name that counts as ours, and has no lines to show


@dataclass(frozen=True)
class Input:
    """An input of which there is more to say than its axes."""

    axes: str
    _: KW_ONLY
    in_place: bool = False  # an output may be this very array
    indexes: str | None = None  # it holds int32 or int64 positions along this axis, in place of floats


class OpFunction(Protocol):
    """A custom op is called like its definition, and also takes its outputs, `out_dtype` and `backend` by name."""

    def __call__(self, *arrays: Any, **options: Any) -> Any: ...

    def planner(self, function: Planner, /) -> Planner:
        """Makes this the function that launches the op's kernels on the `cpu` backend."""


def op(**arrays: str | Input) -> Callable[[Callable[..., Any]], OpFunction]:
    """Makes an op of a NumPy function, given the axes of each array, such as `x="..., K", out="..., N"`.

    The function's positional parameters are the inputs, and its keyword-only ones the options. The other arrays are
    the outputs, in the order in which it returns them. It gets floats as float64.
    """

    def declare(definition: Callable[..., Any]) -> OpFunction:
        if not inspect.isfunction(definition):
            raise TypeError(f"op needs a Python function, got {definition!r}")
        with prefixed(definition.__name__):
            return _Declaration(definition, arrays).function()

    return declare


class _Declaration:
    def __init__(self, definition: Callable[..., Any], arrays: Mapping[str, str | Input]) -> None:
        self.definition, self.parameters = definition, inspect.signature(definition).parameters
        self.options = [name for name, p in self.parameters.items() if p.kind is Parameter.KEYWORD_ONLY]
        _check_names(self.parameters, arrays)
        self.inputs = {name: _input(name, arrays[name]) for name in self.parameters if name not in self.options}
        required = {name: array for name, array in self.inputs.items() if self.parameters[name].default is not None}
        like = next((name for name, array in required.items() if array.dtypes == FLOATS), None)
        if like is None:
            raise TypeError("it needs an input of floats without a default")
        self.outputs = {
            name: operand.Output(_axes(name, axes), like=like)
            for name, axes in arrays.items()
            if name not in self.inputs
        }
        if not self.outputs:
            raise TypeError('it needs an output, such as out="..., N"')
        known = {axis for array in required.values() for axis in array.axes.split(", ")}
        self.sized_by = {axis for array in self.outputs.values() for axis in array.axes.split(", ")} - known
        if unknown := sorted(self.sized_by - set(self.options)):
            raise ValueError(f"the outputs' axis {unknown[0]} needs to be an option, or an axis of a required input")
        for name, array in self.inputs.items():
            if array.indexes is not None and array.indexes not in known - {LEADING}:
                raise ValueError(f"{name} needs to index an axis of a required input, got {array.indexes!r}")

    def function(self) -> OpFunction:
        def call(arguments: Operands, options: tuple[Any, ...], backend: Any, out_dtype: Any) -> Any:
            try:
                return run(declared, arguments, options, backend, out_dtype)
            except BackendError as error:
                if not isinstance(error.__cause__, KernelError):
                    raise
                mistake = KernelError(f"{declared.name}: {error.__cause__}")
            raise mistake  # here, so that it does not carry the compiler's frames along

        def planner(function: Planner, /) -> Planner:
            with prefixed(declared.name):
                _check_planner(function, [*declared.operands, *declared.options])
            declared.planner = function
            return function

        function = self._forwarding_to(call)
        check_values = self._index_check() if any(array.indexes for array in self.inputs.values()) else None
        declared = CustomOp(
            function, {**self.inputs, **self.outputs}, self._reference, check=self._check, check_values=check_values
        )
        declared.definition = self.definition
        vars(function).update(_op=declared, planner=planner)
        return cast(OpFunction, function)

    def _forwarding_to(self, call: Callable[..., Any]) -> Callable[..., Any]:
        """Writes the op's public function. Binding arguments by hand would take longer than a small op does."""
        defaults = {name: p.default for name, p in self.parameters.items() if p.default is not p.empty}
        extras = [*self.outputs, *(["out_dtype"] if "out" in self.outputs else []), "backend"]
        operands, options = ("".join(f"{name}, " for name in names) for names in (self.inputs, self.options))
        out_dtype = "out_dtype" if "out_dtype" in extras else None
        source = (
            f"lambda {operands}*, {options}{', '.join(extras)}: "
            f"_call(({operands}{', '.join(self.outputs)}), ({options}), backend, {out_dtype})"
        )
        function = eval(compile(source, _WRITTEN_HERE, "eval"), {"_call": call, "__name__": __name__})
        function.__defaults__ = tuple(None for name in self.inputs if name in defaults)
        function.__kwdefaults__ = {name: defaults[name] for name in self.options if name in defaults}
        function.__kwdefaults__ |= dict.fromkeys(extras)
        for name in ("__module__", "__name__", "__qualname__", "__doc__"):
            setattr(function, name, getattr(self.definition, name))
        return function

    def _check(self, **_options: Any) -> dict[str, Any]:
        return {name: self._option(name, value) for name, value in _options.items()}

    def _option(self, name: str, value: Any) -> Any:
        """Holds an option to the type of its default, so that `eps=1` does not compile a kernel for integers."""
        default = self.parameters[name].default
        if name in self.sized_by:
            return require.integer(name, value, minimum=0)
        if isinstance(default, bool):
            return require.flag(name, value)
        if isinstance(default, int):
            return require.integer(name, value)
        if isinstance(default, float):
            return value if isinstance(value, float) and np.isinf(value) else require.number(name, value)
        if value is not None and not isinstance(value, int | float | str | np.number | np.bool_):
            raise TypeError(f"{name} needs to be a number, a flag, a string or None, got {type(value).__name__}")
        return value.item() if isinstance(value, np.generic) else value

    def _reference(self, **arguments: Any) -> Any:
        given = {name: array for name in self.inputs if (array := arguments[name]) is not None}
        # These are copies, so a definition may work in place.
        wide = {name: np.array(array, None if array.dtype in INDICES else float64) for name, array in given.items()}
        returned = self.definition(**arguments | wide)
        values = (returned,) if len(self.outputs) == 1 else returned
        if not isinstance(values, tuple | list) or len(values) != len(self.outputs):
            raise TypeError(f"the definition needs to return ({', '.join(self.outputs)}), got {type(values).__name__}")
        extents = operand.measure(self.inputs, {name: array.shape for name, array in given.items()})
        for (name, output), value in zip(self.outputs.items(), values, strict=True):
            if not isinstance(value, np.ndarray | np.generic | float):
                raise TypeError(f"the definition needs to return an array for {name}, got {type(value).__name__}")
            if np.iscomplexobj(value):
                raise TypeError(f"the definition needs to return real numbers for {name}, got complex ones")
            if np.shape(value) != (shape := operand.output_shape(output, extents, arguments)):
                raise ValueError(f"the definition needs to return shape {shape} for {name}, got {np.shape(value)}")
        results = tuple(np.asarray(value, float64) for value in values)
        return results if len(results) > 1 else results[0]

    def _index_check(self) -> Callable[..., None]:
        def check(final: Collection[str], *arrays: Any) -> None:
            given = {name: array for name, array in zip(self.inputs, arrays, strict=True) if array is not None}
            extents = operand.measure(self.inputs, {name: array.shape for name, array in given.items()})
            for name, array in given.items():
                if name in final and (axis := self.inputs[name].indexes):
                    (size,), source = extents[axis]
                    require.within(name, array, 0, size - 1, f"the {axis} of {source}")

        # Dispatch passes the operands that the signature names.
        names = ("_final", *self.inputs)
        vars(check)["__signature__"] = inspect.Signature([Parameter(n, Parameter.POSITIONAL_ONLY) for n in names])
        return check


def _check_names(parameters: Mapping[str, Parameter], arrays: Mapping[str, Any]) -> None:
    for name, parameter in parameters.items():
        if parameter.kind not in (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY):
            raise TypeError(f"{name} needs to be a parameter that can be passed by name")
        if parameter.kind is Parameter.KEYWORD_ONLY:
            if name in arrays:
                raise TypeError(f"{name} has axes, so it needs to come before the *")
        elif name not in arrays:
            raise TypeError(f"{name} needs axes, or else to come after a *, as an option")
        elif parameter.default is not None and parameter.default is not Parameter.empty:
            raise TypeError(f"{name} is an array, so its default needs to be None")
    for name in (*parameters, *arrays):
        if name in _RESERVED or name.startswith("_") or not name.isidentifier() or keyword.iskeyword(name):
            raise ValueError(f"{name} needs another name")
    if len(arrays) > MAX_ARRAYS:
        raise ValueError(f"it takes at most {MAX_ARRAYS} arrays, got {len(arrays)}")


def _input(name: str, declared: str | Input) -> operand.Input:
    array = declared if isinstance(declared, Input) else Input(declared)
    if array.in_place and array.indexes is not None:
        raise ValueError(f"{name} holds indices, so no output can be in its place")
    dtypes = FLOATS if array.indexes is None else INDICES
    return operand.Input(_axes(name, array.axes), dtypes, in_place=array.in_place, indexes=array.indexes)


def _axes(name: str, pattern: Any) -> str:
    if not isinstance(pattern, str):
        raise TypeError(f'{name} needs axes such as "..., N", got {pattern!r}')
    axes = [axis.strip() for axis in pattern.split(",")]
    named = axes[1:] if axes[0] == LEADING else axes
    if not all(axis.isidentifier() and axis != "axis" for axis in named):
        raise ValueError(f'{name} needs names of axes, which may follow "...", such as "..., K, N"; got {pattern!r}')
    return ", ".join(axes)


def _check_planner(function: Any, names: list[str]) -> None:
    if not inspect.isfunction(function):
        raise TypeError(f"the planner needs to be a plain Python function, got {type(function).__name__}")
    try:
        inspect.signature(function).bind("program", **dict.fromkeys(names))
    except TypeError as error:
        raise TypeError(f"the planner needs to take (program, {', '.join(names)}): {error}") from None
