"""A capture becomes a CUDA graph. Its nodes are added one by one, so recording touches no stream."""

import threading
import weakref
from collections.abc import Sequence
from typing import Any

from wootz.backends.cuda.device import CudaDevice
from wootz.backends.cuda.driver import checked, cu, is_capturing
from wootz.backends.cuda.fusion import Node, fused
from wootz.backends.cuda.launches import Loaded, Sender, addresses_of
from wootz.backends.cuda.streams import announce
from wootz.backends.gpu.layouts import BYTE
from wootz.backends.gpu.temporaries import Settings, on_device
from wootz.core.op import Operands


class Recording:
    """Before each replay, the settings that are in host memory are sent again, all at once."""

    def __init__(self, steps: Sequence[tuple[Any, Operands]], device: CudaDevice) -> None:
        self._device, self._steps, self._lock = device, steps, threading.Lock()
        self._settings = Settings([(run.program, operands) for run, operands in steps])
        scratch = max(run.program.scratch_bytes for run, _ in steps)  # steps run in turn, so they can share
        self._memory = device.empty((scratch + self._settings.size,), BYTE)
        self._settings_at = self._memory._address + scratch
        counters = device.zeros((max(run.program.counter_bytes for run, _ in steps),), BYTE)
        self._send = Sender(self._settings.size, device)

        nodes = []
        for (run, operands), place in zip(steps, self._settings.starts, strict=True):
            own, launches = on_device(operands), run.program.steps[True]
            addresses = addresses_of(own, counters._address, self._settings_at + place, self._memory._address)
            only = [array for array in own if array is not None and len(launches) == 1]
            nodes += [Node(launch, addresses, only) for launch in launches]
        nodes = list(fused(nodes))
        distinct = {id(node.launch): node.launch for node in nodes}  # layers share their plans
        loaded = {key: Loaded(launch, device) for key, launch in distinct.items()}
        self._launches = [(loaded[id(node.launch)], node.addresses) for node in nodes]
        arrays = {id(x._owner): x for _, operands in steps for x in on_device(operands) if x is not None}
        self._arrays = [*arrays.values(), self._memory, counters]
        self._lent: dict[int, list[Any]] = {}  # by the streams that it has run on
        self._stream_of = next(([x] for x in self._arrays if x._library), [])
        with device:
            device.destroy_dead_graphs()
            self._graph = self._instantiate()
        weakref.finalize(self, device.dead_graphs.append, self._graph).atexit = False

    def _instantiate(self) -> Any:
        graph = checked(cu.cuGraphCreate(0))
        before: list[Any] = []
        try:
            for launch, addresses in self._launches:
                node = cu.CUDA_KERNEL_NODE_PARAMS()
                node.func, node.kernelParams = launch.function, launch.parameters(addresses)
                node.gridDimX, node.gridDimY, node.gridDimZ = launch.sizes[:3]
                node.blockDimX, node.blockDimY, node.blockDimZ, node.sharedMemBytes = launch.sizes[3:]
                before = [checked(cu.cuGraphAddKernelNode(graph, before, len(before), node))]
            return checked(cu.cuGraphInstantiate(graph, 0))
        finally:
            cu.cuGraphDestroy(graph)

    def __call__(self) -> None:
        stream = self._device.stream_of(self._stream_of)
        with self._lock, self._device:
            is_captured = is_capturing(stream.handle)
            if stream.handle not in self._lent and not is_captured:
                self._lent[stream.handle] = announce(self._arrays, stream)
            self._send(self._settings.read(), self._settings_at, stream.handle)
            if is_captured:  # a graph cannot be launched into another
                for launch, addresses in self._launches:
                    launch(addresses, stream.handle)
                return
            checked(cu.cuGraphLaunch(self._graph, stream.handle))
            if lent := self._lent[stream.handle]:
                self._device.loans.hold(lent, stream.handle)
