"""Ctrl-C, forks and asyncio tasks leave dispatch as it was, and wootz leaves the process as it was."""

import asyncio
import contextlib
import itertools
import sys

import numpy as np
import pytest
import torch
from interrupts import fork_at_each_line, interrupt_each_line
from numpy.testing import assert_array_equal

import wootz as wz
from wootz.backends.gpu import GpuBackend
from wootz.dispatch import choice, state

X = np.arange(1, 9, dtype=np.float32)
WITHIN = ["dispatch", "core"]


def backend():
    return wz.explain("silu", X).backend


def is_eager():
    return bool(wz.mul(X, 2.0).any())


def assert_as_before(place=""):
    assert backend() == "cpu", place
    assert_array_equal(wz.to_numpy(wz.mul(X, 2.0)), 2 * X, place)


@pytest.fixture(autouse=True)
def _compiled():
    with wz.capture() as graph:
        wz.mul(X, 2.0)
    graph.replay()
    assert_as_before()


def blocks():
    with wz.use_backend("reference"), wz.capture() as graph:
        backend()
        with wz.use_backend("cpu"):
            wz.mul(X, 2.0)
    return graph


def test_ctrl_c_at_each_line_of_capture_and_use_backend():
    for place in interrupt_each_line(blocks, within=WITHIN, visits=4):
        assert_as_before(place)


@pytest.mark.parametrize("event", ["call", "line"])
def test_ctrl_c_where_no_finally_can_help(event):
    """That is as `__exit__` starts, which is where a signal lands that came during the block's last statement."""
    for count in itertools.count():
        events = itertools.count()

        def interrupt(frame, kind, _, count=count, events=events):
            if frame.f_code is not blocks.__code__ and frame.f_back.f_code is not blocks.__code__:
                return None
            if kind == event and next(events) == count:
                raise KeyboardInterrupt
            return interrupt

        tracer = sys.gettrace()
        sys.settrace(interrupt)
        try:
            blocks()
            break
        except KeyboardInterrupt:
            assert_as_before()
        finally:
            sys.settrace(tracer)
    assert count >= 12


def test_ctrl_c_in_an_inner_block_leaves_the_outer_ones():
    def inner():
        with wz.use_backend("cpu"):
            backend()

    with wz.use_backend("reference"), wz.capture() as graph:
        for place in interrupt_each_line(inner, within=["dispatch.state", "dispatch.choice"]):
            assert (backend(), is_eager()) == ("reference", False), place
        doubled = wz.mul(X, 2.0)
    graph.replay()
    assert_array_equal(doubled, 2 * X)


@pytest.mark.parametrize("convert", [np.array, torch.tensor])
def test_ctrl_c_at_each_line_of_a_call_and_a_replay(convert):
    x = convert(X)
    with wz.capture() as graph:
        doubled = wz.mul(x, 2.0)

    def work():
        state.plans.clear()
        wz.mul(x, 2.0, out=convert(X))
        graph.replay()

    for place in interrupt_each_line(work, within=WITHIN, visits=1):
        doubled[:] = 0
        graph.replay()
        assert doubled.tolist() == wz.mul(x, 2.0, out=convert(X)).tolist() == (2 * X).tolist(), place


@pytest.fixture
def forget_mine():
    def forget():
        choice.BACKENDS.pop("mine", None)
        state.plans.clear()

    yield forget
    forget()


def register():
    wz.register_backend("mine", {"silu": lambda x: -x})


def test_ctrl_c_at_each_line_of_register_backend(forget_mine):
    others = list(choice.BACKENDS)
    for place in interrupt_each_line(register, within=["dispatch"]):
        is_mine = wz.silu(X)[0] < 0
        assert list(choice.BACKENDS) == (["mine", *others] if is_mine else others), place
        forget_mine()
        wz.silu(X)


@pytest.mark.usefixtures("forget_mine")
def test_a_fork_beside_each_line():
    def work():
        state.plans.clear()
        blocks().replay()

    def child():
        assert is_eager()
        work()

    within = ["core.op", "dispatch.choice.register_backend", "dispatch.graph"]
    assert any(
        "op.py" in place for place in fork_at_each_line(lambda: (work(), register()), child, within=within, timeout=20)
    )


def test_a_fork_while_a_gpu_is_opened():
    class Stub(GpuBackend):
        _new_device = _recording = prepare = staticmethod(lambda *_: "a device")
        unavailable = staticmethod(lambda: None)

    def child():
        assert gpu.open(0) == "a device"

    gpu = Stub()
    fork_at_each_line(lambda: gpu.open(0), child, within=["backends.gpu"], timeout=10)


def test_use_backend_and_capture_hold_for_one_task():
    async def within(block, entered, checked):
        with block:
            entered.set()
            await checked.wait()
            return backend(), is_eager()

    async def beside(block):
        entered, checked = asyncio.Event(), asyncio.Event()
        task = asyncio.create_task(within(block, entered, checked))
        await entered.wait()
        outside = backend(), is_eager()
        checked.set()
        return await task, outside

    assert asyncio.run(beside(wz.use_backend("reference"))) == (("reference", True), ("cpu", True))
    assert asyncio.run(beside(wz.capture())) == (("cpu", False), ("cpu", True))


def test_a_task_inherits_the_backend_but_outlives_a_capture():
    async def look():
        return backend(), is_eager()

    async def main():
        with wz.use_backend("reference"), wz.capture():
            assert await asyncio.to_thread(is_eager)
            task = asyncio.create_task(look())
        return await task

    assert asyncio.run(main()) == ("reference", True)


def test_the_other_ways_to_use_a_block():
    decorated = wz.use_backend("reference")(backend)
    assert [decorated(), backend(), decorated()] == ["reference", "cpu", "reference"]
    with contextlib.ExitStack() as stack:
        graph = stack.enter_context(wz.capture())
        assert not is_eager()
    graph.replay()
    first, second = wz.use_backend("reference"), wz.use_backend(["reference", "cpu"])
    first.__enter__()
    second.__enter__()
    first.__exit__(None, None, None)  # out of order, as generators may
    assert backend() == "reference"
    second.__exit__(None, None, None)
    assert_as_before()
    with pytest.raises(RuntimeError, match="only once"), first:
        pass


def test_the_process_is_left_as_it_was(run_python):
    script = """
import gc, logging, os, random, signal, sys, threading, numpy as np

def settings():
    return (
        dict(os.environ), os.getcwd(), os.sched_getaffinity(0) if sys.platform == "linux" else None,
        [signal.getsignal(number) for number in signal.valid_signals()], signal.pthread_sigmask(signal.SIG_BLOCK, []),
        [os.fstat(file).st_ino for file in (1, 2)], sys.stdout, sys.stderr, sys.excepthook, threading.excepthook,
        sys.getrecursionlimit(), sys.getswitchinterval(), gc.isenabled(), [*logging.root.handlers], logging.root.level,
        random.getstate(), np.random.get_state()[1].tolist(), np.geterr(), np.float32(1e-38) / np.float32(16),
    )

before = settings()
import wootz as wz
x = np.ones((512, 512), np.float32)
with wz.capture() as graph:
    wz.mul(x, 2.0)
graph.replay()
wz.sample(x[0], backend="reference")
print([(old, new) for old, new in zip(before, settings()) if old != new])
"""
    assert run_python(script) == "[]"
