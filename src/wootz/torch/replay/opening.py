"""Those of torch's ops that NumPy equals, for the few small ones that open a step: its positions and their angles.

A step's weights have pushed all code out of the caches by then. Each of torch's ops takes about 30 µs to fetch its own,
and NumPy's share most of theirs.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from wootz.core.tensors import borrow
from wootz.torch.proofs import Tensor

Step = Callable[[], object]
_aten = torch.ops.aten
_UFUNCS: dict[Any, Any] = {
    _aten.add.Tensor: np.add,
    _aten.mul.Tensor: np.multiply,
    _aten.neg.default: np.negative,
    _aten.cos.default: np.cos,
    _aten.sin.default: np.sin,
    _aten.exp.default: np.exp,
}
_FLOATS = (torch.float32, torch.float16, torch.bfloat16)


def in_numpy(op: Any, result: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Step | None:
    """Returns a step that fills the op's result anew, or that tells whether it still holds, if NumPy can do that."""
    if op in _UFUNCS and not options and result.dtype in (torch.float32, torch.int64):
        if all(x.dtype == result.dtype for x in arguments if isinstance(x, torch.Tensor)):
            return functools.partial(_UFUNCS[op], *map(_view, arguments), out=_view(result))
    elif op in (_aten._to_copy.default, _aten.copy_.default):
        source = arguments[op is _aten.copy_.default]
        if result.dtype in _FLOATS and source.dtype in (*_FLOATS, torch.int64):
            return functools.partial(np.copyto, _view(result), _view(source), "unsafe")
    elif op is _aten.cat.default and not options:
        parts, axis = arguments[0], arguments[1] if arguments[1:] else 0
        if all((x.dtype, x.ndim) == (result.dtype, result.ndim) for x in parts):
            return functools.partial(np.concatenate, [*map(_view, parts)], axis, _view(result))
    elif op is _aten.equal.default and result and arguments[0].dtype == arguments[1].dtype:
        a, b = map(_view, arguments)
        return lambda: a.tobytes() == b.tobytes()
    return None


def _view(x: Tensor | float) -> Any:
    return borrow("a tensor", x) if isinstance(x, torch.Tensor) else x
