"""A graph holds addresses. This keeps the memory behind them in place, or notices that its owner has moved it."""

import array
import functools
import mmap
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from wootz.core import tensors
from wootz.core.arrays import Array, address, as_numpy
from wootz.core.device import DeviceArray
from wootz.core.exchange import AnyArray


class _Watch(NamedTuple):
    name: str
    place: Callable[[], object]  # says where the memory lies now, and keeps its owner alive
    recorded: object


class Anchors:
    """The owners of one graph's memory, each by its `id`. Those of plain NumPy arrays cost a replay nothing."""

    def __init__(self) -> None:
        self._pins: dict[int, object] = {}
        self._watches: dict[int, _Watch] = {}
        self._written: dict[int, Array] = {}  # tensors

    def add(self, name: str, given: Array, operand: AnyArray, is_written: bool) -> None:
        """Take note of an array as the caller has it, and of the view through which kernels reach it."""
        if not operand.size:
            return
        if is_written and tensors.is_tensor(given):
            self._written[id(given)] = given
        if tensors.is_tensor(given) and not tensors.is_wrapper(given):
            self._watch_tensor(name, given)
        elif isinstance(operand, DeviceArray):
            if tensors.is_tensor(operand._owner):
                self._watch_tensor(name, operand._owner)
        else:
            self._add_base(name, operand)
            is_exported = hasattr(given, "__dlpack__") and not isinstance(given, np.ndarray)
            # A library that exports a new copy each time has no place to watch.
            if is_exported and _exported_place(given) == address(operand):
                self._watch(name, given, functools.partial(_exported_place, given))

    @property
    def need_replays_noted(self) -> bool:
        return bool(self._watches or self._written)

    def note_replay(self) -> None:
        """Refuse a replay if any memory has moved, and else tell torch of the tensors that it is about to write."""
        for name, place, recorded in self._watches.values():
            try:
                if place() == recorded:
                    continue
            except (ValueError, TypeError, RuntimeError, BufferError):  # it is closed or deleted
                pass
            raise RuntimeError(f"replay: the memory of {name} has moved since the capture: capture again")
        if self._written:
            tensors.note_writes([*self._written.values()])

    def _add_base(self, name: str, view: Any) -> None:
        """Follow a NumPy view to whatever owns its memory."""
        owner, is_locked = view, False
        while (base := owner.obj if isinstance(owner, memoryview) else getattr(owner, "base", None)) is not None:
            owner, is_locked = base, isinstance(owner, memoryview)
        if isinstance(owner, np.ndarray):
            # NumPy refuses to resize an array with a weak reference, even under `refcheck=False`.
            self._pins[id(owner)] = weakref.ref(owner)
        elif tensors.is_tensor(owner):
            self._watch_tensor(name, owner)
        elif isinstance(owner, mmap.mmap | bytearray | array.array) and not is_locked:
            self._watch(name, owner, functools.partial(_buffer_place, owner))

    def _watch_tensor(self, name: str, tensor: Array) -> None:
        # A storage may shrink and yet get its old address back.
        start, size = tensor.data_ptr, tensor.untyped_storage().nbytes
        self._watch(name, tensor, lambda: (start(), size()))

    def _watch(self, name: str, owner: object, place: Callable[[], object]) -> None:
        if id(owner) not in self._watches:
            self._watches[id(owner)] = _Watch(name, place, place())


def _exported_place(exporter: Array) -> int:
    return address(as_numpy("it", exporter))


def _buffer_place(buffer: Any) -> tuple[int, int]:
    view = np.frombuffer(buffer, np.uint8)
    return address(view), view.size
