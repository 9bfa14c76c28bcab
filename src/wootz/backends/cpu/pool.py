"""Runs programs of launches on native threads, which never touch Python.

A launch's items are dealt out in equal shares, so that each thread streams through adjacent memory. A thread
takes half of what is left of its share at a time, and then of the others'. The caller works too, and waits
only for items, never for threads: a worker that is asleep or descheduled just loses its share.
"""

import ctypes
import functools
import os
import threading
from collections.abc import Callable
from typing import Any

from wootz.backends.cpu.jit import native, routine
from wootz.backends.cpu.simd.control import call, fence, float_mode, pause, set_float_mode
from wootz.backends.cpu.simd.memory import Words, words
from wootz.backends.cpu.threads import MAX_THREADS
from wootz.core import arrays
from wootz.core.dtypes import int64

# A program is this header and then its launches. USED has a bit for each operand that is an array.
USED, TEMP_BYTES, SCRATCH_BYTES, LAUNCHES = range(4)
# A launch. Its kernel is `entry(arguments, first, last, addresses of operands, temps, scratch)`. Negative ITEMS
# are the complement of the place in the temps where an earlier launch has left their number.
SIZE, ENTRY, ITEMS, GRAIN, ARGUMENTS = range(5)
# The pool has a slot of its own and then one per thread, each on cache lines that no other shares.
_SLOT = 16
_BUSY, _PENDING = 0, 8
_FUNCTIONS = _ACQUIRE, _RELEASE, _YIELD, _DROP_GIL, _TAKE_GIL, _NEW_BOOL = range(1, 7)
# A thread's share is `next << 32 | end`, in grains. The words after it are valid for whoever has taken from it.
_SHARE, _LAUNCH, _FRAME, _TEMPS, _SCRATCH, _COUNT, _THREADS, _ASLEEP, _LOCK, _INDEX = range(10)
_SPINS, _YIELDS = 1000, 3000  # about 20 µs, then about a millisecond
_NEIGHBOURS = 8  # the shares that a worker tries to steal from; the caller tries all
# A caller's workspace is this header, with room for an eager call's frame, then temps and each thread's scratch.
POOL_ADDRESS, TEAM, _OPERANDS, HEADER_BYTES = 0, 1, 2, 256
_DATA = arrays.DATA_FIELD // 8


@routine
def _drain(share: Words, own: Words) -> int:
    """Work until `share` is empty, and return the number of grains done."""
    done = 0
    while True:
        state = share.read(_SHARE)
        start, left = state >> 32, (state & 0xFFFFFFFF) - (state >> 32)
        if left <= 0:
            return done
        taken = (left + 1) >> 1
        if share.change(_SHARE, state, state + (taken << 32)):
            launch = words(own[_LAUNCH])
            first, last = start * launch[GRAIN], min((start + taken) * launch[GRAIN], own[_COUNT])
            call(
                launch[ENTRY],
                (launch + ARGUMENTS).address,
                first,
                last,
                own[_FRAME],
                own[_TEMPS],
                own[_SCRATCH],
            )
            done += taken


@routine
def _steal(pool: Words, own: Words, victims: int) -> int:
    done = 0
    for distance in range(1, victims + 1):
        done += _drain(pool + _SLOT * (1 + (own[_INDEX] + distance) % own[_THREADS]), own)
    return done


@routine
def _work(address: int) -> None:
    own = words(address)
    pool = own + -_SLOT * (1 + own[_INDEX])
    set_float_mode(0)  # a thread starts with that of its creator
    idle = 0
    while True:
        done = _drain(own, own)
        if done:
            # The launch cannot end before we report, so what we steal meanwhile belongs to it.
            pool.subtract(_PENDING, done + _steal(pool, own, min(own[_THREADS] - 1, _NEIGHBOURS)))
            idle = 0
        elif idle < _SPINS + _YIELDS:
            _wait(pool, idle)
            idle += 1
        else:
            own.swap(_ASLEEP, 1)
            state = own.read(_SHARE)
            # If work came just now, stay up, unless its caller has seen the flag and will release the lock.
            if state >> 32 >= state & 0xFFFFFFFF or not own.swap(_ASLEEP, 0):
                call(pool[_ACQUIRE], own[_LOCK], 1)
            idle = 0


@routine
def _wait(pool: Words, waited: int) -> None:
    if waited < _SPINS:
        pause()
    else:
        call(pool[_YIELD])


