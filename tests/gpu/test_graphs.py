"""Capture and replay on every GPU backend."""

import gc

import numpy as np
import pytest
from gpu.samples import normal, there

import wootz as wz

pytestmark = pytest.mark.usefixtures("device")
equal = np.testing.assert_array_equal


def test_a_replay_reads_device_and_host_arrays_afresh():
    table, ids = there(np.zeros((5, 8), np.float32)), np.array([0, 0])
    with wz.capture() as graph:
        rows = wz.embedding(table, ids)
        result = wz.add(wz.mul(rows, 2.0), wz.embedding(table, ids[::-1]))
    for seed, chosen in enumerate([(1, 4), (3, 2)]):
        wz.copy(values := normal((5, 8), seed=seed), out=table)
        ids[:] = chosen
        graph.replay()
        ids[:] = 0  # the replay may still be queued
        equal(wz.to_numpy(result), 2 * values[[*chosen]] + values[[*chosen[::-1]]])


def test_a_graph_keeps_its_arrays_and_may_cross_to_the_host(device):
    source, weight = normal((2, 8)), there(normal(8, seed=1))
    with wz.capture() as graph:
        x = wz.copy(wz.mul(source, 2.0), out=wz.zeros((2, 8), "float32", device))
        result = wz.add(wz.copy(wz.mul(x, weight), out=np.zeros((2, 8), np.float32)), 1.0)
    del x, weight
    gc.collect()
    wz.synchronize()
    source += 1
    graph.replay()
    equal(result, 2 * source * normal(8, seed=1) + 1)


@pytest.mark.parametrize("is_on_device", [False, True])
def test_replayed_sampling_follows_its_step(device, is_on_device):
    logits, step = there(normal((1, 300))), wz.zeros((), "int64", device if is_on_device else "cpu")
    with wz.capture() as graph:
        seeded, fresh = wz.sample(logits, seed=7, step=step), wz.sample(logits)
    draws = []
    for number in range(12):
        wz.copy(np.array(number), out=step)
        graph.replay()
        draws.append((wz.to_numpy(seeded).item(), wz.to_numpy(fresh).item()))
    assert [draw for draw, _ in draws] == [wz.to_numpy(wz.sample(logits, seed=7, step=n)).item() for n in range(12)]
    assert min(len(set(column)) for column in zip(*draws, strict=True)) > 3
