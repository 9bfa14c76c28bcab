"""Ctrl-C and `fork` at any point in the CPU backend leave it usable.

The scripts run in processes of their own, so that a failure spoils no other test.
"""

import threading
from pathlib import Path

import pytest
from interrupts import interrupt_each_line

from wootz.backends import shelter

START = f"""
import itertools, os, signal, sys, threading, numpy as np, wootz as wz
from concurrent.futures import ThreadPoolExecutor
sys.path.insert(0, {str(Path(__file__).parents[1])!r})
from interrupts import fork_at_each_line, interrupt_each_line

x, heights = np.arange(2**17, dtype=np.float32).reshape(512, 256), itertools.cycle(range(100, 512))

def work():
    rows = x[: next(heights)]  # a new shape is planned anew
    assert (wz.add(rows, rows) == 2 * rows).all()
    with wz.capture() as graph:
        y = wz.add(rows, rows)
    graph.replay()
    assert (y == 2 * rows).all()
    assert (wz.dequantize(wz.pack(rows)) == rows).all()  # large enough for the arena

def work_with_one_more_thread():
    wz.set_num_threads(wz.get_num_threads() + 1)
    work()

def work_here_and_in_another_thread():
    work()
    with ThreadPoolExecutor(1) as other:
        other.submit(work_with_one_more_thread).result(timeout=120)  # which needs the shelter's lock
"""
STARTING_WORKERS = ["backends.cpu.workspace", "backends.cpu.gateway", "backends.cpu.pool", "backends.shelter.run"]


@pytest.fixture
def run(run_python):
    return lambda script, **variables: run_python(START + script, WOOTZ_NUM_THREADS=2, **variables)


def test_ctrl_c_all_through_a_first_call(run, tmp_path):
    script = """
from wootz.core import cache
imports = {"llvmlite.binding.targets", "wootz.backends.cpu.pool", "wootz.backends.cpu.kernels.elementwise",
           "numba.core.types.scalars", "numba.core.cpu", "numba.typed", "numba.cpython.numbers"}
is_calling, handled, points, interrupts = False, threading.Event(), [], 0

def handler(*_):
    global is_calling
    if is_calling and not handled.is_set():
        is_calling = False
        raise KeyboardInterrupt

def press(point):
    points.append(point)
    handled.clear()
    while not handled.wait(0.02):
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

class Finder:
    def find_spec(self, name, *_):
        if name in imports:
            imports.remove(name)
            press(name)

signal.signal(signal.SIGINT, handler)
sys.meta_path.insert(0, Finder())
with cache.on_compile(lambda name: name in points or press(name)):
    while True:
        try:
            is_calling = True
            y = wz.add(x, x)
            break
        except KeyboardInterrupt:
            interrupts += 1
            handled.set()
print((y == 2 * x).all(), len(imports), interrupts)
"""
    assert run(script, WOOTZ_CACHE_DIR=tmp_path) == "True 0 9"  # seven imports, the kernel, and the pool


def test_an_exit_waits_for_an_abandoned_compile(run_python):
    script = """
import signal, threading, time
from wootz.backends import shelter

def work():
    while not abandoned.wait(0.05):
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
    time.sleep(0.2)
    print("finished", flush=True)

def handler(*_):
    signal.signal(signal.SIGINT, lambda *_: None)
    raise KeyboardInterrupt

abandoned = threading.Event()
signal.signal(signal.SIGINT, handler)
try:
    shelter.run(work)
except KeyboardInterrupt:
    print("interrupted", flush=True)
    abandoned.set()
"""
    assert run_python(script).split() == ["interrupted", "finished"]


def test_the_shelter_gives_back_results_and_errors():
    for _ in interrupt_each_line(lambda: shelter.run(int), within=["backends.shelter"]):
        assert shelter.run(lambda: shelter.run(threading.get_ident)) != threading.get_ident()
    with pytest.raises(ZeroDivisionError):
        shelter.run(lambda: 1 / 0)


def test_ctrl_c_at_each_line_of_a_call_a_replay_and_a_packing(run):
    script = f"""
work()
files = set()
for place in interrupt_each_line(work, within=["backends"], visits=1):
    files.add(os.path.basename(place).split(".")[0])
    work()
for place in interrupt_each_line(work_with_one_more_thread, within={STARTING_WORKERS}, visits=1):
    files.add(os.path.basename(place).split(".")[0])
    work_here_and_in_another_thread()
print(*files)
"""
    assert {"arena", "elementwise", "panels", "pool", "program", "shelter", "workspace"} <= set(run(script).split())


def test_a_fork_at_each_line_that_touches_the_pool_or_the_arena(run):
    script = f"""
work()
within = {[*STARTING_WORKERS, "backends.cpu.arena", "backends.cpu.program.Runner", "backends.cpu.program.Recording"]}
places = fork_at_each_line(work_with_one_more_thread, work_here_and_in_another_thread, within=within)
print(*{{os.path.basename(place).split(".")[0] for place in places}})
"""
    assert {"arena", "pool", "program", "shelter", "workspace"} <= set(run(script).split())


def test_a_child_compiles_whichever_lock_was_held_at_the_fork(run, tmp_path):
    script = """
import time
from llvmlite.binding import ffi
from numba.core.compiler_lock import global_compiler_lock
from wootz.backends import shelter
from wootz.backends.cpu.jit import native, routine

def can_compile(name):
    return native.address_of("trial", name, routine(lambda word: word + 1), 1) != 0

def within(lock):
    def hold(then):
        with lock:
            return then()
    return hold

def linger():
    held.set()
    forking.wait()
    time.sleep(0.1)  # so that a fork that does not wait finds the lock taken

os.dup2(1, 2)  # Python only prints what a fork handler raises
held, forking = threading.Event(), threading.Event()
os.register_at_fork(before=forking.set)
for number, hold in enumerate([shelter.run, within(global_compiler_lock), within(ffi.lib._lock)]):
    assert hold(lambda: can_compile(f"the holder {number}"))
    held.clear(), forking.clear()
    holder = threading.Thread(target=hold, args=[linger])
    holder.start(), held.wait()
    if os.fork() == 0:
        signal.alarm(120)
        os._exit(not can_compile(f"the child {number}"))
    print(os.wait()[1], can_compile(f"the parent {number}"), flush=True)
    holder.join()
"""
    printed = run(script, WOOTZ_CACHE_DIR=tmp_path, PYTHONWARNINGS="ignore::DeprecationWarning")
    assert printed.splitlines() == ["0 True"] * 3
