"""A shorter path for the commonest call from torch: plain tensors in host memory, on the `cpu` backend.

The ordinary path vets the first call. Later ones need only be like it, which the guards of torch.compile tell for all
tensors at once: by their classes, dispatch keys, types, shapes and strides. Whatever is amiss goes the ordinary way.

The views here own no memory, so they can be kept by their address, which an allocator soon hands out again. That is
safe only with a backend that is done with its operands when it returns.
"""

import ctypes
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from numpy import ndarray

from wootz.core.arrays import HostArray, torch_type
from wootz.core.device import HOST
from wootz.core.errors import USER_ERRORS
from wootz.core.op import Op, Operands
from wootz.core.spec import Spec
from wootz.core.tensors import Sizes, Tensor, is_followed
from wootz.core.weight import Packed
from wootz.dispatch.operands import LITERALS, as_operand
from wootz.dispatch.state import CHAIN, plans

if TYPE_CHECKING:
    from wootz.dispatch.calls import Plan

tensor_types: set[type] = set()  # those met so far that are no wrappers
_MOST_VIEWS, _MOST_ALIKE = 4096, 8
_LARGEST_RESULT = 1 << 20  # in bytes. NumPy asks for huge pages for large arrays, which saves more than this path
_memory_at: Any = (ctypes.c_char * (sys.maxsize // 2)).from_address  # one type serves arrays of any length
_filled: list["_Views"] = []  # an entry for each view that is kept


class _Views(dict[int, HostArray]):
    """The views of one operand, by their address."""

    def __init__(self, spec: Spec) -> None:
        self._spec = spec

    def __missing__(self, address: int) -> HostArray:
        if len(_filled) >= _MOST_VIEWS:
            full, _filled[:] = _filled[:], []
            for views in full:
                views.clear()
        _filled.append(self)
        view = self[address] = ndarray(self._spec.shape, self._spec.dtype, _memory_at(address), 0, self._spec.strides)
        return view


class _Shortcut(NamedTuple):
    fits: Callable[..., bool]  # takes the call's tensors
    plan: "Plan | None" = None  # None if such calls are not for this path
    needs_no_grad: bool = False
    given: tuple[tuple[int, int, int, _Views], ...] = ()  # each tensor's slot, item size, span in bytes and views
    results: tuple[tuple[int, Sizes, Sizes, Any, _Views], ...] = ()  # with the shape, strides and type in torch's terms
    empty: Any = None


def bind(
    op: Op, arguments: Operands, options: tuple[Any, ...], backend: Any, out_dtype: Any, plan_of: Callable[..., "Plan"]
) -> tuple["Plan", list[Any], list[Any], list[Any]] | None:
    """Returns the plan, the operands, the arguments with the results among them, and what keeps their memory alive.

    Returns None for a call that is not for this path.
    """
    block = CHAIN.get()
    if block.is_over or is_followed():
        return None
    key = [bind, op, backend, block.value, out_dtype, options]
    for option in options:  # 1, 1.0 and True are equal, but not equally valid
        key.append(type(option))
    operands, slot = [*arguments], -1
    tensors: list[Tensor] = []
    try:
        for x in arguments:
            slot += 1
            if x is None:
                key.append(None)
            elif type(x) in tensor_types and (tensors or x.is_cpu):
                tensors.append(x)
                key.append(x.numel())
            elif isinstance(x, Packed):
                key += x._layout, x._data.device
            elif tensors and (type(x) is ndarray or isinstance(x, LITERALS)):  # the first array decides the results'
                operands[slot] = x = x if type(x) is ndarray else as_operand(op, op.operands[slot], x)
                key += x.shape, x.strides, x.dtype
            else:
                return None
        alike = plans.get(signature := tuple(key), ())
    except USER_ERRORS:
        return None
    for shortcut in alike:
        if shortcut.fits(*tensors):
            break
    else:
        if not tensors:
            return None
        shortcut = _shortcut(plan_of(op, arguments, options, backend, out_dtype), arguments, tensors)
        plans[signature] = (shortcut, *alike)[:_MOST_ALIKE]
    _, plan, needs_no_grad, given, results, empty = shortcut
    if plan is None or (needs_no_grad and sys.modules["torch"].is_grad_enabled()):
        return None
    storages, returned = [], [*arguments]
    for slot, itemsize, span, views in given:
        x = arguments[slot]
        storage, offset = x.untyped_storage(), x.storage_offset() * itemsize
        if not (start := storage.data_ptr()) or offset + span > storage.nbytes():
            return None
        operands[slot] = views[start + offset]
        storages.append(storage)
    for slot, shape, strides, dtype, views in results:
        returned[slot] = result = empty(shape, strides, dtype)
        operands[slot] = views[result.data_ptr()]
    return plan, operands, returned, storages


def _shortcut(plan: "Plan", arguments: Operands, tensors: list[Tensor]) -> _Shortcut:
    guards = sys.modules["torch"]._C._dynamo.guards
    fits = guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
    specs = [spec for spec in plan.call.specs.values() if spec]
    new = [spec for spec in specs if arguments[spec.slot] is None]
    has_other_sizes = any(not 0 < spec.size * spec.dtype.itemsize <= _LARGEST_RESULT for spec in new)
    if plan.backend.name != "cpu" or plan.call.device != HOST or has_other_sizes or not all(x.is_cpu for x in tensors):
        return _Shortcut(fits)
    borrowed = (spec for spec in specs if type(arguments[spec.slot]) in tensor_types)
    given = tuple((spec.slot, spec.dtype.itemsize, spec.reach[1], _Views(spec)) for spec in borrowed)
    results = tuple((spec.slot, *_in_torch(spec), _Views(spec)) for spec in new)
    # Compiled code allocates with this, in a third of the time of `torch.empty`.
    return _Shortcut(fits, plan, any(x.requires_grad for x in tensors), given, results, guards._empty_strided_cpu)


def _in_torch(spec: Spec) -> tuple[Sizes, Sizes, Any]:
    strides = tuple(int(stride) // spec.dtype.itemsize for stride in spec.strides)
    return tuple(map(int, spec.shape)), strides, torch_type(spec.dtype)
