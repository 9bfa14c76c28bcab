"""The pool: how many threads it has, and that no result depends on them."""

import os
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import wootz as wz
from wootz.backends.cpu import arena, pool, threads, topology
from wootz.core import arrays, host
from wootz.dispatch import calls
from wootz.ops.norm import RMS_NORM


@pytest.fixture(autouse=True)
def restore_count():
    before = wz.get_num_threads()
    yield
    wz.set_num_threads(before)


@pytest.fixture(scope="module")
def work():
    rng = np.random.default_rng(0)
    x, matrix, kv = (rng.standard_normal(shape, np.float32) for shape in [(200, 512), (300, 512), (1, 900, 2, 64)])
    q, weights = x.reshape(1, 200, 8, 64), [matrix, wz.pack(matrix), wz.quantize(matrix, "q4_0")]

    def run():
        results = [wz.linear(rows, weight, activations="int8") for weight in weights for rows in (x, x[0])]
        results += [wz.attention(queries, kv, kv, causal=True) for queries in (q, q[:, :1])]
        results += [wz.rms_norm(x), wz.silu(x), wz.softmax(x), wz.sample(x, top_p=0.9, seed=1)]
        return [result.tobytes() for result in results]

    return run


def test_the_thread_count_changes_no_bit(work):
    wz.set_num_threads(1)
    alone = work()
    for count in (2, 3, 16, 2):
        wz.set_num_threads(count)
        assert wz.get_num_threads() == count
        assert work() == alone
        time.sleep(0.05)  # so that the workers must be woken
        assert work() == alone


def test_many_callers_at_once(work):
    wz.set_num_threads(3)
    expected = work()
    with ThreadPoolExecutor(8) as callers:
        assert all(result == expected for result in callers.map(lambda _: work(), range(40)))


def test_each_item_of_a_launch_runs_exactly_once():
    wz.set_num_threads(5)
    counters = np.zeros((37, 1024), np.float32)
    with wz.capture() as graph:
        for rows in range(1, 38):
            wz.add(counters[:rows], 1.0, out=counters[:rows])
    for _ in range(500):
        graph.replay()
    assert (counters == 500 * np.arange(37, 0, -1)[:, None]).all()


@pytest.mark.parametrize(("rows", "team"), [(1, 1), (3, 1), (4, 4), (64, 16), (1024, 64)])
def test_a_launchs_team_grows_as_the_root_of_its_work(rows, team):
    x = np.zeros((rows, 2048), np.float32)
    plan, *_ = calls.bind(RMS_NORM, (x, None, None), (1e-6, -1, 0.0, None), "cpu", None, ())
    assert plan.run.code[pool.LAUNCHES + pool.TEAM] == plan.run.needs.most_threads == team


def test_sleepers_beyond_the_callers_own_children_are_woken():
    wz.set_num_threads(20)
    x, asleep = np.zeros((4096, 4096), np.float32), pool.POOL._slots[2:21, pool._ASLEEP]
    wz.add(x, 1.0, out=x)
    deadline = time.monotonic() + 60
    while not asleep.all() and time.monotonic() < deadline:
        time.sleep(0.01)
    reports = pool.POOL._slots[10:21, pool._DONE]
    assert asleep.all()
    before, added = reports.copy(), 1
    while (reports == before).all() and time.monotonic() < deadline:
        wz.add(x, 1.0, out=x)
        added += 1
    assert (reports != before).any()
    assert (x == added).all()


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Describes cores of two threads each, half of them on each of two nodes, and allows the first `usable` threads."""

    def describe(cores, usable):
        for cpu in range(2 * cores):
            (folder := tmp_path / f"cpu/cpu{cpu}/topology").mkdir(parents=True)
            (folder / "thread_siblings_list").write_text(f"{cpu % cores},{cpu % cores + cores}\n")
            (folder.parent / f"node{cpu % cores * 2 // cores}").mkdir()
        monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(usable)), raising=False)
        return tmp_path

    return describe


@pytest.mark.parametrize(
    ("cores", "usable", "quota", "count", "nodes"),
    [(4, 8, 8, 8, {0, 1}), (16, 32, 32, 16, {0, 1}), (16, 32, 3, 3, {0, 1}), (32, 12, 12, 12, {0})],
)
def test_a_large_machine_gets_a_thread_a_core(machine, monkeypatch, cores, usable, quota, count, nodes):
    system = machine(cores, usable)
    monkeypatch.setattr(topology.physical_cores, "__defaults__", (system,))
    monkeypatch.setattr(threads, "usable_cores", lambda: quota)
    assert (threads._default(), topology.memory_nodes(system)) == (count, nodes)
    assert (topology.physical_cores(system / "absent"), topology.memory_nodes(system / "absent")) == (None, set())


@pytest.mark.skipif(not os.path.exists("/proc/self/numa_maps"), reason="needs Linux with NUMA")
def test_weights_are_interleaved_on_several_nodes(monkeypatch):
    if topology._system_call(topology._SYSTEM_CALLS[os.uname().machine][1], 0, 0, 0, 0, 0):
        pytest.skip("this container refuses memory policies")
    nodes = topology.memory_nodes() | {63}  # the system drops a node that it does not have
    monkeypatch.setattr(topology, "memory_nodes", lambda: nodes)
    memory = arena.allocate(32 << 20)
    assert f"{arrays.address(memory):x} interleave:" in Path("/proc/self/numa_maps").read_text()


def test_one_huge_row_takes_one_threads_scratch_and_only_for_the_call():
    wz.set_num_threads(16)
    x = np.zeros(2**24 + 2**20, np.float16)
    wz.softmax(x[:8])
    tracemalloc.start()
    assert wz.softmax(x, out=x).max() == np.float16(1 / x.size)
    kept, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert 100 * kept < 4 * x.size < peak < 5 * x.size


def test_a_forked_child_has_a_pool_of_its_own(run_python):
    script = """
import os, signal, numpy as np, wootz as wz
x = np.random.default_rng(0).standard_normal((512, 4096), np.float32)
before = wz.rms_norm(x)
if os.fork() == 0:
    signal.alarm(120)
    os._exit(0 if (wz.rms_norm(x) == before).all() else 1)
print(os.wait()[1], (wz.rms_norm(x) == before).all())
"""
    assert run_python(script, WOOTZ_NUM_THREADS=4) == "0 True"


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 64),
        ({"sys/fs/cgroup/cpu.max": "200000 100000"}, 2),
        ({"sys/fs/cgroup/cpu.max": "max 100000"}, 64),
        ({"sys/fs/cgroup/cpu.max": "50000 100000"}, 1),
        ({"proc/self/cgroup": "0::/a/b", "sys/fs/cgroup/a/cpu.max": "300000 100000"}, 3),
        ({"sys/fs/cgroup/cpu/cpu.cfs_quota_us": "400000", "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000"}, 4),
        ({"sys/fs/cgroup/cpu/cpu.cfs_quota_us": "-1", "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000"}, 64),
    ],
)
def test_the_default_count_keeps_to_a_containers_quota(tmp_path, monkeypatch, files, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(64)), raising=False)
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert host.usable_cores(tmp_path) == expected


@pytest.mark.parametrize(("count", "error"), [(0, ValueError), (10**6, ValueError), (2.0, TypeError)])
def test_bad_counts(count, error):
    with pytest.raises(error, match="set_num_threads: n needs"):
        wz.set_num_threads(count)
