"""Ctrl-C and `fork` at each line of wootz's own code in turn.

`within` narrows the lines to some packages, modules, classes or functions, named as below `wootz`: for example
`["dispatch", "llm.cache.Cache.take"]`. `visits` is how many runs of one line count, so that a loop stays cheap.
"""

import ast
import collections
import functools
import os
import queue
import signal
import sys
import threading
import traceback
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path


def interrupt_each_line(function, *, within=(), visits=2):
    """Call `function()` again and again, with a KeyboardInterrupt before another of its lines each time.

    Yields "file:line" after each interrupted call, for the caller to check what was left behind. The exception is
    still alive then, as it is at a prompt, so the garbage collector has tidied nothing. The last call runs to its end.
    """
    tried, raised = set(), []

    def interrupt(place, visit):
        if (place, visit) not in tried:
            tried.add((place, visit))
            raised.append(place)
            raise KeyboardInterrupt(place)

    while True:
        raised.clear()
        ignored = []  # Python drops an exception that a finalizer raises
        hook, sys.unraisablehook = sys.unraisablehook, ignored.append
        try:
            try:
                _trace(function, interrupt, within, visits)
            finally:
                sys.unraisablehook = hook
        except KeyboardInterrupt:
            if not raised:  # a real one
                raise
            yield raised[0]
        else:
            if not raised:
                break
            assert ignored, f"the KeyboardInterrupt at {raised[0]} was swallowed"
    assert tried, f"no line ran within {within}"


def fork_at_each_line(function, child, *, within=(), visits=1, timeout=60):
    """Run `function()` once in another thread. Hold it before each line in turn, fork, and run `child()` there.

    Fails if a child raises, crashes or hangs. Returns the places, as "file:line".
    """
    holds, places, is_forking = queue.SimpleQueue(), [], threading.Event()

    def hold(place, _visit):
        if is_forking.is_set():  # the fork of an earlier line still waits for a lock that this thread has
            return
        forking, forked = threading.Event(), threading.Event()
        holds.put((place, forking, forked))
        forking.wait()
        forked.wait(0.5)  # not for ever: a handler of `register_at_fork` may wait for a lock that this thread has

    failure = None
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(_trace, function, hold, within, visits)
        running.add_done_callback(lambda _: holds.put(None))
        for place, forking, forked in iter(holds.get, None):
            places.append(place)
            is_forking.set()
            forking.set()
            process = None if failure else _fork(child, timeout)
            is_forking.clear()
            forked.set()
            if process and (problem := _outcome(process)):
                failure = f"a child that was forked at {place} {problem}"
        running.result()
    assert not failure, failure
    assert places, f"no line ran within {within}"
    return places


def _fork(child, timeout):
    with warnings.catch_warnings(action="ignore"):  # Python and JAX warn of a fork beside threads
        process = os.fork()
    if process:
        return process
    try:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(timeout)
        child()
    except BaseException:
        os.write(2, traceback.format_exc().encode())
        os._exit(1)
    os._exit(0)


def _outcome(process):
    code = os.waitstatus_to_exitcode(os.waitpid(process, 0)[1])
    return {0: None, 1: "raised an error", -signal.SIGALRM: "hung"}.get(code, f"ended with code {code}")


def _trace(function, before_line, within, visits):
    """Call `function()`, and `before_line(place, visit)` before each of the chosen lines that this thread runs."""
    prefixes = tuple(f"wootz.{name}." for name in within) or ("wootz.",)
    counts = collections.Counter()

    def on_call(frame, _event, _argument):
        if not f"{frame.f_globals.get('__name__')}.{frame.f_code.co_qualname}.".startswith(prefixes):
            return None
        file, previous = frame.f_code.co_filename, None

        def on_line(frame, event, _argument):
            nonlocal previous
            if event == "line":
                step, previous = (previous, frame.f_lineno), frame.f_lineno
                if _can_take_a_signal(file, *step):
                    place = f"{file}:{frame.f_lineno}"
                    counts[place] += 1
                    if counts[place] <= visits:
                        before_line(place, counts[place])
            return on_line

        return on_line

    tracer = sys.gettrace()
    sys.settrace(on_call)
    try:
        function()
    finally:
        sys.settrace(tracer)


@functools.cache
def _can_take_a_signal(file, previous, line):
    """Python reports two steps as lines at which it never handles a signal: a `try:`, and the way out of a `with`."""
    for node in _blocks(file):
        if node.lineno <= line < node.body[0].lineno and (
            isinstance(node, ast.Try) or node.body[0].lineno <= (previous or 0) <= node.end_lineno
        ):
            return False
    return True


@functools.cache
def _blocks(file):
    source = Path(file).read_text() if os.path.isfile(file) else ""  # dataclasses generate methods without a file
    return [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Try | ast.With)]
