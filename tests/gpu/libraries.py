"""torch and CuPy behind one interface. Neither runs on the emulator, so there each has a stand-in."""

import collections
import contextlib
import ctypes
import sys
import types
import weakref

import numpy as np
import pytest

import wootz as wz
from wootz.backends.cuda.driver import checked, cu, is_capturing, wait
from wootz.core import libraries
from wootz.core.arrays import as_numpy, to_torch
from wootz.core.device import open_device


class Torch:
    def __init__(self, torch):
        if not torch.cuda.is_available():
            pytest.skip("this torch was built without CUDA")
        self.torch, self.kind = torch, torch.Tensor

    def put(self, values):
        return to_torch(values).cuda()

    def get(self, tensor):
        return as_numpy("it", tensor.cpu())

    def address(self, tensor):
        return tensor.data_ptr()

    @contextlib.contextmanager
    def side_stream(self):
        with self.torch.cuda.stream(stream := self.torch.cuda.Stream()):
            yield stream.cuda_stream

    def capture(self, function):
        with self.torch.cuda.graph(graph := self.torch.cuda.CUDAGraph()):
            result = function()
        return result, graph.replay


class CuPy:
    def __init__(self, cupy):
        self.cupy, self.kind, self.put = cupy, cupy.ndarray, cupy.asarray
        self._streams = []

    def get(self, array):
        return array.get()

    def address(self, array):
        return array.data.ptr

    @contextlib.contextmanager
    def side_stream(self):
        self._streams.append(self.cupy.cuda.Stream(non_blocking=True))
        with self._streams[-1] as stream:
            yield stream.ptr


class _StandIn:
    """Has a current stream, and memory that can be used on any stream at once."""

    def __init__(self):
        self.stream, self.device = 0, open_device("cuda")
        self.recorded = collections.defaultdict(set)  # by address, the streams that it was told of

    def allocate(self, shape, dtype):
        """The emulator's memory is the host's, so NumPy can look at it."""
        size = int(np.prod(shape)) * dtype.itemsize
        with self.device:
            address = int(checked(cu.cuMemAlloc(max(size, 1))))
        memory = (ctypes.c_char * size).from_address(address)
        weakref.finalize(memory, self._reuse, address, size, self.stream).atexit = False
        return np.ndarray(shape, dtype, memory)

    def _reuse(self, address, size, stream):
        """As soon as it may, another array overwrites the memory."""
        with contextlib.suppress(wz.BackendError), self.device:
            if size and not is_capturing(stream):
                for other in self.recorded[address] - {stream}:
                    wait(stream, other)
                checked(cu.cuMemsetD8Async(address, 0xFF, size, stream))

    def put(self, values):
        memory = self.allocate(values.shape, values.dtype)
        memory[...] = values
        return self.wrap(memory)

    def get(self, array):
        wz.synchronize()
        return array.memory.copy()

    def address(self, array):
        return array.memory.ctypes.data

    @contextlib.contextmanager
    def side_stream(self):
        with self.device:
            self.stream = int(checked(cu.cuStreamCreate(cu.CUstream_flags.CU_STREAM_NON_BLOCKING)))
        try:
            yield self.stream
        finally:
            self.stream = 0

    def capture(self, function):
        with self.side_stream() as stream, self.device:
            checked(cu.cuStreamBeginCapture(stream, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL))
            try:
                result = function()
            finally:
                graph = checked(cu.cuGraphInstantiate(checked(cu.cuStreamEndCapture(stream)), 0))

        def replay():
            with self.device:
                checked(cu.cuGraphLaunch(graph, 0))

        return result, replay


class TorchStandIn(_StandIn):
    def __init__(self, patch):
        import torch

        class Tensor(torch.Tensor):
            is_cuda, is_cpu = True, False

            def get_device(self):
                return 0

            def record_stream(tensor, stream):
                self.recorded[tensor.untyped_storage().data_ptr()].add(stream.cuda_stream)

        def stream(handle):
            return types.SimpleNamespace(cuda_stream=handle, stream_id=1)

        def empty(shape, dtype, device):
            assert device == "cuda:0"
            return self.wrap(self.allocate(shape, np.dtype(str(dtype).removeprefix("torch."))))

        super().__init__()
        self.kind = Tensor
        patch.setattr(torch, "empty", empty)
        patch.setattr(torch.cuda, "is_initialized", lambda: True)
        patch.setattr(torch.cuda, "current_stream", lambda _: stream(self.stream))
        patch.setattr(torch.cuda, "default_stream", lambda _: stream(0))
        patch.setattr(torch.cuda, "get_allocator_backend", lambda: "native")
        libraries._recordable_stream.cache_clear()
        patch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda _: self.stream, raising=False)

    def wrap(self, memory):
        tensor = to_torch(memory).as_subclass(self.kind)
        tensor.memory = memory
        return tensor


class CuPyStandIn(_StandIn):
    def __init__(self, patch):
        class Array:
            device = types.SimpleNamespace(id=0)

            def __init__(self, memory):
                self.memory, self.data = memory, types.SimpleNamespace(ptr=memory.ctypes.data)
                self.shape, self.strides, self.dtype, self.size = (
                    memory.shape,
                    memory.strides,
                    memory.dtype,
                    memory.size,
                )
                self.fill = memory.fill

        super().__init__()
        self.kind = self.wrap = Array
        cuda = types.SimpleNamespace(
            Device=contextlib.nullcontext, get_current_stream=lambda _: types.SimpleNamespace(ptr=self.stream)
        )
        module = types.SimpleNamespace(ndarray=Array, cuda=cuda, empty=lambda *form: Array(self.allocate(*form)))
        patch.setitem(sys.modules, "cupy", module)


REAL = {"torch": Torch, "cupy": CuPy}
STAND_INS = {"torch": TorchStandIn, "cupy": CuPyStandIn}
