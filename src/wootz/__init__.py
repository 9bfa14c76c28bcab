"""Fast, checked kernels for language-model inference."""

import importlib
import sys
from typing import TYPE_CHECKING, Any

from wootz.backends import shelter as _shelter
from wootz.core.device import DeviceArray
from wootz.core.errors import BackendError, FallbackWarning, UnsupportedError
from wootz.dispatch.calls import explain
from wootz.dispatch.choice import BackendInfo, Choice, list_backends, register_backend, use_backend
from wootz.dispatch.devices import get_num_threads, set_num_threads, synchronize, to_device, to_numpy, zeros
from wootz.dispatch.graph import Graph, capture
from wootz.ops.attention import attention, paged_attention
from wootz.ops.cache import write_kv
from wootz.ops.elementwise import (
    add,
    copy,
    gelu,
    gelu_mul,
    mul,
    relu,
    sigmoid,
    sigmoid_mul,
    silu,
    silu_mul,
    softcap,
    softplus,
)
from wootz.ops.experts import expert_linear, route, weighted_sum
from wootz.ops.linear import embedding, linear
from wootz.ops.merge import merge_attention
from wootz.ops.norm import add_rms_norm, layer_norm, rms_norm
from wootz.ops.recurrent import causal_conv1d, gated_delta_rule, ssm_scan
from wootz.ops.rope import rope
from wootz.ops.rope_tables import rope_tables
from wootz.ops.sampling import argmax, sample
from wootz.ops.softmax import log_softmax, softmax
from wootz.ops.weights import Weight, dequantize, pack, quantize

if TYPE_CHECKING:
    from wootz import bench as bench
    from wootz import kernel as kernel
    from wootz import llm as llm
    from wootz import testing as testing
    from wootz import torch as torch

__version__ = "0.1.0"

# The subpackage of this name is loaded by now, so no later import binds it over the function.
backends = list_backends

__all__ = [
    "BackendError",
    "BackendInfo",
    "Choice",
    "DeviceArray",
    "FallbackWarning",
    "Graph",
    "UnsupportedError",
    "Weight",
    "add",
    "add_rms_norm",
    "argmax",
    "attention",
    "backends",
    "capture",
    "causal_conv1d",
    "copy",
    "dequantize",
    "embedding",
    "expert_linear",
    "explain",
    "gated_delta_rule",
    "gelu",
    "gelu_mul",
    "get_num_threads",
    "layer_norm",
    "linear",
    "log_softmax",
    "merge_attention",
    "mul",
    "pack",
    "paged_attention",
    "quantize",
    "register_backend",
    "relu",
    "rms_norm",
    "rope",
    "rope_tables",
    "route",
    "sample",
    "set_num_threads",
    "sigmoid",
    "sigmoid_mul",
    "silu",
    "silu_mul",
    "softcap",
    "softmax",
    "softplus",
    "ssm_scan",
    "synchronize",
    "to_device",
    "to_numpy",
    "use_backend",
    "weighted_sum",
    "write_kv",
    "zeros",
]


def __getattr__(name: str) -> Any:
    # A thread that loads a model often imports it, and a child forked in mid-import could never do so.
    # `kernel` loads LLVM, which Ctrl-C must not leave half imported.
    if name in ("kernel", "llm") and f"wootz.{name}" not in sys.modules:
        return _shelter.import_module(f"wootz.{name}")
    if name in ("bench", "kernel", "llm", "testing", "torch"):
        return importlib.import_module(f"wootz.{name}")
    raise AttributeError(f"module 'wootz' has no attribute {name!r}")
