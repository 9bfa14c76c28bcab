"""The path of every op call. What depends only on its signature is done once, and kept as a Plan."""

import functools
import inspect
import operator
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

from numpy import ndarray

from wootz.core.arrays import allocator, to_torch
from wootz.core.custom import custom_op_of
from wootz.core.device import HOST, DeviceArray, open_device
from wootz.core.dtypes import as_dtype, one_of
from wootz.core.errors import USER_ERRORS, BackendError, UnsupportedError, prefixed, with_prefix
from wootz.core.exchange import AnyArray, like
from wootz.core.memory import require_memory
from wootz.core.op import OPS, Backend, Call, Op, Operands, Result, Runner
from wootz.core.spec import WIDEST_ACCESS, Spec
from wootz.core.tensors import borrow, is_followed, is_tensor, is_wrapper, note_writes
from wootz.core.weight import Packed
from wootz.dispatch import tensor_calls
from wootz.dispatch.choice import BACKENDS, Choice, as_chain, choose, warn_of_fallback
from wootz.dispatch.operands import LITERALS, as_operand, spec_of, write_guard
from wootz.dispatch.state import CHAIN, INTERCEPT, Intercept, Interception, current_intercept, innermost, plans
from wootz.dispatch.tensor_calls import tensor_types
from wootz.dispatch.transfer import needs_staging, staged

_MAX_PLANS = 4096  # a growing context makes new signatures without end
_chain_block, _intercept_block = CHAIN.get, INTERCEPT.get


class _Declined(Exception):
    """Host data has been copied to a device, whose backend declines the copies. Nothing has been written."""


@dataclass(frozen=True, slots=True)
class Plan:
    call: Call
    backend: Backend
    run: Runner
    run_now: Runner  # its `__call__`, which Python calls faster than an object that has one
    guard: Callable[[Sequence[Any]], None] | None
    check_values: Callable[[Collection[str], Sequence[Any]], None] | None
    allocators: tuple[tuple[int, Callable[[], AnyArray]], ...]  # by slot, for the outputs not given
    pick_outputs: Callable[[Operands], Any]  # gives the call's one output, or a tuple of them
    outputs: tuple[int, ...]  # their slots
    overwritten: tuple[int, ...]  # the slots of the caller's arrays that the call writes


def run(op: Op, arguments: Operands, options: tuple[Any, ...], backend: Any, out_dtype: Any = None) -> Any:
    """Run `op` on its inputs and outputs, in the order of `op.operands`, and return the outputs."""
    if _intercept_block().outer is not None and (intercept := current_intercept()):
        return intercept(op, arguments, options, backend, out_dtype)
    if type(arguments[0]) is not ndarray and tensor_types:
        bound = tensor_calls.bind(op, arguments, options, backend, out_dtype, _plan_of)
        if bound is not None:
            return _run_on_tensors(op, arguments, *bound)
    plan, operands, foreign = bind(op, arguments, options, backend, out_dtype, op.inputs)
    if foreign and plan.overwritten:
        _raise_versions(plan, arguments)
    try:
        plan.run_now(operands)
    except _Declined as reason:
        raise UnsupportedError(*reason.args) from None
    except Exception as error:
        raise failure(op.name, plan.backend, error) from error
    if foreign:
        return results(plan, arguments, operands)
    return plan.pick_outputs(operands)


def _plan_of(op: Op, arguments: Operands, options: tuple[Any, ...], backend: Any, out_dtype: Any) -> Plan:
    return bind(op, arguments, options, backend, out_dtype, op.inputs)[0]


def _run_on_tensors(op: Op, arguments: Operands, plan: Plan, operands: Any, returned: Any, _storages: object) -> Any:
    try:
        if plan.guard is not None:
            plan.guard(operands)
        if plan.check_values is not None:
            plan.check_values(op.inputs, operands)
    except USER_ERRORS as error:
        raise with_prefix(op.name, error) from None
    if plan.overwritten:
        _raise_versions(plan, arguments)
    try:
        plan.run_now(operands)
    except Exception as error:
        raise failure(op.name, plan.backend, error) from error
    return plan.pick_outputs(returned)


def _raise_versions(plan: Plan, arguments: Operands) -> None:
    written = []
    for slot in plan.overwritten:
        if type(arguments[slot]) in tensor_types or is_tensor(arguments[slot]):
            written.append(arguments[slot])
    if written:
        note_writes(written)


