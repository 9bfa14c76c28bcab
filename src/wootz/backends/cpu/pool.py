"""The pool runs a program's launches on native threads, which never touch Python.

A launch's items are dealt out in equal shares, so that each thread streams through adjacent memory. A thread
takes half of what is left of its share at a time, and then of the others'. The caller works too, and waits
only for items, never for threads: a worker that is asleep or descheduled just loses its share.

Threads cost a launch a few cache misses each, so a small launch gets only some of them. No two workers write to one
word unless they steal, and sleepers are woken along a tree.
"""

import ctypes
import os

from wootz.backends import shelter
from wootz.backends.cpu.jit import native, routine
from wootz.backends.cpu.simd.control import call, fence, float_mode, pause, set_float_mode
from wootz.backends.cpu.simd.memory import Words, words
from wootz.backends.cpu.threads import MAX_THREADS
from wootz.core import arrays
from wootz.core.dtypes import int64

# A program is an array of 64-bit words: a header, its launches, and a 0.
#
#     header   USED  TEMP_BYTES  SCRATCH_BYTES
#     launch   SIZE  ENTRY  ITEMS  TEAM  GRAIN  ARGUMENTS...
#
# USED has a bit for each operand that is an array. SIZE counts the launch's words. ENTRY is the address of
# `kernel(arguments, first, last, frame, temps, scratch)`. A negative ITEMS is `~offset` of the temp in which an
# earlier launch has left the number. At most TEAM threads share them, and take GRAIN items at least.
USED, TEMP_BYTES, SCRATCH_BYTES, LAUNCHES = range(4)
SIZE, ENTRY, ITEMS, TEAM, GRAIN, ARGUMENTS = range(6)

# The pool's memory is a slot for the pool and then one for each thread, on cache lines that no other slot shares.
_SLOT = 16  # words
# The pool's slot says whether a caller has the pool, apart from the words that waiting workers read.
_BUSY = 8
_C_FUNCTIONS = _ACQUIRE, _RELEASE, _YIELD = range(1, 4)
# A thread's share is `next << 32 | end`, in grains. The words after it are valid for whoever has taken from it.
_SHARE, _LAUNCH, _FRAME, _TEMPS, _SCRATCH, _COUNT, _THREADS, _ASLEEP, _LOCK, _INDEX = range(10)
_DONE = 10  # the grains that a worker has reported, in all launches so far

_SPINS, _YIELDS = 1000, 3000  # about 20 µs, then about a millisecond
_NEIGHBOURS = 8  # the shares that a worker tries to steal from; the caller tries all
_CHILDREN = 8  # the sleepers that one thread wakes, at a system call each
_WORD = ctypes.c_void_p


