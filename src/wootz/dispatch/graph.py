"""Record op calls once, and run them many times without Python in between."""

import itertools
import os
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from wootz.core.arrays import HostArray
from wootz.core.device import DeviceArray, share_memory
from wootz.core.errors import KernelError
from wootz.core.exchange import AnyArray, as_array, kept
from wootz.core.op import Backend, Op, Operands, Runner
from wootz.dispatch.anchors import Anchors
from wootz.dispatch.calls import Plan, bind, failure, results
from wootz.dispatch.operands import LITERALS
from wootz.dispatch.state import Interception, current_intercept, refuse_in_capture


class Graph:
    """A graph holds the op calls of one `capture` block, with their arrays' addresses. It cannot be copied."""

    def __init__(self) -> None:
        self._runs: list[tuple[Backend, Callable[[], object]]] | None = None
        self._seeds: list[HostArray] = []
        self._anchors = Anchors()
        self._notes_replays = False

    def replay(self) -> None:
        """Run the recorded calls in order, on the current contents of their arrays."""
        refuse_in_capture("replay")
        if self._runs is None:
            raise RuntimeError("replay: needs a capture block that has ended without an error")
        if self._notes_replays:
            self._anchors.note_replay()
        for seed in self._seeds:
            seed[...] = _entropy()
        for backend, run in self._runs:
            try:
                run()
            except KernelError as error:
                raise KernelError(f"replay: {error}") from None
            except Exception as error:
                raise failure("replay", backend, error) from error

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Graph holds its arrays' addresses, and cannot be copied or pickled: capture again")


class _Recorder:
    def __init__(self) -> None:
        self.graph = Graph()
        self.steps: list[tuple[Backend, Runner, Operands]] = []
        self.unfilled: list[AnyArray] = []

    def __call__(self, op: Op, arguments: Operands, options: Any, backend: Any, out_dtype: Any) -> Any:
        # An array may be filled only later, so just the frozen arguments can be checked now.
        named = zip(op.inputs, arguments, strict=False)
        frozen = [name for name, value in named if value is None or isinstance(value, LITERALS)]
        plan, operands, _ = bind(op, arguments, options, backend, out_dtype, frozen)
        allocated = {slot for slot, _ in plan.allocators}
        operands = tuple(_zeroed(x) if slot in allocated else x for slot, x in enumerate(operands))
        own = tuple(kept(x) if isinstance(x, np.ndarray | DeviceArray) else x for x in operands)
        returned, callers_arrays = results(plan, arguments, operands), list(arguments)
        for slot, result in zip(plan.outputs, [returned] if len(plan.outputs) == 1 else returned, strict=True):
            if own[slot].size and not _shares(as_array("the result", result), own[slot]):
                raise TypeError(f"{op.name}: a capture needs an out, as {type(result).__module__} copies results")
            callers_arrays[slot] = result
        for name, given, operand in zip(op.operands, callers_arrays, operands, strict=True):
            if isinstance(operand, np.ndarray | DeviceArray):
                self.graph._anchors.add(f"{op.name}'s {name}", given, operand, name in op.outputs + op.updates)
        self.unfilled += [own[slot] for slot in plan.outputs]
        self.steps.append((plan.backend, _frozen(plan), own))
        return returned

    def finish(self) -> None:
        self.graph._notes_replays = self.graph._anchors.need_replays_noted
        self.graph._runs = [
            (backend, backend.record([(run, operands) for _, run, operands in steps]))
            for backend, steps in itertools.groupby(self.steps, key=lambda step: step[0])
        ]


class _Capture(Interception):
    is_capture = True

    def __enter__(self) -> Graph:
        refuse_in_capture("capture")
        recorder = _Recorder()
        super().__enter__()
        self.value = recorder
        return recorder.graph

    def _exit(self, *error: Any) -> None:
        # Tasks that were started in the block still refer to it, and should not keep the graph's arrays alive.
        recorder, self.value = self.value, None
        super()._exit(*error)
        if error[0] is None and isinstance(recorder, _Recorder):
            recorder.finish()


def capture() -> _Capture:
    """Record the block's op calls without running them. Each returns the array that replays will fill, as zeros.

    Arrays are kept alive and read afresh by each replay. Shapes, scalars and lists are frozen.
    """
    return _Capture(None)


def require_filled(name: str, array: AnyArray) -> None:
    """Refuse an output of the current capture, for a function that reads its argument at once."""
    recorder = current_intercept()
    if isinstance(recorder, _Recorder) and any(_shares(array, out) for out in recorder.unfilled):
        raise ValueError(f"{name} needs its values now, and is an output that only a replay fills")


def _frozen(plan: Plan) -> Runner:
    try:
        return plan.backend.frozen(plan.run)
    except Exception as error:
        raise failure(plan.call.op.name, plan.backend, error) from error


def _zeroed(output: AnyArray) -> AnyArray:
    """Return a new output with zeros in it, since the caller can read it before any replay."""
    if not isinstance(output, DeviceArray):
        output.fill(0)
    elif output._library is not None:
        output._library.clear(output._owner)
    else:
        return output._device.zeros(output.shape, output.dtype)
    return output


def _shares(a: AnyArray, b: AnyArray) -> bool:
    if isinstance(a, DeviceArray) and isinstance(b, DeviceArray):
        return a.device == b.device and share_memory(a, b)
    return isinstance(a, np.ndarray) and isinstance(b, np.ndarray) and np.may_share_memory(a, b)


def fresh_seed() -> HostArray:
    """Return a random seed. Inside a capture, it changes before each replay."""
    seed = np.array(_entropy())
    if isinstance(recorder := current_intercept(), _Recorder):
        recorder.graph._seeds.append(seed)
    return seed


def _entropy() -> int:
    return int.from_bytes(os.urandom(8), signed=True)