def bind(
    op: Op,
    arguments: Operands,
    options: tuple[Any, ...],
    backend: Any,
    out_dtype: Any,
    final: Collection[str],
) -> tuple[Plan, Operands, bool]:
    """Validate a call and allocate its outputs. Only the contents of the inputs in `final` are checked.

    Returns the plan, the operands, and whether any array came from another library than NumPy.
    """
    try:
        if backend is None:
            block = _chain_block()
            chain = innermost(CHAIN).value if block.is_over else block.value
        else:
            chain = backend if type(backend) is str else as_chain(backend)
        key: list[Any] = [op, chain, out_dtype, options]
        for option in options:  # 1, 1.0 and True are equal, but not equally valid
            key.append(type(option))
        operands, foreign, has_borrowed, slot = [*arguments], False, False, -1
        for operand in arguments:
            slot += 1  # this loop is a third of a small call, and `enumerate` a fifth of that
            if type(operand) is ndarray:
                key += operand.shape, operand.strides, operand.dtype
            elif operand is None:
                key.append(None)
            elif type(operand) in tensor_types and operand.is_cpu and (has_borrowed or not is_followed()):
                foreign = has_borrowed = True
                operands[slot] = operand = borrow(op.operands[slot], operand)
                key += operand.shape, operand.strides, operand.dtype
            elif isinstance(operand, Packed):
                key += operand._layout, operand._data.device
            else:
                foreign = foreign or not isinstance(operand, LITERALS)
                operands[slot] = operand = as_operand(op, op.operands[slot], operand)
                key += operand.shape, operand.strides, operand.dtype
                if type(operand) is DeviceArray:
                    key.append((operand._device, operand._library, operand._address % WIDEST_ACCESS))
        key.append(foreign)
        try:
            plan = plans[tuple(key)]
        except (KeyError, TypeError):  # the latter from an unhashable option, which validation will name
            plan = None
        if plan is None:
            plan = _plan(op, as_operands(op, tuple(operands)), options, chain, out_dtype, foreign)
            tensor_types.update(type(x) for x in arguments if is_tensor(x) and not is_wrapper(x))
            if len(plans) >= _MAX_PLANS:
                plans.clear()
            plans[tuple(key)] = plan
        if plan.guard is not None:
            plan.guard(operands)
        for slot, allocate in plan.allocators:
            operands[slot] = allocate()
        if plan.check_values is not None:
            plan.check_values(final, operands)
    except USER_ERRORS as error:
        raise with_prefix(op.name, error) from None
    return plan, tuple(operands), foreign


def results(plan: Plan, arguments: Operands, operands: Operands) -> Any:
    """Return the outputs for the caller: its own where it gave them, else in the library of its first array."""
    outputs = []
    for slot in plan.outputs:
        output = operands[slot]
        if arguments[slot] is not None:
            outputs.append(arguments[slot])
        elif type(arguments[0]) in tensor_types and type(output) is ndarray:  # the common case, in short
            outputs.append(to_torch(output))
        else:
            outputs.append(like(_first_array(arguments, operands, type(output)), output))
    return outputs[0] if len(outputs) == 1 else tuple(outputs)


def _first_array(arguments: Operands, operands: Operands, kind: type) -> Any:
    """Return the first whose operand is of this kind: indices in host memory have no say in a device's result."""
    for slot, argument in enumerate(arguments):
        if type(operands[slot]) is kind and argument is not None and not isinstance(argument, LITERALS):
            return argument
    return None


def failure(context: str, backend: Backend, error: Exception) -> BackendError:
    kind = "" if isinstance(error, BackendError) else f"{type(error).__name__}: "
    return BackendError(f"{context}: {backend.name} failed: {kind}{error}")


def explain(op: str | Callable[..., Any], *args: Any, **kwargs: Any) -> Choice:
    """Say which backend `op(*args, **kwargs)` would run on, and why others would not. Nothing runs."""
    declared = custom_op_of(op) or OPS.get(op if isinstance(op, str) else getattr(op, "__name__", ""))
    if declared is None:
        raise ValueError(f"explain: op needs to be one of {', '.join(sorted(OPS))}, got {op!r}")
    choices = []

    def note(op: Op, arguments: Operands, options: tuple[Any, ...], backend: Any, out_dtype: Any) -> None:
        with prefixed(op.name):
            call = validate(op, as_operands(op, arguments), options, out_dtype)
            choices.append(choose(call, innermost(CHAIN).value if backend is None else as_chain(backend)))

    with intercepted(note):
        declared.function(*args, **kwargs)
    return choices[0]


