"""These are the two native functions through which Python hands programs to the pool.

They are built-in functions like those of a C extension, which Python calls in a tenth of the time that ctypes takes.
Both take NumPy arrays, of which the first is a workspace's header, and release the GIL while they work.
"""

import ctypes
import functools
from collections.abc import Callable

from wootz.backends.cpu import pool
from wootz.backends.cpu.jit import native, routine
from wootz.backends.cpu.simd.control import call
from wootz.backends.cpu.simd.memory import Words, words
from wootz.core import arrays
from wootz.core.arrays import HostArray

# The words of a workspace's header. An eager call lists its operands' addresses from _FRAME on.
_POOL, _TEAM, _DROP_GIL, _TAKE_GIL, _NEW_BOOL, _FRAME = range(6)
HEADER_BYTES = 256

_DATA = arrays.DATA_FIELD // 8  # the word of a NumPy array's object that points to its memory
_WORD, _NAME, _FASTCALL = ctypes.c_void_p, ctypes.create_string_buffer(b"run"), 0x80


def write_header(header: HostArray, team: int) -> None:
    """Fills in the header of a workspace for `team` threads."""
    api = ctypes.pythonapi
    functions = api.PyEval_SaveThread, api.PyEval_RestoreThread, api.PyBool_FromLong
    header[[_POOL, _TEAM]] = pool.POOL.address, team
    header[[_DROP_GIL, _TAKE_GIL, _NEW_BOOL]] = [pool.address_of_function(function) for function in functions]


@functools.cache
def run_call() -> Callable[..., object]:
    """Returns the function `(header, program, *operands)`, which runs one program."""
    return _as_builtin(_run_call)


@functools.cache
def run_steps() -> Callable[..., object]:
    """Returns the function `(header, steps)`. `steps` has addresses of programs and frames in turn, and then a 0."""
    return _as_builtin(_run_steps)


@routine
def _run_call(module: int, arguments: int, count: int) -> int:
    header, program, slot = _memory_of(arguments, 0), _memory_of(arguments, 1), 0
    while program[pool.USED] >> slot:
        if program[pool.USED] >> slot & 1:
            header[_FRAME + slot] = _memory_of(arguments, 2 + slot).address
        slot += 1
    thread = call(header[_DROP_GIL])
    _run(header, program, (header + _FRAME).address)
    return _back_to_python(header, thread)


@routine
def _run_steps(module: int, arguments: int, count: int) -> int:
    header, steps = _memory_of(arguments, 0), _memory_of(arguments, 1)
    thread = call(header[_DROP_GIL])
    while steps[0]:
        _run(header, words(steps[0]), steps[1])
        steps += 2
    return _back_to_python(header, thread)


@routine
def _memory_of(arguments: int, index: int) -> Words:
    """Finds the memory of a NumPy array among a call's arguments, far faster than Python could."""
    return words(words(words(arguments)[index])[_DATA])


@routine
def _run(header: Words, program: Words, frame: int) -> None:
    pool.run(words(header[_POOL]), header[_TEAM], program, frame, header.address + HEADER_BYTES)


@routine
def _back_to_python(header: Words, thread: int) -> int:
    call(header[_TAKE_GIL], thread)
    return call(header[_NEW_BOOL], thread)  # a function has to return some object


def _as_builtin(function: Callable[..., int]) -> Callable[..., object]:
    address = native.address_of("pool", function.__name__, function, 3)
    definition = (_WORD * 4)(ctypes.addressof(_NAME), address, _FASTCALL, None)  # a PyMethodDef
    ctypes.pythonapi.Py_IncRef(ctypes.py_object((definition, _NAME)))
    new = ctypes.PYFUNCTYPE(ctypes.py_object, _WORD, _WORD, _WORD)(("PyCFunction_NewEx", ctypes.pythonapi))
    return new(definition, None, None)
