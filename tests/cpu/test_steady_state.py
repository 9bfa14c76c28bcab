"""A decode step allocates no working space, however many threads there are."""

import pytest

# The two ops whose working space grows with the threads: attention can occupy them all, and `sample` needs the most.
# It runs in a process of its own, because the pool's workers stay.
START = """
import tracemalloc, numpy as np, wootz as wz

def allocated_by(function):
    tracemalloc.start()
    function()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak

def decode_step(batch):
    q, cache = np.ones((batch, 4, 64), np.float32), np.ones((1, 16, 2, 64), np.float16)
    table, lengths = np.zeros((batch, 1), np.int32), np.full(batch, 16, np.int32)
    row = np.zeros(262144, np.float32)
    row[7] = 100
    logits, heads, ids = np.broadcast_to(row, (batch, row.size)), np.empty_like(q), np.empty(batch, np.int32)

    def step():
        wz.paged_attention(q, cache, cache, table, lengths, out=heads)
        wz.sample(logits, seed=1, out=ids)
    return step, lambda: (heads == 1).all() and (ids == 7).all()
"""
SMALL = 64 << 10  # Python's own objects


@pytest.mark.parametrize("batch", [1, 16])
def test_a_step_allocates_nothing_at_any_thread_count(run_python, batch):
    script = f"""
step, is_right = decode_step({batch})
with wz.capture() as graph:
    step()
for threads in (1, 11, 57, 256, 2):
    wz.set_num_threads(threads)
    for run in (graph.replay, step):
        run()
        print(allocated_by(run))
        assert is_right()
"""
    assert max(map(int, run_python(START + script).split())) < SMALL


def test_a_graph_holds_a_huge_workspace_for_as_long_as_it_lives(run_python):
    script = """
x = np.zeros(2**24 + 2**20, np.float16)
with wz.capture() as graph:
    wz.softmax(x, out=x)
tracemalloc.start()
graph.replay()
held = tracemalloc.get_traced_memory()[0]
tracemalloc.reset_peak()
graph.replay()
again = tracemalloc.get_traced_memory()[1] - held
del graph
print(held - 4 * x.size, again, tracemalloc.get_traced_memory()[0])
"""
    assert all(0 <= int(size) < SMALL for size in run_python(START + script).split())
