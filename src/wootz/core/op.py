"""The two sides of dispatch: an Op says what to compute, a Backend how."""

import inspect
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from wootz.core.device import HOST
from wootz.core.dtypes import FLOATS, INDICES, DType, float64
from wootz.core.operand import Input, Output, check_inputs, output_shape
from wootz.core.spec import Shape, Spec

Operands = tuple[Any, ...]  # a call's arrays in the order of `Op.operands`, None where absent
Runner = Callable[[Operands], object]

OPS: dict[str, "Op"] = {}


class Result(NamedTuple):
    """What an output must look like. `out` and `out_dtype` may pick another of `dtypes`."""

    shape: Shape
    dtype: DType
    dtypes: tuple[DType, ...]


class Checked(NamedTuple):
    results: dict[str, Result]  # for each output that the call has
    options: dict[str, Any]  # with defaults resolved and types normalized


class Op:
    """One operation, declared once. Validation, the checker's shrinker and the torch schemas derive from this.

    - `function` is the public function. It gives the op its name and defaults. Its parameters that are not arrays,
      `out_dtype` or `backend` are the options.
    - `arrays` declares the inputs and then the outputs, in the order in which `function` passes them to `run`.
    - `reference` takes each input and checked option by name. It returns the outputs in float64, before their
      rounding: all of them, even an optional one that is not wanted. It writes the updated inputs in place.
    - `check` raises on what `arrays` cannot express. It takes all options, and the Spec of each input that it names.
      It returns the options as kernels get them.
    - `check_values` raises on bad contents. It takes the names of the inputs whose contents are final, and then the
      operands and the options that it names, in that order.
    - `crosses` says that the op takes host and device data together.
    """

    is_custom = False

    def __init__(
        self,
        function: Callable[..., Any],
        arrays: Mapping[str, Input | Output],
        reference: Callable[..., Any],
        *,
        check: Callable[..., dict[str, Any]] | None = None,
        check_values: Callable[..., None] | None = None,
        crosses: bool = False,
    ) -> None:
        self.name, self.function, self.arrays, self.reference = function.__name__, function, arrays, reference
        self.check_values, self.crosses = check_values, crosses
        self.parameters = inspect.signature(function).parameters
        self.reads = {name: array for name, array in arrays.items() if isinstance(array, Input)}
        self.returns = {name: array for name, array in arrays.items() if isinstance(array, Output)}

        # Dispatch looks these up on every call, so they are plain attributes.
        self.inputs, self.outputs = tuple(self.reads), tuple(self.returns)
        self.operands = self.inputs + self.outputs
        self.options = tuple(name for name in self.parameters if name not in (*arrays, "out_dtype", "backend"))
        self.literals = {name: dtype for name, array in self.reads.items() if (dtype := array.literal_type) is not None}
        self.weights = tuple(name for name, array in self.reads.items() if array.may_be_weight)
        self.in_place = tuple(name for name, array in self.reads.items() if array.in_place)
        self.updates = tuple(name for name, array in self.reads.items() if array.updated)

        if check is None and self.options:
            raise TypeError(f"{self.name} needs a check for its options, got none")
        self._check = check
        self._checked_inputs = [name for name in inspect.signature(check).parameters if name in arrays] if check else []
        if not self.is_custom:
            OPS[self.name] = self

    def check(self, specs: Mapping[str, Spec | None], options: Mapping[str, Any]) -> Checked:
        """Validates the inputs' types and shapes, and the options."""
        given = {name: spec for name in self.inputs if (spec := specs[name]) is not None}
        for name in self.inputs:
            if name not in given and self.parameters[name].default is inspect.Parameter.empty:
                raise TypeError(f"{name} needs to be an array, got None")
        extents = check_inputs(self.reads, given)
        checked = self._check(**{name: specs[name] for name in self._checked_inputs}, **options) if self._check else {}
        results = {}
        for name, output in self.returns.items():
            if output.when is None or checked[output.when]:
                dtype = given[self.like(name)].dtype if output.dtype is None else output.dtype
                kind = INDICES if dtype in INDICES else FLOATS
                shape = output_shape(output, extents, checked)
                results[name] = Result(shape, dtype, kind if output.converts else (dtype,))
            elif specs[name] is not None:
                raise ValueError(f"{name} needs {output.when}=True, got {output.when}=False")
        return Checked(results, checked)

    def like(self, output: str) -> str:
        """Returns the input whose type an output has, unless it declares a type of its own."""
        return self.returns[output].like or self.inputs[0]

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

    @property  # not cached: before Python 3.12 that takes a lock, which a fork can leave held
    def data(self) -> dict[str, Spec]:
        """The operands that are not settings."""
        return {name: spec for name, spec in self.specs.items() if spec and not self.op.is_setting(name, spec)}

    @property
    def outputs(self) -> dict[str, Spec]:
        """The outputs that this call has, which leaves out an optional one that is not wanted."""
        return {name: spec for name in self.op.outputs if (spec := self.specs[name])}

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
    gaps: Mapping[str, str] = {}  # the ops that it declares that it lacks, each with the reason
    runs_custom_ops = False

    @property
    def ops(self) -> Collection[str]:
        return [name for name in OPS if name not in self.gaps]

    def lacks(self, op_name: str) -> str | None:
        """Says that the backend does not have this op, if so, and why where that is declared."""
        if op_name in self.gaps:
            return f"does not implement {op_name}: {self.gaps[op_name]}"
        return None if op_name in self.ops else f"does not implement {op_name}"

    def lacks_op(self, op: Op) -> str | None:
        """Says as `lacks` does, but of any op: a custom one may have the name of one of ours."""
        if op.is_custom:
            return None if self.runs_custom_ops else "does not run custom ops"
        return self.lacks(op.name)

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

    def frozen(self, run: Runner) -> Runner:
        """Returns the runner as a graph keeps it: later changes to a custom op's code do not reach it."""
        return run

    def synchronize(self) -> None:
        """Wait for the work that it has queued."""
        return None

    def record(self, steps: Sequence[tuple[Runner, Operands]]) -> Callable[[], object]:
        """A function that runs these prepared calls in order, and keeps their arrays alive."""

        def replay() -> None:
            for run, operands in steps:
                run(operands)

        return replay
