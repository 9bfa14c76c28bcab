"""One call with its data, and running it on guarded memory."""

import traceback
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self
from weakref import WeakKeyDictionary

import numpy as np

from wootz.core import dlpack, exchange
from wootz.core.arrays import HostArray, as_numpy, is_tensor
from wootz.core.device import Device, DeviceArray
from wootz.core.errors import BackendError, KernelError, UnsupportedError
from wootz.core.op import Op
from wootz.core.weight import Packed
from wootz.dispatch.devices import named
from wootz.dispatch.transfer import moved
from wootz.testing.layouts import DENSE, Layout
from wootz.testing.memory import Arena, Unavailable
from wootz.testing.problem import Outputs, Problem, pose
from wootz.testing.subjects import Declined, Subject

_packings: "WeakKeyDictionary[Packed, dict[Device | None, tuple[Any, HostArray]]]" = WeakKeyDictionary()


class Fault(Exception):
    """The subject crashed, or touched what it should not have."""


@dataclass(frozen=True)
class Trial:
    op: Op
    # Dense arrays and options by name. An output is an array of its shape and type, or an input's name.
    arguments: Mapping[str, Any]
    layouts: Mapping[str, Layout]
    _problem: Problem | None = field(default=None, init=False, repr=False, compare=False)

    @property
    def aliases(self) -> dict[str, str]:
        """Maps each output that is written in place to the input that it is."""
        given = {name: self.arguments.get(name) for name in self.op.outputs}
        return {name: value for name, value in given.items() if isinstance(value, str)}

    @property
    def problem(self) -> Problem:
        if (problem := self._problem) is None:
            in_place = {name: self.arguments[source] for name, source in self.aliases.items()}
            problem = pose(self.op, **{**self.arguments, **in_place})
            object.__setattr__(self, "_problem", problem)
        return problem

    def without(self, name: str) -> Self:
        return replace(self, arguments={key: value for key, value in self.arguments.items() if key != name})

    def __str__(self) -> str:
        return ", ".join(describe(name, value, self.layouts.get(name)) for name, value in self.arguments.items())


def describe(name: str, value: Any, layout: Layout | None = None) -> str:
    if isinstance(value, Packed):
        return f"{name}=Weight({value._layout.format}{list(value._layout.shape)})"
    if not isinstance(value, np.ndarray):
        return f"{name}={value}"
    return f"{name}={value.dtype}{list(value.shape)}" + ("" if layout in (None, DENSE) else f" {layout.name}")


def execute(subject: Subject, trial: Trial, *, swap_poisons: bool = False) -> Outputs:
    """Run the trial once. Raises Declined, Unavailable or Fault."""
    try:
        return _execute(subject, trial, swap_poisons)
    except BackendError as error:  # after one kernel's fault, a GPU refuses all that this process asks
        raise Fault(f"the device has failed: {error}") from None


def _execute(subject: Subject, trial: Trial, swap_poisons: bool) -> Outputs:
    op, arena, arguments = trial.op, Arena(swap_poisons), dict(trial.arguments)
    homes: dict[str, str] = {}  # for each output that the subject writes, the array that receives it
    # Where wootz has no such device, a function of torch tensors on it gets Weights on the host.
    device = named(subject.device) if subject.is_backend or subject.arrays.library == "numpy" else None
    for name, value in trial.arguments.items():
        if isinstance(value, Packed):
            layout, data = _packed_for(value, device)
            arguments[name] = type(value)(layout, arena.place(name, data.shape, data.dtype, DENSE, data))
        elif isinstance(value, np.ndarray) and name not in op.outputs:
            arguments[name] = arena.place(name, value.shape, value.dtype, trial.layouts.get(name, DENSE), value)
    for name, spec in trial.problem.outputs.items():
        if name in op.updates or name in trial.aliases:
            homes[name] = trial.aliases.get(name, name)
        elif subject.takes(name):
            homes[name] = name
            arguments[name] = arena.place(name, spec.shape, spec.dtype, trial.layouts.get(name, DENSE), None)
    arena.seal(homes.values())
    for name, value in arguments.items():
        if isinstance(value, np.ndarray) and subject.arrays.library == "torch":
            arguments[name] = arena.tensor(name, subject.device)
        elif isinstance(value, np.ndarray) and device:
            arguments[name] = arena.on_device(name, device)
        elif isinstance(value, Packed) and device:
            arguments[name] = type(value)(value._layout, arena.on_device(name, device))
    arguments |= {name: arguments[source] for name, source in trial.aliases.items()}

    returned = _call(subject, arguments, arena)
    outputs = {name: arena.array(home).copy() for name, home in homes.items()}
    results = tuple(name for name in op.outputs if name in trial.problem.outputs)
    outputs |= _returned(results, returned, [name for name in results if name not in homes])
    if fault := arena.stray_write(homes.values()):
        raise Fault(fault)
    return {name: outputs[name] for name in trial.problem.outputs}


def _packed_for(weight: Packed, device: Device | None) -> tuple[Any, HostArray]:
    """Returns its layout on that device, and those bytes on the host. A trial runs several times, so they are kept."""
    known = _packings.setdefault(weight, {})
    if device not in known:
        try:
            there = moved(weight, device)
        except UnsupportedError as error:  # of its format
            raise Declined(str(error)) from None
        known[device] = there._layout, exchange.on_host(there._data)
    return known[device]


def _call(subject: Subject, arguments: Mapping[str, Any], arena: Arena) -> Any:
    try:
        with np.errstate(all="ignore"):  # some cases overflow on purpose
            returned = subject(arguments)
        arena.fetch()
    except (Declined, Unavailable):
        raise
    except KernelError as error:  # which names its own line
        raise Fault(f"raised KernelError: {error}") from error
    except (Exception, SystemExit) as error:
        origin = error.__cause__ or error
        frame = traceback.extract_tb(origin.__traceback__ or error.__traceback__)[-1]
        raise Fault(f"raised {type(error).__name__}: {error} (at {frame.filename}:{frame.lineno})") from error
    return returned


def _returned(results: tuple[str, ...], returned: Any, names: list[str]) -> dict[str, HostArray]:
    """Picks the outputs so named from what the subject returned, which has to be all of `results`."""
    if not names:
        return {}
    try:
        return {name: value.copy() for name, value in as_outputs(results, returned).items() if name in names}
    except (TypeError, ValueError) as error:
        raise Fault(str(error)) from None


def as_outputs(names: tuple[str, ...], result: Any) -> dict[str, HostArray]:
    """Returns a result, or a tuple of them, as host arrays by name."""
    values = (result,) if len(names) == 1 else result
    if not isinstance(values, tuple | list) or len(values) != len(names):
        raise TypeError(f"the result needs to be a tuple ({', '.join(names)}), got {type(values).__name__}")
    return {name: as_numpy("the result", on_host(value)) for name, value in zip(names, values, strict=True)}


def on_host(value: Any) -> Any:
    if is_tensor(value):
        return value.detach().cpu()
    if isinstance(value, Packed):
        return moved(value, None)
    is_on_device = isinstance(value, DeviceArray) or dlpack.is_on_cuda(value)
    return exchange.on_host(exchange.as_array("an array", value)) if is_on_device else value
