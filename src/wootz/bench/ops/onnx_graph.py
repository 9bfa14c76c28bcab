"""Runs a few ONNX nodes in ONNX Runtime."""

import ctypes
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from wootz.backends.cpu import threads
from wootz.bench.ops.case import Call, bound, rotating
from wootz.bench.peers import Lacks
from wootz.core.arrays import HostArray
from wootz.core.dtypes import bfloat16

Arrays = Mapping[str, HostArray]
MICROSOFT = "com.microsoft"


def node(op: str, inputs: str, outputs: str = "y", **attributes: Any) -> Any:
    """Names are separated by commas; an empty one skips an optional operand."""
    from onnx import helper

    return helper.make_node(op, inputs.split(","), outputs.split(","), **attributes)


def call(nodes: Sequence[Any], *feeds: Arrays, constants: Arrays | None = None, sessions: int = 1) -> Call:
    """Gives the last node's outputs, for each of the feeds in turn.

    Weights go in `constants`, which lets the runtime pack them. Each of the `sessions` has its own copy.
    """
    outputs, opened = _open(nodes, feeds[0], constants or {}, sessions)
    if any(array.dtype == bfloat16 for array in feeds[0].values()):
        values = [(outputs, {name: _as_value(array) for name, array in feed.items()}) for feed in feeds]
        return rotating([bound(session.run_with_ort_values, values) for session in opened])
    return rotating([bound(session.run, [(outputs, feed) for feed in feeds]) for session in opened])


def updating_call(nodes: Sequence[Any], *feeds: Arrays) -> Call:
    """Gives the first output. Each other one, named "new_x", is written over the input "x"."""
    (result, *updated), [session] = _open(nodes, feeds[0], {}, 1)

    def run(binding: Any, _: Any) -> Any:
        session.run_with_iobinding(binding)
        return binding.get_outputs()[0].numpy()

    bindings = []
    for feed in feeds:
        binding, values = session.io_binding(), {name: _as_value(array) for name, array in feed.items()}
        for name, value in values.items():
            binding.bind_ortvalue_input(name, value)
        binding.bind_output(result)
        for name in updated:
            binding.bind_ortvalue_output(name, values[name.removeprefix("new_")])
        bindings.append((binding, values))  # which keeps the values alive
    return bound(run, bindings)


def bfloat16_array(value: Any) -> HostArray:
    """The contents of an OrtValue of the type that it cannot convert itself."""
    return np.frombuffer(ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes()), bfloat16)


def _open(nodes: Sequence[Any], feed: Arrays, constants: Arrays, count: int) -> tuple[list[str], list[Any]]:
    """The outputs' names, and so many sessions."""
    import onnxruntime
    from onnxruntime.capi.onnxruntime_pybind11_state import NotImplemented as NoKernel

    outputs = list(filter(None, nodes[-1].output))
    model = _model(nodes, feed, constants, outputs)
    try:
        return outputs, [onnxruntime.InferenceSession(model, _options()) for _ in range(count)]
    except NoKernel:
        raise Lacks("no kernel for this type") from None


def _model(nodes: Sequence[Any], feed: Arrays, constants: Arrays, outputs: list[str]) -> bytes:
    from onnx import helper, numpy_helper

    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
        for name, array in feed.items()
    ]
    weights = [numpy_helper.from_array(array, name) for name, array in constants.items()]
    results = list(map(helper.make_empty_tensor_value_info, outputs))
    opsets = [helper.make_opsetid("", 23), helper.make_opsetid(MICROSOFT, 1)]
    graph = helper.make_graph(nodes, "case", inputs, results, weights)
    return helper.make_model(graph, ir_version=11, opset_imports=opsets).SerializeToString()


@functools.cache
def _options() -> Any:
    """One pool of threads for all sessions: with one each, they would spin against each other."""
    import onnxruntime

    onnxruntime.set_global_thread_pool_sizes(threads.count(), 1)
    options = onnxruntime.SessionOptions()
    options.use_per_session_threads = False
    options.log_severity_level = 4  # errors arrive as exceptions
    return options


def _as_value(array: HostArray) -> Any:
    from onnx import TensorProto
    from onnxruntime import OrtValue

    if array.dtype != bfloat16:
        return OrtValue.ortvalue_from_numpy(array)
    return OrtValue.ortvalue_from_numpy_with_onnx_type(array.view(np.uint16), TensorProto.BFLOAT16)
