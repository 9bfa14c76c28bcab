"""Turns a call's arguments into operands, and checks the ones that it writes."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from wootz.core.arrays import HostArray, address
from wootz.core.device import DeviceArray, share_memory
from wootz.core.dtypes import DType, boolean, float64, int64
from wootz.core.exchange import AnyArray, as_array
from wootz.core.op import Op, Operands
from wootz.core.spec import Spec
from wootz.core.weight import Packed

LITERALS = (int, float, list, tuple, range, np.generic)
# The NumPy kinds that a literal may have, and their description, by the type it becomes.
_KINDS = {int64: ("iu", "integers"), float64: ("iuf", "numbers"), boolean: ("b", "booleans")}


def as_operand(op: Op, name: str, value: Any) -> Any:
    if name in op.literals and isinstance(value, LITERALS):
        return _from_literal(name, value, op.literals[name])
    if name in op.weights and isinstance(value, Packed):
        return value
    return as_array(name, value)


def spec_of(operand: AnyArray | Packed, slot: int) -> Spec:
    if isinstance(operand, Packed):
        layout = operand._layout
        return Spec(layout.shape, (0, 0), layout.dtype, slot, layout=layout, device=operand._data.device)
    return Spec.of(operand, slot)


def write_guard(op: Op, given: Operands) -> Callable[[Sequence[Any]], None] | None:
    """Return a check, for calls shaped like this one, that the arrays to be written can be, and share nothing."""
    names = op.operands
    arrays = [slot for slot, operand in enumerate(given) if isinstance(operand, np.ndarray | DeviceArray)]
    written = [slot for slot in arrays if names[slot] in op.outputs + op.updates]
    for slot in written:
        if spec_of(given[slot], slot).may_overlap_itself():
            raise ValueError(f"{names[slot]} needs distinct elements, got strides {given[slot].strides}")
    pairs = [
        (slot, other, names[other] in op.in_place and _same_layout(given[slot], given[other]))
        for slot in written
        for other in arrays
        if (other not in written or other < slot) and given[slot].device == given[other].device
    ]
    reaches = {slot: Spec.of(given[slot], slot).reach for slot in arrays}

    def read_only(slot: int) -> ValueError:
        return ValueError(f"{names[slot]} needs to be writable, got a read-only array")

    def overlap(slot: int, other: int) -> ValueError:
        allowed = f"to be {names[other]} itself or " if names[other] in op.in_place else ""
        return ValueError(f"{names[slot]} needs {allowed}to share no memory with {names[other]}")

    def guard(operands: Sequence[Any]) -> None:
        for slot in written:
            if not operands[slot].flags.writeable:
                raise read_only(slot)
        for slot, other, in_place in pairs:
            a, b = operands[slot], operands[other]
            if not (in_place and (a is b or address(a) == address(b))) and np.shares_memory(a, b):
                raise overlap(slot, other)

    def device_guard(operands: Sequence[Any]) -> None:
        for slot in written:
            out = operands[slot]
            if not (out._writable if type(out) is DeviceArray else out.flags.writeable):
                raise read_only(slot)
        for slot, other, in_place in pairs:
            a, b = operands[slot], operands[other]
            (a_low, a_high), (b_low, b_high), distance = reaches[slot], reaches[other], b._address - a._address
            if a_low - b_high < distance < a_high - b_low and (distance or not in_place) and share_memory(a, b):
                raise overlap(slot, other)

    if not written:
        return None
    return device_guard if any(isinstance(given[slot], DeviceArray) for slot in arrays) else guard


def _same_layout(a: AnyArray, b: AnyArray) -> bool:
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
