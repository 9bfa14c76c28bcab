"""A pickled Weight holds built-in types and little-endian bytes, tied to no machine or library."""

from typing import Any

import numpy as np

from wootz.core.arrays import HostArray
from wootz.core.quantized import BASIC_FIELDS, Quantized, Scheme

# Version 2 has further schemes, and 3 stacks. A Weight is written in the first that holds it, for older releases.
VERSION = 3


def write(matrix: HostArray | Quantized, shape: tuple[int, ...]) -> dict[str, Any]:
    return _write_matrix(matrix) | ({"version": 3, "shape": shape} if len(shape) == 3 else {})


def _write_matrix(matrix: HostArray | Quantized) -> dict[str, Any]:
    if not isinstance(matrix, Quantized):
        return {"version": 1, "values": _plain(matrix)}
    planes = [np.packbits(matrix.codes & (1 << bit), axis=1) for bit in range(matrix.scheme.bits)]
    arrays = matrix.arrays() | {"codes": np.stack(planes)}
    scheme = list(matrix.scheme._asdict().items())
    return {
        "version": 1 if matrix.is_basic else 2,
        "scheme": dict(scheme[:BASIC_FIELDS] if matrix.is_basic else scheme),
        "columns": matrix.columns,
        "arrays": {name: _plain(array) for name, array in arrays.items()},
    }


def read(state: dict[str, Any]) -> HostArray | Quantized:
    if state["version"] not in range(1, VERSION + 1):
        raise ValueError(f"this Weight was pickled in format version {state['version']}, by a newer wootz")
    if "values" in state:
        return _array(*state["values"])
    arrays = {name: _array(*plain) for name, plain in state["arrays"].items()}
    planes = arrays["codes"]
    arrays["codes"] = np.unpackbits(planes[0], axis=1)
    for bit in range(1, len(planes)):
        arrays["codes"] |= np.unpackbits(planes[bit], axis=1) << bit
    return Quantized(Scheme(**state["scheme"]), state["columns"], **arrays)


def _plain(array: HostArray) -> tuple[str, tuple[int, ...], bytes]:
    word = np.dtype(f"u{array.itemsize}")
    return (
        array.dtype.name,
        array.shape,
        array.view(word).astype(word.newbyteorder("<"), copy=False).tobytes(),
    )


def _array(name: str, shape: tuple[int, ...], data: bytes) -> HostArray:
    word = np.dtype(f"u{np.dtype(name).itemsize}")
    return np.frombuffer(data, word.newbyteorder("<")).astype(word, copy=False).view(name).reshape(shape)
