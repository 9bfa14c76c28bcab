"""The device is the adapter in use, with its buffers, pipelines and queue. Work runs in the order of its submission."""

import contextlib
import logging
import math
import threading
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np
import wgpu

from wootz.backends.gpu import copy_specs, layouts
from wootz.backends.webgpu import adapters, matrix, shaders
from wootz.backends.webgpu.buffers import Pool, is_loss
from wootz.backends.webgpu.dispatches import Executable
from wootz.backends.webgpu.kernels import elementwise
from wootz.backends.webgpu.program import Program, Shader, View
from wootz.core import arrays, dlpack
from wootz.core.arrays import HostArray
from wootz.core.device import Device, DeviceArray
from wootz.core.dtypes import DType, int32
from wootz.core.errors import BackendError
from wootz.core.libraries import Library
from wootz.core.quantized import Quantized
from wootz.core.sizes import round_up
from wootz.core.spec import Spec, dense_strides

_MOST_STAGED = 64 << 20  # bytes: wgpu keeps a copy of each upload until the queue has taken it


class _LossWatch(logging.Handler):
    """wgpu tells of a lost device in its log, before any call fails."""

    reason: str | None = None

    def emit(self, record: logging.LogRecord) -> None:
        if "device was lost" in (message := record.getMessage()):
            self.reason = " ".join(message.split())


class WebGpuDevice(Device):
    name, number, dlpack_type = "webgpu", 0, dlpack.WEBGPU

    def __init__(self, adapter: Any) -> None:
        self._watch, self._lock = _LossWatch(logging.ERROR), threading.RLock()
        logging.getLogger("wgpu").addHandler(self._watch)
        with self.guarded():
            self.gpu, self.traits = adapters.open_device(adapter)
        self._pipelines: dict[Shader, tuple[Any, Any]] = {}
        self._pool, self._staged = Pool(self.gpu, self.synchronize), 0
        # Bound for empty arrays, writable and constant: a dispatch cannot have one buffer as both.
        self.placeholders = [self.empty((1,), layouts.BYTE) for _ in range(2)]
        self.encoded_ahead: weakref.WeakKeyDictionary[Any, list[Any]] = weakref.WeakKeyDictionary()  # by Recording
        if not adapters.is_baseline() and adapter.info["adapter_type"] != "CPU":  # software takes a second to try
            self.traits = self.traits._replace(converts_halves=self.converts_halves())

    def converts_halves(self) -> bool:
        """Tries WGSL's own conversions of float16, which may flush, saturate or round in either direction."""
        program, faults = Program(self.traits), self.zeros((1,), int32)
        program.dispatch_threads("halves", 2**14, {"faults": View("bits", Spec.of(faults, 0))})
        Executable(program, self)((faults,))
        return not self.download(faults).any()

    @contextlib.contextmanager
    def guarded(self) -> Iterator[None]:
        """Goes around all use of wgpu, which ends the process if a lost device is given work."""
        with self._lock:
            if not self._watch.reason:
                try:
                    yield
                    return
                except wgpu.GPUError as error:
                    if not is_loss(error):
                        raise BackendError(f"WebGPU reports: {error.message.strip()}") from None
                    self._watch.reason = error.message.strip().rpartition("\n")[2].strip()
            raise BackendError(f"the WebGPU device is lost, and only a new process gets another: {self._watch.reason}")

    def pipeline(self, shader: Shader) -> tuple[Any, Any]:
        """Returns a shader's pipeline, and the layout of its bindings."""
        if shader not in self._pipelines:
            kinds = [
                "uniform",
                *("read-only-storage" if is_constant else "storage" for *_, is_constant in shader.arrays),
            ]
            stage = wgpu.ShaderStage.COMPUTE
            entries = [{"binding": n, "visibility": stage, "buffer": {"type": kind}} for n, kind in enumerate(kinds)]
            with self.guarded():
                module = self.gpu.create_shader_module(label=shader.file, code=shaders.text(shader, self.traits))
                bindings = self.gpu.create_bind_group_layout(entries=entries)
                layout = self.gpu.create_pipeline_layout(bind_group_layouts=[bindings])
                pipeline = self.gpu.create_compute_pipeline(
                    layout=layout, compute={"module": module, "entry_point": "main"}
                )
            self._pipelines[shader] = pipeline, bindings
        return self._pipelines[shader]

    def write(self, data: Any, place: DeviceArray) -> None:
        self.gpu.queue.write_buffer(*place._owner.at(place._address), data)

    def empty(self, shape: tuple[int, ...], dtype: DType, library: Library | None = None) -> DeviceArray:
        with self.guarded():
            memory = self._pool.allocate(math.prod(shape) * dtype.itemsize)
        return DeviceArray(self, memory.address, shape, dense_strides(shape, dtype.itemsize), dtype, memory)

    def zeros(self, shape: tuple[int, ...], dtype: DType) -> DeviceArray:
        array = self.empty(shape, dtype)
        with self.guarded():
            encoder = self.gpu.create_command_encoder()
            encoder.clear_buffer(array._owner.buffer)
            self.gpu.queue.submit([encoder.finish()])
        return array

    def upload(self, values: HostArray, out: DeviceArray) -> None:
        data = np.ascontiguousarray(values).reshape(-1).view(layouts.BYTE)
        if out._address % 4 or (out.nbytes % 4 and out.nbytes != out._owner.size):  # transfers take whole words
            self.copy(self.holding(values), out)
        elif out.size:
            with self.guarded():
                self.write(np.pad(data, (0, -data.size % 4)) if data.size % 4 else data, out)
                self._staged += data.size
            if self._staged > _MOST_STAGED:
                self.synchronize()

    def download(self, array: DeviceArray) -> HostArray:
        values = arrays.empty(array.shape, array.dtype)
        if array.size:
            if array._address % 4 or not array._ghost().flags.c_contiguous:
                self.copy(array, array := self.empty(array.shape, array.dtype))
            with self.guarded():
                data = self.gpu.queue.read_buffer(*array._owner.at(array._address), round_up(array.nbytes, 4))
                self._staged = 0
            values[...] = np.ndarray(array.shape, array.dtype, data)
        return values

    def copy(self, array: DeviceArray, out: DeviceArray) -> None:
        source, target = copy_specs(array, out)
        program = Program(self.traits)
        if array.size:
            elementwise.copy(program, source, target)
        Executable(program, self)((array, out))

    def copy_bytes(self, array: DeviceArray, out: DeviceArray) -> None:
        with self.guarded():
            encoder = self.gpu.create_command_encoder()
            encoder.copy_buffer_to_buffer(*array._owner.at(array._address), *out._owner.at(out._address), array.nbytes)
            self.gpu.queue.submit([encoder.finish()])

    def pack(self, source: HostArray | DeviceArray | Quantized) -> tuple[Any, DeviceArray]:
        if not isinstance(source, Quantized):
            return layouts.pack_dense(self, source)
        layout, data = matrix.pack(source, self.traits.window_bytes)
        return layout, self.holding(data)

    def synchronize(self) -> None:
        self.download(self.placeholders[0])
