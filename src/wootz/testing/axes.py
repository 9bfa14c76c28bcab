"""Which axes of an op's arguments belong together, so that a call can be cut along one."""

from dataclasses import replace
from typing import Any

import numpy as np

from wootz.core.weight import Packed
from wootz.testing import matrices
from wootz.testing.trial import Trial

_CACHES = dict.fromkeys(("k_cache", "v_cache"), "pages page_size Hkv D")
# Patterns align to the right, as broadcasting does. An argument without one has only batch axes.
_PATTERNS = {
    "argmax": {"logits": "V"},
    "attention": {
        **dict.fromkeys(("q", "out"), "B Tq Hq D"),
        **dict.fromkeys(("k", "v"), "B Tk Hkv D"),
        "kv_lens": "B",
        "mask": "B Hq Tq Tk",
    },
    "embedding": {"table": "N K", "out": "K"},
    "linear": {"x": "K", "weight": "N K", "bias": "N", "out": "N"},
    "paged_attention": {
        **dict.fromkeys(("q", "out"), "T Hq D"),
        **dict.fromkeys(("kv_lens", "q_lens"), "B"),
        **_CACHES,
        "page_table": "B max_pages",
    },
    "rope": {**dict.fromkeys(("x", "out"), "H D"), **dict.fromkeys(("cos", "sin"), "positions pairs")},
    "sample": {"logits": "V", "history": "n"},
    "write_kv": {**dict.fromkeys(("k", "v"), "T Hkv D"), **_CACHES, "slots": "T"},
}
Axis = str | int  # a batch axis is numbered from the right: -1 is the last one


def axes_of(trial: Trial, name: str, ndim: int) -> list[Axis]:
    if name == "weight" and "axis" in trial.op.options:
        return [trial.problem["axis"]]
    named = _PATTERNS.get(trial.op.name, {}).get(name, "").split()
    return [*range(len(named) - ndim, 0), *named[max(0, len(named) - ndim) :]]


def sizes(trial: Trial) -> dict[Axis, int]:
    found: dict[Axis, int] = {}
    for name, value in trial.arguments.items():
        shape = _shape(value)
        for axis, size in zip(axes_of(trial, name, len(shape)), shape, strict=True):
            found[axis] = size if found.get(axis, 1) == 1 else found[axis]
    return found


def cut(trial: Trial, axis: Axis, part: slice) -> Trial:
    """The same call on a part of one axis. It may not be valid."""
    if trial.op.name == "paged_attention" and axis == "B":
        trial = _sliced(trial, "T", tokens_of(trial, part))
    trial = _sliced(trial, axis, part)
    arguments = dict(trial.arguments)
    # Keep lengths and indices within what is left.
    if axis == "Tk" and "kv_lens" in arguments:
        arguments["kv_lens"] = np.clip(arguments["kv_lens"] - part.start, 0, part.stop - part.start)
    for name in {"N": ("ids",), "positions": ("positions",), "V": ("history",)}.get(str(axis), ()):
        if name in arguments:
            ids = arguments[name]
            arguments[name] = np.where(ids < 0, ids, (ids - part.start) % (part.stop - part.start))
    return replace(trial, arguments=arguments)


def batch_axis(trial: Trial) -> Axis | None:
    """An axis along which rows or sequences are independent: the first of the output, if that is one."""
    if "attention" in trial.op.name:
        return "B"
    if "out" not in trial.problem.outputs or (trial.op.name == "sample" and not np.ndim(trial.problem["seed"])):
        return None
    first = next(iter(axes_of(trial, "out", trial.problem.outputs["out"].ndim)), None)
    return first if isinstance(first, int) and first != trial.problem.arguments.get("axis") else None


def tokens_of(trial: Trial, sequences: slice) -> slice:
    """The rows of a paged call's q that belong to these sequences."""
    counts = trial.arguments.get("q_lens", np.ones_like(trial.arguments["kv_lens"]))
    return np.s_[int(counts[: sequences.start].sum()) : int(counts[: sequences.stop].sum())]


def _sliced(trial: Trial, axis: Axis, part: slice) -> Trial:
    arguments, whole = dict(trial.arguments), sizes(trial)[axis]
    for name, value in trial.arguments.items():
        shape = _shape(value)
        axes = axes_of(trial, name, len(shape))
        if axis in axes and shape[position := axes.index(axis)] == whole:
            if isinstance(value, Packed):
                arguments[name] = matrices.cut(value, position, part)
            else:
                arguments[name] = value[(slice(None),) * position + (part,)]
    return replace(trial, arguments=arguments)


def _shape(value: Any) -> tuple[int, ...]:
    return value._layout.shape if isinstance(value, Packed) else value.shape if isinstance(value, np.ndarray) else ()
