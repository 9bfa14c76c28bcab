"""Arrays that lie against an unreadable page, so that touching a byte beyond them ends the process."""

import ctypes
import math
import mmap

import numpy as np

from wootz.core.arrays import address
from wootz.core.op import OPS
from wootz.core.weight import Packed
from wootz.testing import axes
from wootz.testing.layouts import DENSE, FAR

_protect = ctypes.CDLL(None).mprotect
_protect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def fenced(values, at_end, layout=DENSE):
    """A copy whose last byte, or else its first, is next to such a page."""
    strides = [step * values.itemsize for step in layout.strides(values.shape)]
    spans = [(size - 1) * step for size, step in zip(values.shape, strides, strict=True)]
    size = sum(map(abs, spans)) + values.itemsize if values.size else 0
    room = math.ceil(size / mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, room + 2 * mmap.PAGESIZE), np.uint8)
    for start in (0, mmap.PAGESIZE + room):
        assert _protect(address(memory) + start, mmap.PAGESIZE, 0) == 0
    first = mmap.PAGESIZE + (room - size) * at_end - sum(span for span in spans if span < 0 < values.size)
    array = np.ndarray(values.shape, values.dtype, memory, first, strides if values.size else None)
    array[...] = values
    return array


def placed(trial, at_end):
    """Its arguments, with every input and output fenced."""
    unset = trial.op.parameters.keys() - trial.arguments.keys()
    absent = {name: spec for name, spec in trial.problem.outputs.items() if name in unset}
    arguments = {**trial.arguments, **{name: np.zeros(spec.shape, spec.dtype) for name, spec in absent.items()}}
    for name, value in arguments.items():
        if isinstance(value, Packed):
            arguments[name] = type(value)(value._layout, fenced(value._data, at_end))
        elif isinstance(value, np.ndarray):
            layout = trial.layouts.get(name, DENSE)
            arguments[name] = fenced(value, at_end, DENSE if layout is FAR else layout)
    return arguments | {name: arguments[source] for name, source in trial.aliases.items()}


def with_every_tail(trials, longest):
    """For each axis and mix of types, the longest trial, cut to each length that leaves it valid."""
    chosen = {}
    for trial in trials:
        types = [getattr(value, "format", getattr(value, "dtype", None)) for value in trial.arguments.values()]
        for axis, size in axes.sizes(trial).items():
            key = axis, *filter(None, map(str, types[:2]))
            if size > chosen.get(key, (1,))[0]:
                chosen[key] = size, trial
    for (axis, *_), (size, trial) in chosen.items():
        for length in range(1, min(size, longest + 1)):
            try:
                cut = axes.cut(trial, axis, np.s_[0:length])
                assert cut.problem
            except ValueError:
                continue
            yield cut


def run_fenced(op, trials, longest):
    """Gives the number of calls."""
    calls = 0
    for trial in (*trials, *with_every_tail(trials, longest)):
        for at_end in (False, True):
            OPS[op].function(**placed(trial, at_end), backend="cpu")
            calls += 1
    return calls
