"""wootz within a process's life: signals, children, idling, exit and long runs."""

import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from llm import samples

import wootz as wz

TESTS = Path(__file__).parents[1]
START = """
import os, signal, sys, threading, time, numpy as np, wootz as wz
model = wz.llm.load(os.environ["MODEL"])
x = np.random.default_rng(0).standard_normal((256, 1024), np.float32)
def work():
    return wz.rms_norm(x).tobytes(), model.generate("Once upon a time", max_tokens=8, seed=1)
expected = work()
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return samples.save(samples.random_llama(max_position_embeddings=16384), tmp_path_factory.mktemp("llama"))


@pytest.fixture
def run(run_python, folder):
    return lambda script: run_python(START + script, MODEL=folder, WOOTZ_NUM_THREADS=4)


def test_eight_threads_share_ops_and_a_model(folder):
    model, x = wz.llm.load(folder), np.random.default_rng(0).standard_normal((300, 512), np.float32)

    def work(n):
        rows = x[: 50 + n % 16]  # each new shape is planned while others run
        return wz.linear(rows, x).tobytes(), model.generate("Once " * (1 + n % 16), max_tokens=20, seed=n % 16)

    with ThreadPoolExecutor(8) as threads:
        together = list(threads.map(work, range(64)))
    assert together == [work(n) for n in range(64)]


def test_a_fork_while_other_threads_are_in_kernels(run):
    script = """
for _ in range(2):
    threading.Thread(target=lambda: [work() for _ in iter(int, 1)], daemon=True).start()
for _ in range(20):
    if os.fork() == 0:
        signal.alarm(100)
        os._exit(work() != expected)
    print(os.wait()[1], end="", flush=True)
"""
    assert run(script) == "0" * 20


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_multiprocessing_after_use(run, method):
    script = f"""
import multiprocessing
weight = wz.quantize(x, "q4_0")
with multiprocessing.get_context({method!r}).Pool(2) as children:
    print(all((y == wz.linear(x, weight)).all() for y in children.starmap(wz.linear, [(x, weight)] * 4)))
"""
    assert run(script) == "True"


def test_ctrl_c_ends_a_prefill_at_the_next_op_and_spoils_nothing(run):
    script = """
signal.signal(signal.SIGINT, signal.default_int_handler)
ids, sequence, linear, calls = [5, 6, 7] * 2000, model.sequence(), wz.linear, []
sequence.feed(ids[:10])
def interrupting(*arguments, **options):
    calls.append(len(calls) == 30 and os.kill(os.getpid(), signal.SIGINT))
    return linear(*arguments, **options)
wz.linear = interrupting
try:
    sequence.feed(ids[10:])
except KeyboardInterrupt:
    wz.linear, fresh = linear, model.sequence()
    fresh.feed(ids[:10])
    print(len(calls) <= 31, len(sequence), (sequence.feed([9, 8]) == fresh.feed([9, 8])).all(), work() == expected)
"""
    assert run(script) == "True 10 True True"


def test_interrupts_at_any_moment_leave_the_model_usable(run):
    script = """
def interrupt(*_):
    raise KeyboardInterrupt
signal.signal(signal.SIGALRM, interrupt)
for delay in np.random.default_rng(0).uniform(1e-5, 4e-3, 300):
    try:
        signal.setitimer(signal.ITIMER_REAL, delay)
        for _ in range(100):  # an exception within a finalizer is dropped
            work()
    except KeyboardInterrupt:
        pass
    assert work() == expected
print("usable")
"""
    assert run(script) == "usable"


def test_exit_is_clean_while_kernels_run(run):
    script = """
threading.Thread(target=lambda: [wz.linear(x, x) for _ in iter(int, 1)], daemon=True).start()
os.dup2(1, 2)
work()
"""
    assert [run(script) for _ in range(3)] == [""] * 3


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_idle_threads_sleep(run):
    script = """
def switches():
    return [line for task in sorted(os.listdir("/proc/self/task")) if int(task) != os.getpid()
            for line in open(f"/proc/self/task/{task}/status") if "ctxt_switches" in line or "State" in line]
time.sleep(1)
before = switches()
time.sleep(0.5)
print(len(before) >= 9, switches() == before, all("sleeping" in line for line in before if "State" in line))
"""
    assert run(script) == "True True True"


def test_the_callers_floating_point_mode(run_python):
    assert run_python("import cpu.float_modes", PYTHONPATH=TESTS) == "untouched"


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_stays_flat(run):
    script = """
def resident():
    return int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
def ops(start, count):
    for n in range(start, start + count, 20):
        wz.rms_norm(row, eps=1e-9 * n)  # a new plan each time
        for _ in range(19):
            wz.add(row, row)
def generations(start, count):
    for n in range(start, start + count):
        model.generate(["Once " * (1 + n % 150), "upon"], max_tokens=20, seed=n, repetition_penalty=1.1)
row = x[0, :64]
for run, first, more in ((ops, 200_000, 1_000_000), (generations, 300, 200)):
    run(0, first)
    before = resident()
    run(first, more)
    print(resident() - before)
"""
    assert max(map(int, run(script).split())) < 4 << 20
