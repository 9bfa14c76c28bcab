"""Valid calls, spoiled at random and placed against unreadable pages: each gives the right answer or a clear error."""

import collections
import inspect
import os
import warnings

import numpy as np
import pytest
from cpu import fences
from cpu.sample import valid_trials

import wootz as wz
from wootz.core.dtypes import int64
from wootz.core.op import OPS
from wootz.testing.layouts import FOR_OUTPUTS

WITH_INDICES = sorted(name for name, op in OPS.items() if int64 in op.literals.values())
TYPES = [
    "float32",
    "float16",
    "bfloat16",
    "float64",
    "int32",
    "int64",
    "uint32",
    "int8",
    "bool",
    "complex64",
    ">f4",
    "O",
]
INDICES = [-1, -2, 0, 1, 63, 64, 1000, 2**31 - 1, -(2**31), 2**32, 2**32 + 1, 2**63 - 1, -(2**63)]
NUMBERS = [0.0, -0.0, -1.0, 0.5, 1.0, 2.5, 1e-50, 1e300, np.inf, -np.inf, np.nan]
OTHERS = [None, True, False, "", "none", "int8", "float16", np.float32, [], [0], [[0], [1, 2]], {}, 1j, 2**64, ...]


def pick(rng, values):
    return values[rng.integers(len(values))]


def reshaped(rng, x, _):
    shape, place = list(x.shape), rng.integers(x.ndim + 1)
    size = pick(rng, [0, 1, 2, 3, *(max(0, size + change) for size in shape[place : place + 1] for change in (-1, 1))])
    shape[place : place + rng.integers(2)] = [size] * rng.integers(2)
    return fences.fenced(np.resize(x, shape), rng.integers(2))


def retyped(rng, x, _):
    to = np.dtype(pick(rng, TYPES))
    return x.astype(to) if to.hasobject else fences.fenced(x.astype(to), rng.integers(2))


def restrided(rng, x, _):
    return fences.fenced(x, rng.integers(2), pick(rng, FOR_OUTPUTS))


def repeating(rng, x, _):
    return np.lib.stride_tricks.as_strided(x, strides=[step * rng.integers(2) for step in x.strides])


def read_only(rng, x, _):
    return np.broadcast_to(x, x.shape)


def overlapping(rng, x, others):
    other = pick(rng, others)
    if other.size < x.size or not other.flags.c_contiguous or rng.integers(2):
        return other[::-1] if other.ndim and rng.integers(2) else other
    return other.reshape(-1)[rng.integers(other.size - x.size + 1) :][: x.size].reshape(x.shape)


def with_a_wild_index(rng, x, _):
    if x.size and x.dtype.kind == "i":
        x = fences.fenced(x, rng.integers(2))
        x.flat[rng.integers(x.size)] = np.int64(pick(rng, INDICES)).astype(x.dtype)
    return x


def as_a_list(rng, x, _):
    return x.tolist()


OF_ARRAYS = [reshaped, reshaped, retyped, restrided, repeating, read_only, overlapping, with_a_wild_index, as_a_list]


def spoil(rng, op, arguments):
    arrays = {name: x for name, x in arguments.items() if isinstance(x, np.ndarray) and not x.dtype.hasobject}
    indices = [name for name, x in arrays.items() if x.dtype.kind == "i"]
    if indices and rng.random() < 0.15:
        name = pick(rng, indices)
        arguments[name] = with_a_wild_index(rng, arrays[name], None)
    elif arrays and rng.random() < 0.65:
        name = pick(rng, list(arrays))
        arguments[name] = pick(rng, OF_ARRAYS)(rng, arrays[name], list(arrays.values()))
    else:
        name = pick(rng, [name for name in inspect.signature(op.function).parameters if name != "backend"])
        arguments[name] = pick(rng, pick(rng, [INDICES, NUMBERS, OTHERS]))


