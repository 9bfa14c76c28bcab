"""The shelter runs work that must never be left half done: importing a compiler, compiling, and starting workers.

An import or a compile that is cut short leaves Numba and llvmlite broken for the rest of the process. Python raises
KeyboardInterrupt only in the main thread, so the work gets a thread of its own. Ctrl-C ends the wait for it at once,
and the work goes on. One piece of work runs at a time, and a fork or an exit waits for it.
"""

import atexit
import contextlib
import functools
import importlib

# The fork handlers that were registered last run first. Numba logs, so a fork must take our lock before logging's.
import logging  # noqa: F401
import operator
import os
import queue
import sys
import threading
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, TypeVar

Result = TypeVar("Result")

_lock = threading.RLock()
# A compile takes these too, in this order. Other users of Numba take them without ours, and so do LLVM's finalizers.
_COMPILER_LOCKS = {"numba.core.compiler_lock": "global_compiler_lock._lock", "llvmlite.binding.ffi": "lib._lock._lock"}


def run(work: Callable[[], Result]) -> Result:
    """Returns `work()`, or raises what it raises."""
    if any(lock._is_owned() for lock in _locks()):  # another thread would wait for this one for ever
        return _locked(work)
    outcomes: queue.SimpleQueue[tuple[Any, BaseException | None]] = queue.SimpleQueue()

    def report() -> None:
        try:
            outcomes.put((_locked(work), None))
        except BaseException as error:
            outcomes.put((None, error))

    thread = threading.Thread(target=report, name="wootz-shelter", daemon=True)
    try:
        thread.start()
    except RuntimeError:  # the interpreter is shutting down, or the system has no thread to spare
        return _locked(work)
    result, error = outcomes.get()
    thread.join()
    if error is not None:
        raise error
    return result


@functools.cache
def import_module(name: str) -> ModuleType:
    """Imports a module in the shelter."""
    return run(lambda: importlib.import_module(name))


def _locked(work: Callable[[], Result]) -> Result:
    with _lock:
        return work()


def _locks() -> Iterator[Any]:
    """Yields our lock, and then those of the compilers that are loaded by the time they are asked for."""
    yield _lock
    for module, path in _COMPILER_LOCKS.items():
        with contextlib.suppress(KeyError, AttributeError):  # not imported, or not yet in full
            yield operator.attrgetter(path)(sys.modules[module])


def _acquire_all() -> None:
    for lock in _locks():
        lock.acquire()


def _release_all() -> None:
    for lock in _locks():
        if lock._is_owned():
            lock.release()


# A child has only the thread that forked, so a lock that another thread held would never be released there.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_acquire_all, after_in_parent=_release_all, after_in_child=_release_all)
atexit.register(_locked, lambda: None)  # an exit tears LLVM down, which would crash a compile that is still running
