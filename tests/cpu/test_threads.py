"""The pool: how many threads it has, and that no result depends on them."""

import os
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import wootz as wz
from wootz.core import host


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
import os, numpy as np, wootz as wz
x = np.random.default_rng(0).standard_normal((512, 4096), np.float32)
before = wz.rms_norm(x)
if os.fork() == 0:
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