@routine
def _run(workspace: Words, program: Words, frame: int) -> None:
    """`frame` lists the addresses of the operands."""
    pool, threads, temps = words(workspace[POOL_ADDRESS]), workspace[TEAM], workspace.address + HEADER_BYTES
    scratch = temps + program[TEMP_BYTES]
    launch, mode = program + LAUNCHES, float_mode()
    if mode:  # or else a row's bits would depend on the thread that takes it
        set_float_mode(0)
    while launch[SIZE]:
        items = launch[ITEMS] if launch[ITEMS] >= 0 else words(temps + ~launch[ITEMS])[0]
        grains = (items + launch[GRAIN] - 1) // launch[GRAIN]
        team = min(threads, grains)
        if team > 1 and pool.change(_BUSY, 0, 1):
            pool[_PENDING] = grains
            for t in range(team):
                slot = pool + _SLOT * (1 + t)
                slot[_LAUNCH], slot[_FRAME], slot[_TEMPS] = launch.address, frame, temps
                slot[_SCRATCH], slot[_COUNT], slot[_THREADS] = (
                    scratch + t * program[SCRATCH_BYTES],
                    items,
                    team,
                )
                slot.release(_SHARE, (grains * t // team) << 32 | grains * (t + 1) // team)
            _finish(pool, team)
            pool.release(_BUSY, 0)
        elif items:  # too little to share, or another caller has the pool
            call(launch[ENTRY], (launch + ARGUMENTS).address, 0, items, frame, temps, scratch)
        launch += launch[SIZE]
    if mode:
        set_float_mode(mode)


@routine
def _finish(pool: Words, team: int) -> None:
    fence()
    for t in range(1, team):
        slot = pool + _SLOT * (1 + t)
        if slot.read(_ASLEEP) and slot.swap(_ASLEEP, 0):
            call(pool[_RELEASE], slot[_LOCK])
    own = pool + _SLOT
    done, waited = _drain(own, own) + _steal(pool, own, team - 1), 0
    while pool.read(_PENDING) != done:
        _wait(pool, waited)
        waited += 1


@routine
def _data(arrays: int, index: int) -> Words:
    """The memory of a NumPy array among a call's arguments. Looking it up here is far faster than in Python."""
    return words(words(words(arrays)[index])[_DATA])


@routine
def _run_call(module: int, arrays: int, count: int) -> int:
    """Takes a workspace, a program and its operands."""
    workspace, program, slot = _data(arrays, 0), _data(arrays, 1), 0
    while program[USED] >> slot:
        if program[USED] >> slot & 1:
            workspace[_OPERANDS + slot] = _data(arrays, 2 + slot).address
        slot += 1
    pool = words(workspace[POOL_ADDRESS])
    thread = call(pool[_DROP_GIL])
    _run(workspace, program, (workspace + _OPERANDS).address)
    return _back_to_python(pool, thread)


@routine
def _run_steps(module: int, arrays: int, count: int) -> int:
    """Takes a workspace, and the addresses of programs and of their frames in turn, ended by 0."""
    workspace, steps = _data(arrays, 0), _data(arrays, 1)
    pool = words(workspace[POOL_ADDRESS])
    thread = call(pool[_DROP_GIL])
    while steps[0]:
        _run(workspace, words(steps[0]), steps[1])
        steps += 2
    return _back_to_python(pool, thread)


@routine
def _back_to_python(pool: Words, thread: int) -> int:
    call(pool[_TAKE_GIL], thread)
    return call(pool[_NEW_BOOL], thread)  # a function has to return some object


def _builtin(function: Callable[..., Any]) -> Any:
    """As a function of Python's own kind, which is called in a tenth of the time that ctypes takes."""
    address = native.address_of("pool", function.__name__, function, 3)
    definition = (_WORD * 4)(ctypes.addressof(_NAME), address, _FASTCALL, None)  # a PyMethodDef
    ctypes.pythonapi.Py_IncRef(ctypes.py_object((definition, _NAME)))
    new = ctypes.PYFUNCTYPE(ctypes.py_object, _WORD, _WORD, _WORD)(("PyCFunction_NewEx", ctypes.pythonapi))
    return new(definition, None, None)


_WORD, _NAME, _FASTCALL = ctypes.c_void_p, ctypes.create_string_buffer(b"run"), 0x80
run_call = functools.cache(lambda: _builtin(_run_call))
run_steps = functools.cache(lambda: _builtin(_run_steps))


class Pool:
    """Workers start when first wanted and stay; one that is no longer wanted sleeps."""

    def __init__(self) -> None:
        self._slots = arrays.zeros((1 + MAX_THREADS, _SLOT), int64)
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._slots))  # the workers outlive the interpreter
        self.address, self.threads = arrays.address(self._slots), 1
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._slots[: 1 + self.threads] = 0
        self.threads, self._growing = 1, threading.Lock()
        # Python's own locks are portable, and these two calls need no interpreter.
        api, libc = ctypes.pythonapi, ctypes.CDLL(None)
        functions = api.PyThread_acquire_lock, api.PyThread_release_lock, libc.sched_yield
        in_python = api.PyEval_SaveThread, api.PyEval_RestoreThread, api.PyBool_FromLong
        self._slots[0, _FUNCTIONS] = [ctypes.cast(f, _WORD).value for f in (*functions, *in_python)]

    def grow(self, threads: int) -> None:
        new_lock = ctypes.PYFUNCTYPE(_WORD)(("PyThread_allocate_lock", ctypes.pythonapi))
        start = ctypes.PYFUNCTYPE(ctypes.c_long, _WORD, _WORD)(("PyThread_start_new_thread", ctypes.pythonapi))
        with self._growing:
            for index in range(self.threads, threads):
                slot = self._slots[1 + index]
                slot[_LOCK], slot[_INDEX] = new_lock(), index
                ctypes.pythonapi.PyThread_acquire_lock(_WORD(int(slot[_LOCK])), 1)
                # In this order, an interrupt cannot give a slot two workers. The others take a missing one's share.
                work, self.threads = native.address_of("pool", "_work", _work, 1), index + 1
                start(work, arrays.address(slot))


POOL = Pool()
