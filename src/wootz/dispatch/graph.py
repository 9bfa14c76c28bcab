"""Record op calls once, and run them many times without Python in between."""

import contextlib
import itertools
import os
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from wootz.core.arrays import HostArray
from wootz.core.device import DeviceArray, share_memory
from wootz.core.exchange import AnyArray, as_array, kept
from wootz.core.op import Backend, Op, Operands, Runner
from wootz.dispatch.calls import bind, failure, intercepted, results
from wootz.dispatch.operands import LITERALS
from wootz.dispatch.state import refuse_in_capture, state


class Graph:
    """The op calls of one `capture` block."""

    def __init__(self) -> None:
        self._runs: list[tuple[Backend, Callable[[], object]]] | None = None
        self._seeds: list[HostArray] = []

    def replay(self) -> None:
        """Run the recorded calls in order, on the current contents of their arrays."""
        refuse_in_capture("replay")
        if self._runs is None:
            raise RuntimeError("replay: needs a capture block that has ended without an error")
        for seed in self._seeds:
            seed[...] = _entropy()
        for backend, run in self._runs:
            try:
                run()
            except Exception as error:
                raise failure("replay", backend, error) from error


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
        own = tuple(kept(x) if isinstance(x, np.ndarray | DeviceArray) else x for x in operands)
        returned, outputs = results(op, arguments, operands), [own[spec.slot] for spec in plan.call.outputs.values()]
        for result, output in zip([returned] if len(outputs) == 1 else returned, outputs, strict=True):
            if output.size and not _shares(as_array("the result", result), output):
                raise TypeError(f"{op.name}: a capture needs an out, as {type(result).__module__} copies results")
        self.steps.append((plan.backend, plan.run, own))
        self.unfilled += outputs
        return returned

    def finish(self) -> None:
        self.graph._runs = [
            (backend, backend.record([(run, operands) for _, run, operands in steps]))
            for backend, steps in itertools.groupby(self.steps, key=lambda step: step[0])
        ]


@contextlib.contextmanager
def capture() -> Iterator[Graph]:
    """Record this thread's op calls without running them. Each returns the array that replays will fill.

    Arrays are kept alive and read afresh by each replay. Shapes, scalars and lists are frozen.
    """
    refuse_in_capture("capture")
    recorder = _Recorder()
    state.is_capturing = True
    try:
        with intercepted(recorder):
            yield recorder.graph
    finally:
        state.is_capturing = False
    recorder.finish()


def require_filled(name: str, array: AnyArray) -> None:
    """For a function that reads its argument at once, even inside a capture."""
    if isinstance(state.intercept, _Recorder) and any(_shares(array, out) for out in state.intercept.unfilled):
        raise ValueError(f"{name} needs its values now, and is an output that only a replay fills")


def _shares(a: AnyArray, b: AnyArray) -> bool:
    if isinstance(a, DeviceArray) and isinstance(b, DeviceArray):
        return a.device == b.device and share_memory(a, b)
    return isinstance(a, np.ndarray) and isinstance(b, np.ndarray) and np.may_share_memory(a, b)


def fresh_seed() -> HostArray:
    """A random seed. Inside a capture, it changes before each replay."""
    seed = np.array(_entropy())
    if isinstance(state.intercept, _Recorder):
        state.intercept.graph._seeds.append(seed)
    return seed


def _entropy() -> int:
    return int.from_bytes(os.urandom(8), signed=True)
