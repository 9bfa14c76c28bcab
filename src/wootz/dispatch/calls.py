"""The path of every op call. What depends only on its signature is done once, and kept as a Plan."""

import contextlib
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from numpy import ndarray

from wootz.core.arrays import HostArray, allocator, like
from wootz.core.dtypes import as_dtype, one_of
from wootz.core.errors import USER_ERRORS, BackendError, prefixed, with_prefix
from wootz.core.op import OPS, Backend, Call, Op, Operands, Result, Runner
from wootz.core.spec import Spec
from wootz.core.weight import Packed
from wootz.dispatch.choice import BACKENDS, Choice, as_chain, choose, warn_of_fallback
from wootz.dispatch.operands import LITERALS, as_operand, spec_of, write_guard
from wootz.dispatch.state import plans, state

_MAX_PLANS = 4096  # a growing context makes new signatures without end
_NOT_ARRAYS = (Packed, *LITERALS)


@dataclass(frozen=True, slots=True)
class Plan:
    call: Call
    backend: Backend
    run: Runner
    guard: Callable[[Sequence[Any]], None] | None
    check_values: Callable[[Collection[str], Sequence[Any]], None] | None
    allocators: tuple[tuple[int, Callable[[], HostArray]], ...]  # by slot, for the outputs not given


def run(op: Op, arguments: Operands, options: tuple[Any, ...], backend: Any, out_dtype: Any = None) -> Any:
    """Run `op` on its inputs and outputs, in the order of `op.operands`, and return the outputs."""
    if state.intercept is not None:
        return state.intercept(op, arguments, options, backend, out_dtype)
    plan, operands, foreign = bind(op, arguments, options, backend, out_dtype, op.inputs)
    try:
        plan.run(operands)
    except Exception as error:
        raise failure(op.name, plan.backend, error) from error
    if foreign:
        return results(op, arguments, operands)
    return operands[-1] if len(op.outputs) == 1 else operands[len(op.inputs) :]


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
        chain = state.chain if backend is None else backend if type(backend) is str else as_chain(backend)
        # With their types, as 1, 1.0 and True are equal but not equally valid.
        key: list[Any] = [op, chain, out_dtype, options, *map(type, options)] if options else [op, chain, out_dtype]
        operands, foreign = [*arguments], False
        for slot, operand in enumerate(arguments):
            if type(operand) is ndarray:
                key += operand.shape, operand.strides, operand.dtype
            elif operand is None:
                key.append(None)
            else:
                foreign = foreign or not isinstance(operand, _NOT_ARRAYS)
                operands[slot] = operand = as_operand(op, op.operands[slot], operand)
                if isinstance(operand, Packed):
                    key.append(operand._layout)
                else:
                    key += operand.shape, operand.strides, operand.dtype
        try:
            plan = plans[*key, foreign]
        except (KeyError, TypeError):  # the latter from an unhashable option, which validation will name
            plan = None
        if plan is None:
            plan = _plan(op, tuple(operands), options, chain, out_dtype, foreign)
            if len(plans) >= _MAX_PLANS:
                plans.clear()
            plans[*key, foreign] = plan
        if plan.guard is not None:
            plan.guard(operands)
        for slot, allocate in plan.allocators:
            operands[slot] = allocate()
        if plan.check_values is not None:
            plan.check_values(final, operands)
    except USER_ERRORS as error:
        raise with_prefix(op.name, error) from None
    return plan, tuple(operands), foreign


def results(op: Op, arguments: Operands, operands: Operands) -> Any:
    """The outputs for the caller: its own where it gave them, else in the library of its first array."""
    first = next((a for a in arguments if a is not None and not isinstance(a, _NOT_ARRAYS)), None)
    outputs = tuple(
        like(first, operands[slot]) if arguments[slot] is None else arguments[slot]
        for slot in range(len(op.inputs), len(operands))
    )
    return outputs[0] if len(outputs) == 1 else outputs


def failure(context: str, backend: Backend, error: Exception) -> BackendError:
    return BackendError(f"{context}: {backend.name} failed: {type(error).__name__}: {error}")


def explain(op: str | Callable[..., Any], *args: Any, **kwargs: Any) -> Choice:
    """The backend that `op(*args, **kwargs)` would run on, and why others would not. Runs nothing."""
    declared = OPS.get(op if isinstance(op, str) else getattr(op, "__name__", ""))
    if declared is None:
        raise ValueError(f"explain: op needs to be one of {', '.join(sorted(OPS))}, got {op!r}")
    choices = []

    def note(op: Op, arguments: Operands, options: tuple[Any, ...], backend: Any, out_dtype: Any) -> None:
        with prefixed(op.name):
            call = validate(op, as_operands(op, arguments), options, out_dtype)
            choices.append(choose(call, state.chain if backend is None else as_chain(backend)))

    with intercepted(note):
        declared.function(*args, **kwargs)
    return choices[0]


@contextlib.contextmanager
def intercepted(intercept: Callable[..., Any] | None) -> Iterator[None]:
    """Within the block, this thread's op calls go to `intercept`, which takes the arguments of `run`."""
    previous, state.intercept = state.intercept, intercept
    try:
        yield
    finally:
        state.intercept = previous


def as_operands(op: Op, arguments: Operands) -> Operands:
    named = zip(op.operands, arguments, strict=True)
    return tuple(None if value is None else as_operand(op, name, value) for name, value in named)


def validate(op: Op, operands: Operands, options: tuple[Any, ...], out_dtype: Any) -> Call:
    """Check all that does not depend on the arrays' addresses or contents."""
    specs = {
        name: None if operand is None else spec_of(operand, slot)
        for slot, (name, operand) in enumerate(zip(op.operands, operands, strict=True))
    }
    for name in op.inputs:
        if specs[name] is None and name not in op.optional:
            raise TypeError(f"{name} needs to be an array, got None")
    checked = op.check(**{name: specs[name] for name in op.inputs}, **dict(zip(op.options, options, strict=True)))
    for name, result in zip(op.outputs, checked.results, strict=True):
        wanted = out_dtype if name == "out" else None
        specs[name] = _output(name, specs[name], result, wanted, op.operands.index(name))
    return Call(op, specs, checked.options)


def _output(name: str, given: Spec | None, result: Result, out_dtype: Any, slot: int) -> Spec:
    dtypes = result.dtypes if out_dtype is None else (as_dtype("out_dtype", out_dtype, result.dtypes),)
    if given is None:
        return Spec.dense(result.shape, result.dtype if out_dtype is None else dtypes[0], slot)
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
    try:
        runner = backend.prepare(call)
    except Exception as error:
        raise failure(op.name, backend, error) from error
    missing = [spec for spec in call.specs.values() if spec and operands[spec.slot] is None]
    allocators = tuple((spec.slot, allocator(spec.shape, spec.dtype, aligned=foreign)) for spec in missing)
    return Plan(call, backend, runner, guard, call.value_check(), allocators)
