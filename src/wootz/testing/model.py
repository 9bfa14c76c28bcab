"""Checks each op call of a model's forward pass, on its real weights and activations."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from wootz.core.op import Op, Operands
from wootz.dispatch import calls
from wootz.llm import Model
from wootz.llm.blocks.tensors import Projection
from wootz.testing import runner
from wootz.testing.layouts import Layout
from wootz.testing.report import Result
from wootz.testing.subjects import Subject
from wootz.testing.trial import Trial

PROMPT = "In 1795, wootz steel from southern India (about 1.5% carbon) reached London.\nIts pattern comes from"


class _Failed(Exception):
    """Ends the pass: later layers would only inherit the fault."""


def walk(
    model: Model,
    subjects: Mapping[str, Subject],
    on_start: Callable[[str, str], None],
    on_result: Callable[[str, Result], None],
) -> None:
    """Run the prompt, and put each call of an op in `subjects` to that subject first, until one fails.

    The callbacks get the op's name, and the place of its call in the model or the result.
    """
    owners, layer = _owners(model), "input"

    def intercept(op: Op, arguments: Operands, options: tuple[Any, ...], backend: Any, out_dtype: Any) -> Any:
        nonlocal layer
        # A call without a weight is in the layer of the one before. The embedding may share the head's.
        owned = (owners[id(a)] for a in arguments if id(a) in owners and op.name != "embedding")
        layer, role = next(owned, (layer, ""))
        with calls.intercepted(None):
            if subject := subjects.get(op.name):
                place = f"{layer}, {op.name}" + (f" of {role}" if role else "")
                on_start(op.name, place)
                result = runner.attempt(subject, place, _trial(subject, arguments, options, out_dtype))
                on_result(op.name, result)
                if result.outcome == "failed":
                    raise _Failed
            return calls.run(op, arguments, options, backend, out_dtype)

    ids = model.encode(PROMPT)[: model.max_context]
    try:
        with calls.intercepted(intercept):
            model.logits(ids)
    except _Failed:
        return


def _owners(model: Model) -> dict[int, tuple[str, str]]:
    """Find the layer and the role of each weight, by its identity."""
    weights = model._decoder.weights
    owners: dict[int, tuple[str, str]] = {}
    layers = {f"layer {number}": layer for number, layer in enumerate(weights.layers)}
    for place, by_role in (layers | {"output": weights.outer}).items():
        for role, held in by_role.items():
            parts = held.matrices if isinstance(held, Projection) else [held]
            owners |= {id(part): (place, role) for part in parts}
    return owners


def _trial(subject: Subject, arguments: Operands, options: tuple[Any, ...], out_dtype: Any) -> Trial:
    """Returns the call as a case would state it: without defaults, and with its arrays' own strides."""
    op = subject.op
    named = dict(zip(op.operands, calls.as_operands(op, arguments), strict=True))
    given = {name: value for name, value in named.items() if value is not None}
    defaults = inspect.signature(op.function).parameters
    settings = dict(zip(op.options, options, strict=True))
    given |= {name: value for name, value in settings.items() if value != defaults[name].default}
    if out_dtype is not None:
        given["out_dtype"] = out_dtype
    for name in op.outputs:
        source = next((other for other in op.in_place if named[other] is named[name]), None)
        if name in given and not subject.takes(name):  # then it returns the result instead
            output = given.pop(name)
            if name == "out" and output.dtype != Trial(op, given, {}).problem.outputs[name].dtype:
                given["out_dtype"] = output.dtype
        elif name in given and source:
            given[name] = source
    strided = {name: a for name, a in given.items() if isinstance(a, np.ndarray) and not a.flags.c_contiguous}
    return Trial(op, given, {name: _layout_of(array) for name, array in strided.items()})


def _layout_of(array: Any) -> Layout:
    strides = tuple(stride // array.itemsize for stride in array.strides)
    return Layout("strided", lambda _: strides)
