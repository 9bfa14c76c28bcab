"""Weights: matrices laid out once for the kernels that read them."""

import math
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from wootz.core.arrays import Array, HostArray
from wootz.core.dtypes import FLOATS, STORAGE, DType, float32, one_of
from wootz.core.errors import prefixed
from wootz.core.exchange import AnyArray, as_array, on_host
from wootz.core.stored import Stored
from wootz.core.weight import Packed, shaped, unpacked, values
from wootz.dispatch.choice import CPU
from wootz.dispatch.graph import require_filled
from wootz.dispatch.transfer import device_of, pack_on
from wootz.ops import require
from wootz.ops.formats import checkpoints, ggml, pickled, rounding


class Weight(Packed):
    """A Weight is an immutable `[N, K]` matrix for `linear` and `embedding`. Its pickle opens on any machine.

    One of shape `[E, N, K]` holds a matrix for each expert, for `expert_linear`.

    It is made by `pack`, `quantize` and the `from_` methods, which copy what they are given and stay on its device.
    `to_device` moves one. An unpickled one is on the host.
    """

    __slots__ = ()
    __module__ = "wootz"  # the name that pickles store

    @classmethod
    def from_gguf(cls, data: Any, type: str, shape: Sequence[int]) -> Self:
        """Make one from the raw blocks of a GGUF tensor of `shape` (N, K) or (E, N, K), as bytes or an array.

        `type` is any quantized type that the `gguf` package dequantizes, such as "Q4_K", "IQ4_XS" or "MXFP4", by its
        name or as that package's enum member.
        """
        with prefixed("from_gguf"):
            name = getattr(type, "name", type)
            name = require.choice("type", name.upper() if isinstance(name, str) else name, tuple(ggml.TYPES))
            if np.shape(shape) not in ((2,), (3,)):
                raise ValueError(f"shape needs to be (N, K) or (E, N, K), got {shape!r}")
            sizes = tuple(require.integer("shape", size, minimum=0) for size in shape)
            blocks = _bytes(data)
            matrix = ggml.as_rows(on_host(blocks).ravel().view(np.uint8), name, sizes)
            return cls(*shaped(sizes, *pack_on(device_of(blocks), Stored((matrix,), ggml.TYPES[name]))))

    @classmethod
    def from_gptq(cls, qweight: Array, scales: Array, qzeros: Array | None = None, g_idx: Array | None = None) -> Self:
        """Read 4-bit GPTQ tensors: int32 `qweight[K / 8, N]` and `qzeros[groups, N / 8]`, `scales[groups, N]`.

        `qzeros` holds each zero point less one, as checkpoints do; without it, zero is 8. `g_idx[K]` gives
        each column's group, in any order.
        """
        with prefixed("from_gptq"):
            codes = _filled("qweight", qweight)
            zeros = None if qzeros is None else _values("qzeros", qzeros)
            groups = np.array(g_idx) if isinstance(g_idx, list) else g_idx
            groups = None if groups is None else _values("g_idx", groups)
            matrix = checkpoints.read_gptq(on_host(codes), _values("scales", scales), zeros, groups)
            return cls(*pack_on(device_of(codes), matrix))

    @classmethod
    def from_awq(cls, qweight: Array, scales: Array, qzeros: Array) -> Self:
        """Read 4-bit AWQ tensors: int32 `qweight[K, N / 8]` and `qzeros[groups, N / 8]`, `scales[groups, N]`."""
        with prefixed("from_awq"):
            codes = _filled("qweight", qweight)
            matrix = checkpoints.read_awq(on_host(codes), _values("scales", scales), _values("qzeros", qzeros))
            return cls(*pack_on(device_of(codes), matrix))

    @property
    def shape(self) -> tuple[int, ...]:
        return self._layout.shape

    @property
    def format(self) -> str:
        """The format is a float type's name, a GGUF type's in lower case, "int4", or a checkpoint's, such as "gptq"."""
        return self._layout.format

    @property
    def nbytes(self) -> int:
        return self._data.nbytes

    @property
    def device(self) -> str:
        return self._data.device

    def __repr__(self) -> str:
        place = "" if self.device == "cpu" else f", device={self.device!r}"
        return f"Weight(shape={self.shape}, format={self.format!r}{place})"

    def __copy__(self) -> Self:
        return type(self)(self._layout, self._data)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Copy it on its own device, whereas a pickle comes back on the host."""
        return type(self)(*shaped(self.shape, *pack_on(device_of(self), unpacked(self))))

    def __getstate__(self) -> dict[str, Any]:
        return pickled.write(unpacked(self), self.shape)

    def __setstate__(self, state: dict[str, Any]) -> None:
        matrix = pickled.read(state)
        self._layout, self._data = shaped(state.get("shape") or matrix.shape, *CPU.pack(matrix))


def pack(weight: Array | Weight) -> Weight:
    """Return the `[N, K]` or `[E, N, K]` array with the same values and type, laid out for its device."""
    if isinstance(weight, Weight):
        return weight
    with prefixed("pack"):
        matrix = _matrix(weight, STORAGE)
        return Weight(*shaped(matrix.shape, *pack_on(device_of(matrix), _all_rows(matrix))))


def quantize(weight: Array | Weight, format: str) -> Weight:
    """Round an `[N, K]` or `[E, N, K]` array to "q8_0" or "q4_0" (ggml's values) or "int4".

    "int4" has codes from -8 to 7 and a float16 scale per 128 columns. A row's last block may be short.
    """
    with prefixed("quantize"):
        name = require.choice("format", format.lower() if isinstance(format, str) else format, tuple(rounding.FORMATS))
        source = weight if isinstance(weight, Weight) else _matrix(weight, FLOATS)
        matrix = values(source) if isinstance(source, Weight) else on_host(source)
        stored = Stored((_all_rows(matrix),), quantizer=rounding.quantizer(name))
        return Weight(*shaped(matrix.shape, *pack_on(device_of(source), stored)))


def dequantize(weight: Weight) -> HostArray:
    """Return the exact values of a Weight, as a float32 NumPy array."""
    if not isinstance(weight, Weight):
        raise TypeError(f"dequantize: weight needs to be a Weight, got {type(weight).__name__}")
    return values(weight).astype(float32, copy=False)


def _matrix(weight: Array, dtypes: Sequence[DType]) -> AnyArray:
    matrix = _filled("weight", weight)
    if matrix.dtype not in dtypes:
        raise TypeError(f"weight needs type {one_of(dtypes)}, got {matrix.dtype}")
    if matrix.ndim not in (2, 3):
        raise ValueError(f"weight needs shape [N, K] or [E, N, K], got {matrix.shape}")
    return matrix


def _all_rows(array: AnyArray) -> Any:
    """Join the rows of a stack into one matrix."""
    return array if array.ndim == 2 else on_host(array).reshape(math.prod(array.shape[:-1]), array.shape[-1])


def _filled(name: str, value: Array) -> AnyArray:
    array = as_array(name, value)
    require_filled(name, array)
    return array


def _values(name: str, array: Array) -> HostArray:
    return on_host(_filled(name, array))


def _bytes(data: Any) -> AnyArray:
    if isinstance(data, bytes | bytearray | memoryview):
        data = np.asarray(memoryview(data))
    array = as_array("data", data)
    if array.dtype not in (np.uint8, np.int8):
        raise TypeError(f"data needs to hold bytes, got {array.dtype}")
    return array
