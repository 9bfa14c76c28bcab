"""The libraries that wootz is measured against, and the conditions that they all run under."""

import contextlib
import ctypes
import importlib.metadata
import importlib.util
import platform
from collections.abc import Collection, Iterator

from wootz.backends.cpu import threads

TORCH, COMPILED, ONNX, NUMPY = "torch", "torch.compile", "onnxruntime", "numpy"
LLAMA, OPENVINO, TRANSFORMERS = "llama.cpp", "openvino", "transformers"
# The modules that each needs, its own first.
_MODULES = {
    TORCH: ("torch",),
    COMPILED: ("torch",),
    ONNX: ("onnxruntime", "onnx"),
    NUMPY: ("numpy", "threadpoolctl"),
    LLAMA: ("llama_cpp", "gguf"),
    OPENVINO: ("openvino_genai",),
    TRANSFORMERS: ("transformers", "torch"),
}
ALL = tuple(_MODULES)
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


class Lacks(Exception):
    """A peer does not have this op, or not for this type."""


def reason(error: Exception) -> str:
    """Says in a line why a peer has no figure."""
    text = str(error).strip().partition("\n")[0][:160]
    return text if isinstance(error, Lacks) else f"failed: {text or type(error).__name__}"


def is_installed(peer: str) -> bool:
    return all(importlib.util.find_spec(module) for module in _MODULES[peer])


def version(peer: str) -> str:
    return importlib.metadata.version("llama-cpp-python" if peer == LLAMA else _MODULES[peer][0])


@contextlib.contextmanager
def configured(peers: Collection[str]) -> Iterator[None]:
    """Within the block, these peers use as many threads as wootz, and torch keeps no gradients."""
    with contextlib.ExitStack() as stack:
        if NUMPY in peers:
            import threadpoolctl

            stack.enter_context(threadpoolctl.threadpool_limits(threads.count(), "blas"))
        if any("torch" in _MODULES[peer] for peer in peers):
            import torch

            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(threads.count())
            stack.enter_context(torch.inference_mode())
        yield


def keep_freed_memory() -> None:
    """From now on, have glibc reuse large blocks, as ONNX Runtime's arena does.

    Otherwise each large result or temporary is mapped afresh, and an op's time is that of its page faults.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, -1)
