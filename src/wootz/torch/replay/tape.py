"""A tape holds all that one run of a function did to tensors, and does it again on the same memory.

Our ops are recorded as they are, and so are torch's where one of ours equals them. Views need no step. Each other op
of torch's is called again, between two runs of ours, unless it depends only on the inputs: those run first.
"""

import functools
import itertools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from wootz.core.arrays import HostArray
from wootz.core.op import Backend, Op, Operands, Runner
from wootz.core.tensors import is_wrapper
from wootz.dispatch import calls
from wootz.torch.proofs import Tensor
from wootz.torch.replay.lowering import LOWERINGS
from wootz.torch.replay.opening import Step, in_numpy
from wootz.torch.replay.stand_ins import NotReplayable

_ESCAPES = {"tolist", "numpy", "__array__", "__dlpack__", "data_ptr"}  # they read memory past torch's dispatcher


class _Launch(NamedTuple):
    backend: Backend
    run: Runner
    operands: Operands


class Tape(NamedTuple):
    alive: list[Any]  # the tensors at the addresses that it holds
    opening: list[Step]  # these write nothing that outlives the run, and may return False
    steps: list[Step]
    calls_torch: bool  # in `steps`

    def replay(self) -> bool:
        """Runs it, unless the function would take another branch with these inputs."""
        for step in self.opening:
            if step() is False:
                return False
        for step in self.steps:
            step()
        return True


def record(function: Callable[[], Any], state: Iterable[Tensor]) -> tuple[Tape, Any]:
    """Runs the function, which may write to no older tensors than `state`. Each replay fills its result anew."""
    recorder = _Recorder(state)
    with calls.intercepted(recorder.run_ours), _Escapes(), recorder:
        result = function()
    steps: list[Step] = []
    for backend, run in itertools.groupby(recorder.steps, lambda step: getattr(step, "backend", None)):
        group: list[Any] = list(run)
        steps += [backend.record([(step.run, step.operands) for step in group])] if backend else group
    done = {step for step, written in recorder.constants.items() if not written & recorder.overwritten}
    opening = [step for step in recorder.opening if step not in done]
    return Tape(recorder.alive, opening, steps, not all(isinstance(step, _Launch) for step in recorder.steps)), result


def _tensors(nested: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(nested) if isinstance(leaf, torch.Tensor)]


def _memory(tensors: Iterable[Tensor]) -> set[int]:
    return {tensor.untyped_storage().data_ptr() for tensor in tensors} - {0}