@routine
def run(pool: Words, threads: int, program: Words, frame: int, temps: int) -> None:
    """Runs a program's launches in order. `frame` lists the operands' addresses, and scratch follows the `temps`."""
    scratch = temps + program[TEMP_BYTES]
    launch, mode = program + LAUNCHES, float_mode()
    if mode:  # or else a row's bits would depend on the thread that takes it
        set_float_mode(0)
    while launch[SIZE]:
        items = launch[ITEMS] if launch[ITEMS] >= 0 else words(temps + ~launch[ITEMS])[0]
        grains = (items + launch[GRAIN] - 1) // launch[GRAIN]
        team = min(threads, grains, launch[TEAM])
        if team > 1 and pool.compare_and_swap(_BUSY, 0, 1):
            goal = _reported(pool, team) + grains
            for t in range(team - 1, -1, -1):  # so that whoever finds a share can wake others to theirs
                slot = pool + _SLOT * (1 + t)
                slot[_LAUNCH], slot[_FRAME], slot[_TEMPS] = launch.address, frame, temps
                slot[_SCRATCH] = scratch + t * program[SCRATCH_BYTES]
                slot[_COUNT], slot[_THREADS] = items, team
                slot.release(_SHARE, (grains * t // team) << 32 | grains * (t + 1) // team)
            _join_in(pool, team, goal)
            pool.release(_BUSY, 0)
        elif items:  # too little to share, or another caller has the pool
            call(launch[ENTRY], (launch + ARGUMENTS).address, 0, items, frame, temps, scratch)
        launch += launch[SIZE]
    if mode:
        set_float_mode(mode)


@routine
def _join_in(pool: Words, team: int, goal: int) -> None:
    """Wakes the first workers, does the caller's own share, and waits until the grains done reach `goal`."""
    own = pool + _SLOT
    fence()
    _wake_children(pool, own)
    done, waited = _drain(own, own) + _steal(pool, own, team - 1), 0
    while _reported(pool, team) + done != goal:
        _wait(pool, waited)
        waited += 1


@routine
def _reported(pool: Words, team: int) -> int:
    """Sums the workers' counts. These reads overlap, whereas updates of one shared count would queue."""
    grains = 0
    for t in range(1, team):
        grains += (pool + _SLOT * (1 + t)).read(_DONE)
    return grains


@routine
def _wake_children(pool: Words, own: Words) -> None:
    """Wakes this thread's part of the team. One that is missed only loses its share, and is woken the next time."""
    first = own[_INDEX] * _CHILDREN + 1
    for t in range(first, min(first + _CHILDREN, own.read(_THREADS))):
        slot = pool + _SLOT * (1 + t)
        if slot.read(_ASLEEP) and slot.swap(_ASLEEP, 0):
            call(pool[_RELEASE], slot[_LOCK])


@routine
def _work(address: int) -> None:
    """A worker runs this for ever, on the slot at `address`."""
    own = words(address)
    pool = own + -_SLOT * (1 + own[_INDEX])
    set_float_mode(0)  # a thread starts with that of its creator
    idle = 0
    while True:
        if _has_work(own):
            _wake_children(pool, own)
            done = _drain(own, own)
            if done:
                # The launch cannot end before we report, so what we steal meanwhile belongs to it.
                done += _steal(pool, own, min(own[_THREADS] - 1, _NEIGHBOURS))
                own.release(_DONE, own[_DONE] + done)
            idle = 0
        elif idle < _SPINS + _YIELDS:
            _wait(pool, idle)
            idle += 1
        else:
            own.swap(_ASLEEP, 1)
            # If work came just now, stay up, unless a waker has seen the flag and will release the lock.
            if not _has_work(own) or not own.swap(_ASLEEP, 0):
                call(pool[_ACQUIRE], own[_LOCK], 1)
                _wake_children(pool, own)  # even if our share has been stolen meanwhile
            idle = 0


@routine
def _has_work(slot: Words) -> bool:
    state = slot.read(_SHARE)
    return state >> 32 < state & 0xFFFFFFFF


@routine
def _drain(share: Words, own: Words) -> int:
    """Works until `share` is empty, and returns the number of grains done."""
    done = 0
    while True:
        state = share.read(_SHARE)
        start, left = state >> 32, (state & 0xFFFFFFFF) - (state >> 32)
        if left <= 0:
            return done
        taken = (left + 1) >> 1
        if share.compare_and_swap(_SHARE, state, state + (taken << 32)):
            launch = words(own[_LAUNCH])
            first, last = start * launch[GRAIN], min((start + taken) * launch[GRAIN], own[_COUNT])
            call(launch[ENTRY], (launch + ARGUMENTS).address, first, last, own[_FRAME], own[_TEMPS], own[_SCRATCH])
            done += taken


@routine
def _steal(pool: Words, own: Words, victims: int) -> int:
    """Drains the shares of the next `victims` threads, and returns the number of grains done."""
    done = 0
    for distance in range(1, victims + 1):
        done += _drain(pool + _SLOT * (1 + (own[_INDEX] + distance) % own[_THREADS]), own)
    return done


@routine
def _wait(pool: Words, waited: int) -> None:
    if waited < _SPINS:
        pause()
    else:
        call(pool[_YIELD])


def address_of_function(function: object) -> int | None:
    """Returns the address of a C function that ctypes has found."""
    return ctypes.cast(function, _WORD).value  # type: ignore[arg-type]


class Pool:
    """Workers start when first wanted and stay; one that is no longer wanted sleeps."""

    def __init__(self) -> None:
        self._slots = arrays.zeros((1 + MAX_THREADS, _SLOT), int64)
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._slots))  # the workers outlive the interpreter
        self.address = arrays.address(self._slots)
        self.threads = 1  # the caller counts as one
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._slots[: 1 + self.threads] = 0
        self.threads = 1
        # Python's own locks are portable, and these two calls need no interpreter.
        api, libc = ctypes.pythonapi, ctypes.CDLL(None)
        functions = api.PyThread_acquire_lock, api.PyThread_release_lock, libc.sched_yield
        self._slots[0, _C_FUNCTIONS] = [address_of_function(function) for function in functions]

    def grow(self, threads: int) -> None:
        """Starts workers until the pool has so many threads."""
        if threads > self.threads:
            shelter.run(lambda: self._start_workers(threads))

    def _start_workers(self, threads: int) -> None:
        new_lock = ctypes.PYFUNCTYPE(_WORD)(("PyThread_allocate_lock", ctypes.pythonapi))
        start = ctypes.PYFUNCTYPE(ctypes.c_long, _WORD, _WORD)(("PyThread_start_new_thread", ctypes.pythonapi))
        work = native.address_of("pool", "_work", _work, 1)
        for index in range(self.threads, threads):
            slot = self._slots[1 + index]
            slot[_LOCK], slot[_INDEX] = new_lock(), index
            ctypes.pythonapi.PyThread_acquire_lock(_WORD(int(slot[_LOCK])), 1)
            self.threads = index + 1
            start(work, arrays.address(slot))  # if the system refuses, the others take this one's share


POOL = Pool()