def outcome(op, arguments):
    before = {name: x.copy() if isinstance(x, np.ndarray) else x for name, x in arguments.items()}
    written = [x for name in op.outputs + op.updates if (x := arguments.get(name)) is not None]
    try:
        result = op.function(**arguments, backend="cpu")
    except (ValueError, TypeError, wz.UnsupportedError) as error:
        result, written = error, []
    for name, x in arguments.items():
        if isinstance(x, np.ndarray) and not any(np.may_share_memory(x, out) for out in written):
            assert x.tobytes() == before[name].tobytes(), f"{name} was changed"
    if isinstance(result, Exception):
        assert str(result).startswith(f"{op.name}: "), result
        assert any(word in str(result) for word in ("need", "float64")), result
        return "refused"
    wz.testing.assert_matches(op.name, written if op.updates else result, **before)
    return "answered"


def make_wrong_calls(name, calls):
    op, seen = OPS[name], collections.Counter()
    trials = [t for t in valid_trials(name) if sum(np.size(x) for x in t.arguments.values()) < 20_000]
    for number in range(calls):
        rng = np.random.default_rng(number)
        arguments = fences.placed(pick(rng, trials), rng.integers(2))
        with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore", category=np.exceptions.ComplexWarning):
            for _ in range(pick(rng, [1, 1, 2, 3])):
                spoil(rng, op, arguments)
            try:
                seen[outcome(op, arguments)] += 1
            except Exception as error:
                shown = {
                    name: (x.dtype, x.shape, x.strides) if hasattr(x, "strides") else x for name, x in arguments.items()
                }
                error.add_note(f"call {number}: {shown!r:.1000}")
                raise
    assert min(seen["refused"], seen["answered"]) > calls // 10


def replay_with_wrong_indices(name, each):
    rng, replays = np.random.default_rng(0), 0
    for trial in valid_trials(name):
        arguments = fences.placed(trial, rng.integers(2))
        indices = [
            x for key, x in arguments.items() if key != "out" and np.size(x) and getattr(x, "dtype", "") in ("i4", "i8")
        ]
        with wz.capture() as graph:
            OPS[name].function(**arguments)
        for _ in range(each if indices else 0):
            x = pick(rng, indices)
            saved = x.copy()
            x.flat[rng.integers(x.size, size=2)] = np.int64(pick(rng, INDICES)).astype(x.dtype)
            graph.replay()
            x[...], replays = saved, replays + 1
    assert replays > 50


@pytest.mark.parametrize("name", sorted(OPS))
def test_the_right_answer_or_a_clear_error(name):
    make_wrong_calls(name, 300)


@pytest.mark.parametrize("name", WITH_INDICES)
def test_a_replay_stays_in_bounds_whatever_its_indices_become(name):
    replay_with_wrong_indices(name, each=6)


@pytest.mark.soak
@pytest.mark.parametrize("name", sorted(OPS))
def test_many_more_calls_and_replays(name):
    make_wrong_calls(name, 5000)
    if name in WITH_INDICES:
        replay_with_wrong_indices(name, each=100)


@pytest.mark.parametrize("at_end", [False, True])
def test_a_fence_stops_a_kernel_that_strays_by_one_element(run_python, at_end):
    script = f"""
import os, signal, numpy as np, wootz as wz
from cpu.fences import fenced
from wootz.core.arrays import address
import ctypes
x = fenced(np.ones(7, np.float16), {at_end})
longer = np.frombuffer((ctypes.c_byte * 16).from_address(address(x) - 2 * {not at_end}), np.float16)
wz.copy(np.ones(8, np.float16))
if os.fork() == 0:
    signal.alarm(120)
    wz.copy(longer), os._exit(0)
print(os.WTERMSIG(os.wait()[1]) in (signal.SIGSEGV, signal.SIGBUS))
"""
    assert run_python(script, PYTHONPATH=os.path.dirname(os.path.dirname(__file__))) == "True"