class _Recorder(TorchDispatchMode):  # type: ignore[misc]
    def __init__(self, state: Iterable[Tensor]) -> None:
        super().__init__()
        self.opening: list[Step] = []
        self.constants: dict[Step, set[int]] = {}  # the steps that read nothing, with what they write
        self.overwritten: set[int] = set()
        self.steps: list[_Launch | Step] = []
        self._late = _memory(state)  # the storages that `steps` write
        self._writable = set(self._late)
        self._read: set[int] = set()
        self._read_late: set[int] = set()
        self.alive: list[Any] = []  # so that no address comes twice

    def run_ours(self, op: Op, arguments: Operands, options: tuple[Any, ...], backend: Any, out_dtype: Any) -> Any:
        with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
            return self._run_ours(op, arguments, options, backend, out_dtype)

    def _run_ours(self, op: Op, arguments: Operands, options: tuple[Any, ...], backend: Any, out_dtype: Any) -> Any:
        plan, operands, _ = calls.bind(op, arguments, options, backend, out_dtype, ())
        self._write(_memory(arguments[slot] for slot in plan.overwritten))
        if op.name == "embedding":  # only its indices come from the user
            table, ids = operands[:2]
            self._guard(functools.partial(_are_rows, ids, table.shape[0]), _memory(_tensors(arguments)))
        plan.run_now(operands)
        result = calls.results(plan, arguments, operands)
        self._writable |= _memory(_tensors(result))
        written = _tensors(result) + [arguments[slot] for slot in plan.overwritten]
        self._add(_Launch(plan.backend, plan.run, operands), _memory(_tensors(arguments)), _memory(written))
        self.alive += arguments, result
        return result

    def __torch_dispatch__(self, op: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        with torch._C.DisableTorchFunction():
            return self._run_torchs(op, arguments, options or {})

    def _run_torchs(self, op: Any, arguments: Any, options: dict[str, Any]) -> Any:
        inputs = _tensors((arguments, options))
        _require_fixed(op, inputs)
        named = dict(zip((each.name for each in op._schema.arguments), arguments, strict=False)) | options
        targets = [
            named.get(each.name) for each in op._schema.arguments if each.alias_info and each.alias_info.is_write
        ]
        read, written = _memory(inputs), _memory(_tensors(targets))
        if op is torch.ops.aten.copy_.default and not (read & self._late or written & self._read):
            self._writable |= written  # a buffer that each step fills before it reads it, as LongRoPE's frequencies
        self._write(written)
        result = op(*arguments, **options)
        self.alive += inputs, result
        self._read |= read
        outputs = _tensors(result)
        if not outputs and not written:
            if inputs:
                holds = in_numpy(op, result, arguments, options)
                self._guard(holds or (lambda: op(*arguments, **options) == result), read)
        elif written:
            self._add_torchs(op, arguments, options, result, functools.partial(op, *arguments, **options), written)
        elif new := _memory(outputs) - read:
            self._writable |= new
            self._add_torchs(op, arguments, options, result, _refill(op, arguments, options, result), new)
        return result

    def _add_torchs(self, op: Any, arguments: Any, options: Any, result: Any, step: Step, written: set[int]) -> None:
        read = _memory(_tensors((arguments, options)))
        if not (read & self._late or written & (self._late | self._read_late)):
            step = in_numpy(op, result, arguments, options) or step
            self.opening.append(step)
            if not read:
                self.constants[step] = written
        elif not self._lower(op, arguments, options, result):
            self._add(step, read, written)

    def _lower(self, op: Any, arguments: Any, options: Any, result: Any) -> bool:
        """Records the op as ours, if they can do the same."""
        if op not in LOWERINGS:
            return False
        count = len(self.steps)
        try:
            return LOWERINGS[op](result, *arguments, **options) is not NotImplemented
        except (TypeError, ValueError):  # such as integers, or a broadcast that we lack
            del self.steps[count:]
            return False

    def _add(self, step: _Launch | Step, read: set[int], written: set[int]) -> None:
        self.steps.append(step)
        self._read |= read
        self._read_late |= read
        self._late |= written

    def _write(self, written: set[int]) -> None:
        if written - self._writable:
            raise NotReplayable("it writes to a tensor that outlives the step")
        self.overwritten |= written

    def _guard(self, holds: Step, read: set[int]) -> None:
        if read & self._late:
            raise NotReplayable("its Python code reads a value that a layer computes")
        self.opening.append(holds)


class _Escapes(TorchFunctionMode):  # type: ignore[misc]
    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        if getattr(function, "__name__", "") in _ESCAPES:
            raise NotReplayable(f"it calls Tensor.{function.__name__}")
        return function(*arguments, **options or {})


def _require_fixed(op: Any, inputs: list[Tensor]) -> None:
    """Refuses an op whose result may have another shape, or lie elsewhere, the next time."""
    if any(is_wrapper(x) or not x.is_cpu or x.layout != torch.strided for x in inputs):
        raise NotReplayable("it uses a tensor that is not a plain one in host memory")
    has_mask = any(x.dtype in (torch.bool, torch.uint8) for x in inputs[1:])
    is_dynamic = has_mask if op is torch.ops.aten.index.Tensor else torch.Tag.dynamic_output_shape in op.tags
    reshapes = torch.Tag.inplace_view in op.tags and op is not torch.ops.aten.detach_.default
    if is_dynamic or reshapes or torch.Tag.nondeterministic_seeded in op.tags:
        raise NotReplayable(f"it calls {op}")


def _refill(op: Any, arguments: Any, options: Any, result: Any) -> Step:
    if isinstance(result, torch.Tensor):
        return lambda: result.copy_(op(*arguments, **options))
    return lambda: [old.copy_(new) for old, new in zip(result, op(*arguments, **options), strict=True)]


def _are_rows(ids: HostArray, rows: int) -> bool:
    return all(0 <= each < rows for each in ids.ravel().tolist())
