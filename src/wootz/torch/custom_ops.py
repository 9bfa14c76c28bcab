"""Registers every op as `torch.ops.wootz.*`, which torch.compile keeps whole. They take neither `out` nor `backend`."""

import functools
import secrets
import weakref
from collections.abc import Callable
from typing import Any

import torch

import wootz as wz
from wootz.core.arrays import torch_type
from wootz.core.errors import prefixed
from wootz.core.op import OPS, Op
from wootz.core.operand import measure, output_shape
from wootz.torch.schemas import Overload, overloads

_LIBRARY = torch.library.Library("wootz", "DEF")
# A graph's arguments cannot hold a Weight, so a patched model passes its number.
WEIGHTS: "weakref.WeakValueDictionary[int, wz.Weight]" = weakref.WeakValueDictionary()
_NUMBERS: "weakref.WeakKeyDictionary[wz.Weight, int]" = weakref.WeakKeyDictionary()


def number_of(weight: wz.Weight) -> int:
    """Returns the number by which a graph names this Weight."""
    # It is random, as a graph may outlive its model and its process, and an address would pass to another Weight.
    number = _NUMBERS.setdefault(weight, secrets.randbits(62))
    WEIGHTS[number] = weight
    return number


def _weight(number: int) -> wz.Weight:
    if (weight := WEIGHTS.get(number)) is None:
        raise ValueError("this graph needs the patched model that it was made from, which is gone")
    return weight


def _call_with_weights(function: Callable[..., Any], places: list[int], *arguments: Any, **options: Any) -> Any:
    given = list(arguments)
    for place in places:
        given[place] = _weight(given[place])
    return function(*given, **options)


def _fake(overload: Overload, *arguments: Any, **keywords: Any) -> Any:
    """Returns the call's results without their values, for the compiler to trace."""
    op = overload.op
    names = (parameter.name for parameter in overload.parameters)
    given = dict(zip(names, arguments, strict=False)) | keywords
    tensors = {name: given[name] for name in op.inputs if isinstance(given.get(name), torch.Tensor)}
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors.values()):
        raise ValueError(f"{op.name}: an input requires grad, and wootz computes none: call under torch.no_grad()")
    shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
    shapes |= {name: _weight(given[name]).shape for name in overload.weights}
    with prefixed(op.name):
        extents = measure(op.reads, shapes)
    options = {name: given.get(name, op.parameters[name].default) for name in op.options}
    first, results = next(iter(tensors.values())), []
    for name in overload.outputs:
        output = op.returns[name]
        if name == "out" and given.get("out_dtype") is not None:
            dtype = given["out_dtype"]
        else:
            dtype = tensors[op.like(name)].dtype if output.dtype is None else torch_type(output.dtype)
        results.append(first.new_empty(output_shape(output, extents, options), dtype=dtype))
    if not results:
        return None
    return results[0] if len(results) == 1 else tuple(results)


def register(op: Op, library: torch.library.Library) -> None:
    for overload in overloads(op):
        function = op.function
        if overload.flag:
            function = functools.partial(function, **{overload.flag: True})
        if overload.weights:
            places = [list(op.parameters).index(name) for name in overload.weights]
            function = functools.partial(_call_with_weights, function, places)
        tags = [torch.Tag.pt2_compliant_tag]
        if "seed" in op.parameters:  # two draws without a seed are not one common subexpression
            tags.append(torch.Tag.nondeterministic_seeded)
        library.define(overload.schema, tags=tags)
        for device in ("CPU", "CUDA"):  # `impl` costs a third of what `custom_op` does for each call
            library.impl(overload.name, function, device)
        torch.library.register_fake(f"{library.ns}::{overload.name}", functools.partial(_fake, overload), lib=library)


for _op in OPS.values():
    register(_op, _LIBRARY)
