"""Memory grows only as the job does, and what cannot fit is refused before anything is allocated."""

import sys
import tracemalloc

import numpy as np
import pytest
from llm import samples

import wootz as wz
from wootz.core import host, memory

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
PEAK = """
import os, re, numpy as np, wootz as wz
def peak_of(call):
    def read(name):
        return 1024 * int(re.search(name + r":\\s*(\\d+)", open("/proc/self/status").read())[1])
    with open("/proc/self/clear_refs", "w") as file:
        file.write("5")
    before = read("VmRSS")
    call()
    return read("VmHWM") - before
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return samples.save(samples.random_llama(max_position_embeddings=65536), tmp_path_factory.mktemp("llama"))


@on_linux
def test_attention_over_32768_tokens(run_python):
    script = """
q, k, v, out = (np.ones((1, 32768, heads, 64), np.float16) for heads in (2, 1, 1, 2))
v[0, :, 0] = np.arange(32768)[:, None] % 2
wz.attention(q[:, :99], k[:, :99], v[:, :99], causal=True)
print(peak_of(lambda: wz.attention(q, k, v, causal=True, out=out)), out[0, [0, 1, -1], 1, 0].tolist())
"""
    peak, values = run_python(PEAK + script).split(maxsplit=1)
    print(f"{int(peak) / 1e6:.1f} MB")
    assert int(peak) < 200e6
    assert values == "[0.0, 0.5, 0.5]"


@on_linux
@pytest.mark.parametrize(("prompts", "length"), [(1, 5120), (80, 512), (80, 5120)])
def test_ten_times_the_job_takes_only_its_cache_and_ids(run_python, folder, prompts, length):
    script = f"""
model = wz.llm.load({str(folder)!r})
def run(prompts, length):
    generation = model._generation([[first] + [5] * (length - 1) for first in range(prompts)], 3, temperature=0)
    [generation.step() for _ in range(3)]
run(8, 512)
print(peak_of(lambda: run({prompts}, {length})))
"""
    cache = prompts * length * 2 * 2 * 32 * 2  # K and V, layers, channels, bytes
    assert int(run_python(PEAK + script)) < 1.1 * cache + 8e6


@pytest.fixture
def small_machine(monkeypatch):
    monkeypatch.setattr(memory, "usable_memory", lambda: 10e6)


def assert_refused(call, text):
    tracemalloc.start()
    try:
        with pytest.raises(MemoryError, match=text + r".* needs [\d,]+ MiB of memory, and this process may use"):
            call()
        assert tracemalloc.get_traced_memory()[1] < 5e6
    finally:
        tracemalloc.stop()


def test_an_op_that_cannot_fit():
    x = np.broadcast_to(np.float32(1), (2**25, 2**25))
    assert_refused(lambda: wz.silu(x), "silu: the result")
    row = np.broadcast_to(np.float32(1), 2**45)
    wz.sample(row[:8], top_k=2)
    assert_refused(lambda: wz.sample(row, top_k=2), "sample: its working space")


def test_a_request_that_cannot_fit(folder, small_machine):
    model = wz.llm.load(folder)
    sequence = model.sequence()
    assert_refused(lambda: model.generate(["a"] * 8, max_tokens=50_000), "generate: the model with 50,001 tokens")
    assert_refused(lambda: model.logits([5] * 10_000), "logits: the model")
    assert_refused(lambda: sequence.feed([5] * 10_000, all_logits=True), "feed: the model")
    assert sequence.feed([5] * 10_000).shape == (400,)


def test_a_model_that_cannot_fit(folder, monkeypatch):
    monkeypatch.setattr(memory, "usable_memory", lambda: 300e3)
    with pytest.raises(MemoryError, match=f"{folder.name}: the model needs"):
        wz.llm.load(folder, max_context=64)
    assert wz.llm.load(folder, max_context=64, quantize="q4_0").logits([5]).shape == (1, 400)


@pytest.mark.parametrize("file", ["a/memory.max", "memory/memory.limit_in_bytes"])
def test_a_containers_limit_counts(tmp_path, file):
    files = {"proc/self/cgroup": "0::/a/b", "sys/fs/cgroup/a/b/memory.max": "max", f"sys/fs/cgroup/{file}": "1000"}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert host.usable_memory(tmp_path) == 1000
