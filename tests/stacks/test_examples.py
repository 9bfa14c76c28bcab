"""Each example runs, and does what it says."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from llm.families import random_model
from llm.samples import random_llama, save

import wootz as wz

EXAMPLES = Path(__file__).parents[2] / "examples"


def python(*arguments):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, timeout=600, cwd=EXAMPLES)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("script", ["own_decoder.py", "tensor_parallel.py"])
def test_a_decoder_gives_the_tokens_of_transformers(script, tmp_path):
    llama = random_llama()
    expected = llama.generate(torch.tensor([[5, 6, 7]]), max_new_tokens=8, min_new_tokens=8, do_sample=False)[0, 3:]
    assert python(script, save(llama, tmp_path), "5", "6", "7").splitlines()[-1].split() == [
        *map(str, expected.tolist())
    ]


@pytest.mark.slow
def test_experts_on_two_ranks_give_the_tokens_of_one_process(tmp_path):
    folder, ids = save(random_model("mixtral", sliding_window=None), tmp_path), [5, 6, 7]
    model = wz.llm.load(folder, kv_dtype="float32")
    for _ in range(8):
        ids.append(int(model.logits(ids)[-1].argmax()))
    assert python("expert_parallel.py", folder, "5", "6", "7").splitlines()[-1].split() == [*map(str, ids[3:])]


def test_checking_ones_own_kernel():
    assert "2 passed" in python("-m", "pytest", "-p", "no:cacheprovider", "test_own_kernel.py")


def test_a_kernel_on_tiles_is_checked_and_captured():
    lines = python("own_kernel.py").splitlines()
    assert lines[0].startswith("gated_norm on cpu: passed")
    assert lines[-1].strip("[]").split() == ["512.", "-512.", "512.", "512."]


@pytest.mark.slow
def test_a_kernel_on_tiles_on_the_portable_path(monkeypatch):
    monkeypatch.setenv("NUMBA_CPU_NAME", "generic")
    script = "from own_kernel import *; print(wz.testing.check(gated_norm, small=True, dtypes=['float16']), wk.LANES)"
    lines = python("-c", script).splitlines()
    assert (lines[0].split()[3], lines[-1].split()[-1]) == ("passed", "4")


def test_a_partial_backend():
    chosen, other, summary = python("partial_backend.py").splitlines()
    assert (chosen, other, summary.split()[1:]) == ("softcap runs on mine", "silu runs on cpu", ["passed"])


def test_a_context_split_between_processes_gives_the_result_of_one():
    *_, of_out, of_lse = python("split_context.py").split()
    assert max(float(of_out), float(of_lse)) < 1e-5
