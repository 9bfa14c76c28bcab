"""Large dense products use one function of cuBLAS. Its library loads on the first of them."""

import ctypes
import functools
import importlib.metadata
import threading
from collections.abc import Callable, Sequence
from ctypes import byref, c_float, c_int, c_size_t, c_void_p
from typing import Any

from wootz.backends.cuda.program import Gemm
from wootz.core.dtypes import bfloat16, float16, float32
from wootz.core.errors import BackendError

# Constants of library_types.h and cublas_api.h.
_TYPES = {float32: 0, float16: 2, bfloat16: 14}
_AS_IS, _TRANSPOSED = 0, 1
_COMPUTE_32F, _COMPUTE_32F_PEDANTIC = 68, 69  # the latter rules out TF32 and emulation, whatever the environment says
_DISALLOW_REDUCED_PRECISION_REDUCTION = 16
_DEFAULT_ALGORITHM = -1
_MATRIX = (c_void_p, c_int, c_int)
_PARAMETERS = {
    "cublasCreate_v2": (c_void_p,),
    "cublasSetMathMode": (c_void_p, c_int),
    "cublasSetStream_v2": (c_void_p, c_void_p),
    "cublasSetWorkspace_v2": (c_void_p, c_void_p, c_size_t),
    "cublasGemmEx": (c_void_p, *[c_int] * 5, c_void_p, *_MATRIX, *_MATRIX, c_void_p, *_MATRIX, c_int, c_int),
}


def is_installed() -> bool:
    """Tells whether its wheel is there, which the extras and torch bring.

    Without it, our own kernels do all products.
    """
    return any(next(iter(importlib.metadata.distributions(name=f"nvidia-cublas{end}")), None) for end in ("", "-cu12"))


@functools.cache
def _library() -> ctypes.CDLL:
    from cuda.pathfinder import load_nvidia_dynamic_lib

    return ctypes.CDLL(load_nvidia_dynamic_lib("cublas").abs_path)


@functools.cache
def _function(name: str) -> Any:
    return ctypes.CFUNCTYPE(c_int, *_PARAMETERS[name])((name, _library()))


def _call(name: str, *arguments: Any) -> None:
    if status := _function(name)(*arguments):
        raise BackendError(f"{name} gave status {status}" + (": out of memory" if status == 3 else ""))


class Handle:
    """A handle belongs to one device, whose context has to be current."""

    def __init__(self) -> None:
        self._handle, self._lock = c_void_p(), threading.Lock()

    def runner(self, gemm: Gemm) -> Callable[[Sequence[int], int], None]:
        # cuBLAS goes by columns, so to it every matrix is transposed: out' = weight x'.
        (m, k), n = gemm.x.shape, gemm.out.shape[1]
        compute = _COMPUTE_32F_PEDANTIC if gemm.x.dtype == float32 else _COMPUTE_32F
        one, zero = byref(c_float(1)), byref(c_float(0))

        def run(addresses: Sequence[int], stream: int) -> None:
            x, weight, out = (
                (addresses[spec.slot] + spec.offset, _TYPES[spec.dtype], spec.strides[0] // spec.dtype.itemsize)
                for spec in gemm[:3]
            )
            with self._lock:
                if not self._handle:
                    _call("cublasCreate_v2", byref(self._handle))
                    _call("cublasSetMathMode", self._handle, _DISALLOW_REDUCED_PRECISION_REDUCTION)
                _call("cublasSetStream_v2", self._handle, stream)
                # With a workspace of its own, a product gives the same bits whatever other streams do.
                workspace = addresses[gemm.workspace.slot] + gemm.workspace.offset
                _call("cublasSetWorkspace_v2", self._handle, workspace, gemm.workspace.size)
                problem = (_TRANSPOSED, _AS_IS, n, m, k, one, *weight, *x, zero, *out)
                _call("cublasGemmEx", self._handle, *problem, compute, _DEFAULT_ALGORITHM)

        return run
