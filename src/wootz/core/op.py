"""The two sides of dispatch: an Op says what to compute, a Backend how."""

import functools
import inspect
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from wootz.core.device import HOST
from wootz.core.dtypes import FLOATS, DType, float64
from wootz.core.spec import Shape, Spec

Operands = tuple[Any, ...]  # a call's arrays in the order of `Op.operands`, None where absent
Runner = Callable[[Operands], object]

OPS: dict[str, "Op"] = {}


class Result(NamedTuple):
    """What an output must look like. `out` and `out_dtype` may pick another of `dtypes`."""

    shape: Shape
    dtype: DType
    dtypes: tuple[DType, ...] = FLOATS


class Checked(NamedTuple):
    results: tuple[Result, ...]
    options: dict[str, Any]  # with defaults resolved and types normalized


@dataclass(frozen=True, eq=False)
class Op:
    """One operation, declared once for all backends."""

    function: Callable[..., Any]  # the public function, which gives the op its name and defaults
    inputs: tuple[str, ...]
    options: tuple[str, ...]
    # Takes each input's Spec and each option by name. Raises on bad shapes, types and options.
    check: Callable[..., Checked]
    # Takes each input and checked option by name. Returns the outputs in float64, before their rounding.
    reference: Callable[..., Any]
    outputs: tuple[str, ...] = ("out",)
    optional: tuple[str, ...] = ()  # inputs that may be None
    literals: Mapping[str, DType] = field(default_factory=dict)  # inputs that may be numbers or lists
    weights: tuple[str, ...] = ()  # inputs that may be a Weight
    in_place: tuple[str, ...] = ()  # inputs that an output may be
    updates: tuple[str, ...] = ()  # inputs that the op writes
    crosses: bool = False  # whether it takes host and device data together
    # Takes the names of the inputs whose contents are final, then the operands and options that it names, in that
    # order. Raises on bad values.
    check_values: Callable[..., None] | None = None

    def __post_init__(self) -> None:
        OPS[self.name] = self

    @property
    def name(self) -> str:
        return self.function.__name__

    @functools.cached_property
    def operands(self) -> tuple[str, ...]:
        return self.inputs + self.outputs

    def is_setting(self, name: str, spec: Spec) -> bool:
        """Whether an operand is a number, indices or the like, which may be on the host while the data is not."""
        return name in self.literals and (name not in self.in_place or spec.ndim == 0)


@dataclass(frozen=True)
class Call:
    """A validated call, without its data."""

    op: Op
    specs: dict[str, Spec | None]  # by operand, outputs included
    options: dict[str, Any]
    device: str = HOST

    @functools.cached_property
    def data(self) -> dict[str, Spec]:
        """The operands that are not settings."""
        return {name: spec for name, spec in self.specs.items() if spec and not self.op.is_setting(name, spec)}

    @property
    def is_double(self) -> bool:
        return any(spec.dtype == float64 for spec in self.data.values())

    def value_check(self) -> Callable[[Collection[str], Sequence[Any]], None] | None:
        """The op's `check_values` as a function of the final inputs' names and of all operands."""
        if (check := self.op.check_values) is None:
            return None
        _, *names = inspect.signature(check).parameters
        pick = operator.itemgetter(*(self.op.operands.index(name) for name in names if name in self.specs))
        options = [self.options[name] for name in names if name not in self.specs]
        if unread := {name for name, spec in self.specs.items() if spec and spec.device != HOST}:
            return lambda final, operands: check(set(final) - unread, *pick(operands), *options)
        return lambda final, operands: check(final, *pick(operands), *options)

    @property
    def writes_nothing(self) -> bool:
        written = (self.specs[name] for name in self.op.outputs + self.op.updates)
        return not any(spec and spec.size for spec in written)


class Backend(ABC):
    name: str
    device = HOST  # or another kind of device

    @property
    def ops(self) -> Collection[str]:
        return OPS.keys()

    def unavailable(self) -> str | None:
        """Why this machine cannot run the backend, if so."""
        return None

    def describe(self) -> dict[str, str]:
        """What a bug report should say of an available backend's devices and libraries."""
        return {}

    def declines(self, call: Call) -> str | None:
        """Why the backend will not run this call of one of its ops, if so."""
        return None

    @abstractmethod
    def prepare(self, call: Call) -> Runner:
        """A function that runs any call with this signature, writing into its outputs."""

    def synchronize(self) -> None:
        """Wait for the work that it has queued."""
        return None

    def record(self, steps: Sequence[tuple[Runner, Operands]]) -> Callable[[], object]:
        """A function that runs these prepared calls in order, and keeps their arrays alive."""

        def replay() -> None:
            for run, operands in steps:
                run(operands)

        return replay
