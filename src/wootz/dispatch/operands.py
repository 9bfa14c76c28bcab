"""Turns a call's arguments into operands, and checks the ones that it writes."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from wootz.core.arrays import HostArray, address, as_numpy
from wootz.core.dtypes import DType, boolean, float64, int64
from wootz.core.op import Op, Operands
from wootz.core.spec import Spec
from wootz.core.weight import Packed

LITERALS = (int, float, list, tuple, range, np.generic)
# The NumPy kinds that a literal may have, and their description, by the type it becomes.
_KINDS = {int64: ("iu", "integers"), float64: ("iuf", "numbers"), boolean: ("b", "booleans")}


def as_operand(op: Op, name: str, value: Any) -> HostArray | Packed:
    if name in op.literals and isinstance(value, LITERALS):
        return _from_literal(name, value, op.literals[name])
    if name in op.weights and isinstance(value, Packed):
        return value
    return as_numpy(name, value)


def spec_of(operand: HostArray | Packed, slot: int) -> Spec:
    if isinstance(operand, Packed):
        layout = operand._layout
        return Spec(layout.shape, (0, 0), layout.dtype, slot, layout=layout)
    return Spec(operand.shape, operand.strides, operand.dtype, slot)


def write_guard(op: Op, given: Operands) -> Callable[[Sequence[Any]], None] | None:
    """For calls shaped like this one, a check that the arrays to be written can be, and share nothing."""
    names = op.operands
    arrays = [slot for slot, operand in enumerate(given) if isinstance(operand, np.ndarray)]
    written = [slot for slot in arrays if names[slot] in op.outputs + op.updates]
    for slot in written:
        if spec_of(given[slot], slot).may_overlap_itself():
            raise ValueError(f"{names[slot]} needs distinct elements, got strides {given[slot].strides}")
    pairs = [
        (slot, other, names[other] in op.in_place and _same_layout(given[slot], given[other]))
        for slot in written
        for other in arrays
        if other not in written or other < slot
    ]

    def guard(operands: Sequence[Any]) -> None:
        for slot in written:
            if not operands[slot].flags.writeable:
                raise ValueError(f"{names[slot]} needs to be writable, got a read-only array")
        for slot, other, in_place in pairs:
            a, b = operands[slot], operands[other]
            if not (in_place and (a is b or address(a) == address(b))) and np.shares_memory(a, b):
                allowed = f"to be {names[other]} itself or " if names[other] in op.in_place else ""
                raise ValueError(f"{names[slot]} needs {allowed}to share no memory with {names[other]}")

    return guard if written else None


def _same_layout(a: HostArray, b: HostArray) -> bool:
    if (a.shape, a.itemsize) != (b.shape, b.itemsize):
        return False
    return all(size == 1 or s == t for size, s, t in zip(a.shape, a.strides, b.strides, strict=True))


def _from_literal(name: str, value: Any, dtype: DType) -> HostArray:
    try:
        array = np.array(value)
    except ValueError:
        raise ValueError(f"{name} needs rows of one length, got a ragged list") from None
    if array.dtype == dtype:
        return array
    kinds, description = _KINDS[dtype]
    if array.size and array.dtype.kind not in kinds and not (dtype == float64 and array.dtype.name == "bfloat16"):
        if array.dtype.kind == "O" and all(type(item) is int for item in array.flat):
            raise ValueError(f"{name} needs integers of at most 64 bits, got {value!r:.60}")
        raise TypeError(f"{name} needs to hold {description}, got {value!r:.60}")
    if dtype == int64 and array.size and array.max() > np.iinfo(np.int64).max:
        raise ValueError(f"{name} needs integers below 2**63, got {array.max()}")
    return array.astype(dtype)
