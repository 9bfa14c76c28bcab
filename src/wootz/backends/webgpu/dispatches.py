"""This module runs Programs.

Each dispatch is bound to its arrays' buffers, and a call or a whole graph is submitted at once.
"""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from wootz.backends.gpu.layouts import BYTE
from wootz.backends.gpu.temporaries import Settings, on_device
from wootz.backends.webgpu.commands import Bound, divided, encode
from wootz.backends.webgpu.program import WINDOW_ALIGNMENT, Dispatch, Program, pack_numbers
from wootz.core.device import DeviceArray
from wootz.core.op import Operands
from wootz.core.sizes import round_up

if TYPE_CHECKING:
    from wootz.backends.webgpu.device import WebGpuDevice

_MAX_BOUND = 256  # bind groups that a dispatch keeps: a model's layers share their plans
_MAX_AHEAD = 8  # graphs whose next replay is encoded: Metal limits the command buffers that may wait


class Compiled:
    def __init__(self, dispatch: Dispatch, device: "WebGpuDevice") -> None:
        self._dispatch, self._device = dispatch, device
        self._pipeline, self._layout = device.pipeline(dispatch.shader)
        self._views = [(view.spec, view.is_constant, *view.spec.reach, view.fields()) for view in dispatch.views]
        self._bound: dict[tuple[int, ...], Bound] = {}

    def bound(self, arrays: Sequence[DeviceArray]) -> Bound:
        """Binds the dispatch to these arrays by slot.

        No two buffers ever have the same address, so addresses are the key.
        """
        key = tuple([arrays[view[0].slot]._address for view in self._views])
        if (bound := self._bound.get(key)) is None:
            if len(self._bound) >= _MAX_BOUND:
                self._bound.clear()
            with self._device.guarded():
                bound = self._bound[key] = Bound.of(
                    self._pipeline, self._bind(arrays), self._dispatch.grid, self._dispatch.flops
                )
        return bound

    def _bind(self, arrays: Sequence[DeviceArray]) -> Any:
        gpu, windows, words = self._device.gpu, [], []
        for spec, is_constant, low, high, fields in self._views:
            array = arrays[spec.slot]
            if not spec.size:
                array, low, high = self._device.placeholders[is_constant], 0, 1
            buffer, offset = array._owner.at(array._address)
            start = (offset + low) // WINDOW_ALIGNMENT * WINDOW_ALIGNMENT
            windows.append({"buffer": buffer, "offset": start, "size": round_up(offset + high, 16) - start})
            words += [*fields, offset + spec.offset - start]
        words += pack_numbers((*self._dispatch.numbers, 0))  # the last is `nothing`
        data = np.array(words + [0] * (-len(words) % 4), np.int64).astype(np.uint32)  # negative strides wrap around
        parameters = {"buffer": gpu.create_buffer_with_data(data=data, usage="UNIFORM")}
        entries = [{"binding": n, "resource": window} for n, window in enumerate([parameters, *windows])]
        return gpu.create_bind_group(layout=self._layout, entries=entries)


class Executable:
    """An executable runs the calls of one signature."""

    def __init__(self, program: Program, device: "WebGpuDevice") -> None:
        self.program, self.device = program, device
        self.dispatches = [Compiled(dispatch, device) for dispatch in program.dispatches]

    def __call__(self, operands: Operands) -> None:
        if self.dispatches:
            Recording([(self, operands)], self.device).run()


class Recording:
    """All is planned and bound once. A run only sends the settings that are in host memory, and submits."""

    def __init__(self, steps: Sequence[tuple[Executable, Operands]], device: "WebGpuDevice") -> None:
        self._device, self._steps = device, steps
        self._settings = Settings([(run.program, operands) for run, operands in steps])
        sizes = self._settings.size, max(run.program.scratch_bytes for run, _ in steps)  # steps run in turn, and share
        self._place, self._scratch = (device.empty((size,), BYTE) if size else device.placeholders[0] for size in sizes)
        bound = []
        for (run, operands), start in zip(steps, self._settings.starts, strict=True):
            arrays = [*on_device(operands), self._place._view((0,), (1,), BYTE, start), self._scratch]
            bound += [dispatch.bound(arrays) for dispatch in run.dispatches]
        self._submissions = divided(bound, device.traits.submission_flops)

    def run(self) -> None:
        device = self._device
        with device.guarded():
            if self._settings.size:
                device.write(self._settings.read(), self._place)
            for commands in device.encoded_ahead.pop(self, None) or self._encoded():
                device.gpu.queue.submit([commands])

    def replay(self) -> None:
        """WebGPU takes a command buffer only once, so the next replay's are encoded while the GPU works on these."""
        self.run()
        with self._device.guarded():
            ahead = self._device.encoded_ahead
            for oldest in list(ahead)[: -_MAX_AHEAD + 1]:
                del ahead[oldest]
            ahead[self] = list(self._encoded())

    def _encoded(self) -> Iterator[Any]:
        return (encode(self._device.gpu, dispatches) for dispatches in self._submissions)