def intercepted(intercept: Intercept) -> Interception:
    """Within the block, op calls go to `intercept`, which takes the arguments of `run`."""
    return Interception(intercept)


def as_operands(op: Op, arguments: Operands) -> Operands:
    named = zip(op.operands, arguments, strict=True)
    return tuple(None if value is None else as_operand(op, name, value) for name, value in named)


def validate(op: Op, operands: Operands, options: tuple[Any, ...], out_dtype: Any) -> Call:
    """Check all that does not depend on the arrays' addresses or contents."""
    specs = {
        name: None if operand is None else spec_of(operand, slot)
        for slot, (name, operand) in enumerate(zip(op.operands, operands, strict=True))
    }
    checked = op.check(specs, dict(zip(op.options, options, strict=True)))
    device = _common_device(op, specs)
    for name, result in checked.results.items():
        wanted = out_dtype if name == "out" else None
        specs[name] = _output(name, specs[name], result, wanted, op.operands.index(name), device)
    return Call(op, specs, checked.options, device)


def _common_device(op: Op, specs: dict[str, Spec | None]) -> str:
    places = {
        name: spec.device
        for name, spec in specs.items()
        if spec and (spec.device != HOST or not (op.crosses or op.is_setting(name, spec)))
    }
    first, device = next(iter(places.items()), ("", HOST))
    for name, other in places.items():
        if other != device:
            raise ValueError(f"{name} needs to be on {device} like {first}, got an array on {other}")
    return device


def _output(name: str, given: Spec | None, result: Result, out_dtype: Any, slot: int, device: str) -> Spec:
    dtypes = result.dtypes if out_dtype is None else (as_dtype("out_dtype", out_dtype, result.dtypes),)
    if given is None:
        return replace(Spec.dense(result.shape, result.dtype if out_dtype is None else dtypes[0], slot), device=device)
    if given.shape != result.shape:
        raise ValueError(f"{name} needs shape {result.shape}, got {given.shape}")
    if given.dtype not in dtypes:
        raise TypeError(f"{name} needs type {one_of(dtypes)}, got {given.dtype}")
    return given


def _plan(op: Op, operands: Operands, options: tuple[Any, ...], chain: Any, out_dtype: Any, foreign: bool) -> Plan:
    call = validate(op, operands, options, out_dtype)
    guard = write_guard(op, operands)
    choice = choose(call, chain)
    if chain is None:
        warn_of_fallback(call, choice)
    backend = BACKENDS[choice.backend]
    missing = [spec for spec in call.specs.values() if spec and operands[spec.slot] is None]
    require_memory("the result", sum(spec.size * spec.dtype.itemsize for spec in missing if spec.device == HOST))
    try:
        runner = staged(call, backend, _run_now) if needs_staging(call, backend) else backend.prepare(call)
    except MemoryError:
        raise
    except Exception as error:
        raise failure(op.name, backend, error) from error
    allocators = tuple((spec.slot, _allocator(spec, operands, foreign)) for spec in missing)
    outputs = tuple(spec.slot for spec in call.outputs.values())
    pick_outputs = operator.itemgetter(*outputs) if outputs else lambda _: ()
    overwritten = tuple(slot for slot in (*outputs, *map(op.operands.index, op.updates)) if operands[slot] is not None)
    now = runner if inspect.isroutine(runner) else runner.__call__  # type: ignore[operator]
    return Plan(call, backend, runner, now, guard, call.value_check(), allocators, pick_outputs, outputs, overwritten)


def _allocator(spec: Spec, operands: Operands, foreign: bool) -> Callable[[], AnyArray]:
    if spec.device == HOST:
        return allocator(spec.shape, spec.dtype, aligned=foreign)
    library = next((operand._library for operand in operands if type(operand) is DeviceArray), None)
    return functools.partial(open_device(spec.device).empty, spec.shape, spec.dtype, library)


def _run_now(*call: Any) -> None:
    try:
        with intercepted(None):
            run(*call)
    except UnsupportedError as reason:
        raise _Declined(*reason.args) from None
