"""This module runs a Program.

Its kernels are loaded and its arguments packed once, so a call only fills in addresses.
"""

import ctypes
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from wootz.backends.cuda.arguments import encode
from wootz.backends.cuda.driver import checked, cu, is_capturing
from wootz.backends.cuda.kernels import transfer
from wootz.backends.cuda.program import Gemm, Launch, Program
from wootz.backends.cuda.streams import announce
from wootz.backends.gpu.temporaries import Settings, on_device
from wootz.core.device import DeviceArray
from wootz.core.op import Operands
from wootz.core.spec import Spec

if TYPE_CHECKING:
    from wootz.backends.cuda.device import CudaDevice


class Loaded:
    """This is one launch. The driver copies the arguments when it is given them, so one buffer serves every call."""

    def __init__(self, launch: Launch, device: "CudaDevice") -> None:
        self.function = device.function(launch.kernel, launch.shared)
        self.sizes = (*launch.grid, 1, *launch.block, 1, launch.shared)
        words: list[int | Spec] = []
        starts = []
        for argument in launch.arguments:
            starts.append(len(words))
            words += encode(argument)
        self._addresses = [(i, word.slot, word.offset) for i, word in enumerate(words) if isinstance(word, Spec)]
        self.words = (ctypes.c_int64 * len(words))(*(0 if isinstance(word, Spec) else word for word in words))
        self._pointers = (ctypes.c_void_p * len(starts))(*(ctypes.addressof(self.words) + 8 * i for i in starts))

    def parameters(self, addresses: Sequence[int]) -> int:
        """Returns the `void**` that the driver takes, for arrays at these addresses by slot."""
        for index, slot, offset in self._addresses:
            self.words[index] = addresses[slot] + offset
        return ctypes.addressof(self._pointers)

    def __call__(self, addresses: Sequence[int], stream: int) -> None:
        checked(cu.cuLaunchKernel(self.function, *self.sizes, stream, self.parameters(addresses), 0))


class Sender:
    """A sender writes a fixed number of bytes to the device, in order with the stream and without waiting."""

    def __init__(self, size: int, device: "CudaDevice") -> None:
        self._pieces = [(start, size, Loaded(launch, device)) for start, size, launch in transfer.fills(size)]

    def __call__(self, data: bytearray, address: int, stream: int) -> None:
        for start, size, fill in self._pieces:
            memoryview(fill.words).cast("B")[transfer.PAYLOAD_AT :][:size] = data[start : start + size]
            fill((address,), stream)


class Executable:
    """An executable runs the calls of one signature."""

    def __init__(self, program: Program, device: "CudaDevice") -> None:
        self.program, self.device = program, device
        self._lock = threading.Lock()
        self._send = Sender(program.settings_bytes, device)
        self._steps: dict[bool, list[Any]] = {}
        self._minds_capture = program.steps[False] != program.steps[True]
        self._load(captured=False)

    def _load(self, captured: bool) -> list[Any]:
        steps = self._steps[captured] = [
            self.device.cublas.runner(step) if isinstance(step, Gemm) else Loaded(step, self.device)
            for step in self.program.steps[captured]
        ]
        return steps

    def __call__(self, operands: Operands) -> None:
        program, device, arrays = self.program, self.device, on_device(operands)
        stream = device.stream_of(arrays)
        # The default stream runs its launches in turn, so they can share their counters.
        own_counters = program.counter_bytes if stream.handle else 0
        # Freed when this returns, but in the order of the stream.
        size = program.scratch_bytes + program.settings_bytes + own_counters
        _temporary, scratch = device.allocate(size, stream) if size else (None, 0)
        settings = scratch + program.scratch_bytes
        is_shared = program.counter_bytes and not own_counters
        counters = device.shared_counters() if is_shared else settings + program.settings_bytes
        addresses = addresses_of(arrays, counters, settings, scratch)
        with self._lock, device:
            lent = announce(arrays, stream)
            captured = self._minds_capture and is_capturing(stream.handle)
            steps = self._steps[captured] if captured in self._steps else self._load(captured)
            if own_counters:
                checked(cu.cuMemsetD8Async(counters, 0, own_counters, stream.handle))
            if program.settings_bytes:
                self._send(Settings([(program, operands)]).read(), settings, stream.handle)
            for step in steps:
                step(addresses, stream.handle)
            if lent:
                device.loans.hold(lent, stream.handle)


def addresses_of(arrays: Sequence[DeviceArray | None], counters: int, settings: int, scratch: int) -> list[int]:
    """Returns the addresses by slot. COUNTERS, SETTINGS and SCRATCH count from the end."""
    return [*[0 if array is None else array._address for array in arrays], counters, settings, scratch]
