"""Keeps torch's threads asleep while a patched model runs.

After each of torch's parallel ops, its OpenMP threads spin for milliseconds on the cores that ours need. What a
patched model leaves to torch is light, so it runs on the calling thread alone.
"""

import ctypes
from collections.abc import Callable
from typing import Any

import torch

# Unlike `torch.set_num_threads`, this touches no other thread's setting. A library's symbols include its dependencies'.
_set_threads = getattr(ctypes.CDLL(torch._C.__file__), "omp_set_num_threads", None)


def forward_alone(module: Any, *arguments: Any, **options: Any) -> Any:
    return alone(type(module).forward, module, *arguments, **options)


def generate_alone(model: Any, *arguments: Any, **options: Any) -> Any:
    """Between two steps, `generate` runs parallel ops on the logits."""
    return alone(type(model).generate, model, *arguments, **options)


def alone(function: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
    if torch.jit.is_tracing():  # it cannot see our ops, and would record their results as constants
        raise ValueError("torch.jit.trace cannot follow a patched model: use torch.compile")
    if torch.compiler.is_compiling() or _set_threads is None:
        return function(*arguments, **options)
    before = torch.get_num_threads()
    try:
        _set_threads(1)
        output = function(*arguments, **options)
        _set_threads(before)
    except BaseException:  # unlike a `finally`, this also covers Ctrl-C at the line that restores
        _set_threads(before)
        raise
    return output
