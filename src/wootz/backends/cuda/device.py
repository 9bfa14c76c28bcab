"""A device is one GPU, with its context, memory and loaded kernels."""

import contextlib
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from wootz.backends.cuda import compiler, cublas, driver
from wootz.backends.cuda.driver import checked, cu, is_capturing, wait
from wootz.backends.cuda.kernels import elementwise, transfer
from wootz.backends.cuda.launches import Executable
from wootz.backends.cuda.memory import Memory, Pool
from wootz.backends.cuda.program import MAX_COUNTERS, Kernel, Program, Traits
from wootz.backends.cuda.streams import Loans, announce
from wootz.backends.cuda.tiles import pack_tiles
from wootz.backends.gpu import copy_specs, layouts
from wootz.core import arrays, dlpack
from wootz.core.arrays import HostArray
from wootz.core.device import Device, DeviceArray
from wootz.core.dtypes import DType
from wootz.core.errors import UnsupportedError
from wootz.core.libraries import Library, Stream, current_stream
from wootz.core.quantized import Quantized
from wootz.core.spec import dense_strides

_OLDEST = 75
_USUAL_SHARED = 48 << 10


class CudaDevice(Device):
    """It uses the primary context, as torch and CuPy do. `with device:` makes that current for a while."""

    dlpack_type = dlpack.CUDA

    def __init__(self, number: int) -> None:
        if number >= (count := checked(cu.cuDeviceGetCount())):
            raise UnsupportedError(
                f"there is no cuda:{number}: the driver finds {count} GPU{'' if count == 1 else 's'}"
            )
        self.name, self.number = f"cuda:{number}", number
        if (architecture := driver.architecture(number)) < _OLDEST:
            raise UnsupportedError(f"{self.name} needs compute capability {_OLDEST / 10}, got {architecture / 10}")
        self.traits = Traits(architecture, driver.attribute(number, "MULTIPROCESSOR_COUNT"), cublas.is_installed())
        self._context = checked(cu.cuDevicePrimaryCtxRetain(checked(cu.cuDeviceGet(number))))
        self._functions: dict[Kernel, Any] = {}
        self.cublas = cublas.Handle()
        self._pool, self.loans = Pool(self), Loans()
        self._counters: list[Memory] = []
        self.dead_graphs: list[Any] = []  # the collector only lists them: destroying one could spoil a capture

    def __enter__(self) -> None:
        checked(cu.cuCtxPushCurrent(self._context))

    def __exit__(self, *_: object) -> None:
        cu.cuCtxPopCurrent()

    def function(self, kernel: Kernel, shared: int) -> Any:
        """A variant that asks for more `shared` bytes than any kernel may has to ask for the same at every launch."""
        if kernel not in self._functions:
            symbol, code = compiler.binary(kernel, self.traits.architecture)
            with self:
                function = checked(cu.cuModuleGetFunction(checked(cu.cuModuleLoadData(code)), symbol))
                if shared > _USUAL_SHARED:
                    limit = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                    checked(cu.cuFuncSetAttribute(function, limit, shared))
            self._functions[kernel] = function
        return self._functions[kernel]

    def stream_of(self, arrays: Sequence[DeviceArray | None] = ()) -> Stream:
        """Returns the stream for work on these arrays."""
        for array in arrays:
            if array is not None and array._library is not None:
                return array._library.stream(self.number)
        return current_stream(self.number)

    def shared_counters(self) -> int:
        """Returns the address of the counters of the default stream's launches."""
        if not self._counters:
            memory = self._pool.allocate(4 * MAX_COUNTERS)
            with self:
                checked(cu.cuMemsetD8Async(memory.address, 0, memory.size, 0))
            self._counters.append(memory)  # if threads race, all use the first
        return self._counters[0].address

    def allocate(self, size: int, stream: Stream) -> tuple[Any, int]:
        """Returns an owner and an address.

        Whoever has the stream also has the pool that knows it, and any capture on it.
        """
        if stream.library is not None:
            return stream.library.empty((size,), layouts.BYTE, self.number)
        memory = self._pool.allocate(size)
        return memory, memory.address

    def empty(self, shape: tuple[int, ...], dtype: DType, library: Library | None = None) -> DeviceArray:
        if library is None:
            owner, address = self.allocate(math.prod(shape) * dtype.itemsize, current_stream(self.number))
        else:
            owner, address = library.empty(shape, dtype, self.number)
        return DeviceArray(self, address, shape, dense_strides(shape, dtype.itemsize), dtype, owner, library)

    def zeros(self, shape: tuple[int, ...], dtype: DType) -> DeviceArray:
        array = self.empty(shape, dtype)
        if array.size:
            with self:
                checked(cu.cuMemsetD8Async(array._address, 0, array.nbytes, self.stream_of().handle))
        return array

    def upload(self, values: HostArray, out: DeviceArray) -> None:
        self._transfer(cu.cuMemcpyHtoDAsync, out._address, arrays.address(values := np.ascontiguousarray(values)), out)

    def download(self, array: DeviceArray) -> HostArray:
        if array.size and not array._ghost().flags.c_contiguous:
            self.copy(array, array := self.empty(array.shape, array.dtype, array._library))
        values = arrays.empty(array.shape, array.dtype)
        self._transfer(cu.cuMemcpyDtoHAsync, arrays.address(values), array._address, array)
        return values

    def _transfer(self, function: Any, target: int, source: int, array: DeviceArray) -> None:
        if array.size:
            stream = self.stream_of([array])
            with self:
                if is_capturing(stream.handle):
                    raise RuntimeError("a copy between the host and the device waits, so no CUDA graph can capture it")
                announce([array], stream)
                checked(function(target, source, array.nbytes, stream.handle))
                checked(cu.cuStreamSynchronize(stream.handle))

    def copy(self, array: DeviceArray, out: DeviceArray) -> None:
        source, target = copy_specs(array, out)
        program = Program(self.traits)
        if array.dtype == out.dtype:
            transfer.move_bits(program, source, target)
        else:
            elementwise.copy(program, source, target)
        Executable(program, self)((array, out))

    def copy_bytes(self, array: DeviceArray, out: DeviceArray) -> None:
        stream = self.stream_of([array, out])
        with self:
            lent = announce([array, out], stream)
            checked(cu.cuMemcpyDtoDAsync(out._address, array._address, array.nbytes, stream.handle))
            if lent:
                self.loans.hold(lent, stream.handle)

    def pack(self, source: HostArray | DeviceArray | Quantized) -> tuple[Any, DeviceArray]:
        if isinstance(source, Quantized):
            coded, data = pack_tiles(source)
            return coded, self.holding(data)
        return layouts.pack_dense(self, source)

    def synchronize(self) -> None:
        with self:
            checked(cu.cuCtxSynchronize())
            self.loans.settle()
            self.destroy_dead_graphs()
            self._pool.trim()

    def destroy_dead_graphs(self) -> None:
        """A launch in flight is not disturbed by this."""
        with contextlib.suppress(IndexError):  # none is left
            while True:
                cu.cuGraphExecDestroy(self.dead_graphs.pop())

    def dlpack_stream(self) -> int:
        return self.stream_of().handle or 1

    def hand_over(self, array: DeviceArray, dlpack_stream: int | None) -> None:
        ours, theirs = self.stream_of([array]).handle or 1, dlpack_stream or 1
        with self:
            if theirs != -1 and not is_capturing(theirs):
                # Our own memory may have been written on the default stream, whichever is current now.
                for writer in ({ours, 1} if type(array._owner) is Memory else {ours}) - {theirs}:
                    wait(theirs, writer)
