"""A real model on WebGPU, against the same one on the CPU."""

import pytest
from llm.samples import SMOL, mean_kl
from sharing import gguf_file

import wootz as wz

pytestmark = pytest.mark.usefixtures("webgpu")
CHAT = [{"role": "user", "content": "Explain in three sentences why steel is stronger than iron."}]


def test_16_greedy_tokens_are_those_of_the_cpu():
    def tokens(device):
        model = wz.llm.load(SMOL, device=device)
        generation = model._generation([model.encode(CHAT)], 16, temperature=0)
        return [generation.step() for _ in range(16)]

    assert tokens("webgpu") == tokens("cpu")


def test_a_q4_0_file():
    file = gguf_file(SMOL, "Q4_0")
    model = wz.llm.load(file, device="webgpu")
    ids = model.encode(prompt := "Steel is an alloy of iron and")
    with wz.use_backend("reference"):  # which, like WebGPU, does not round activations to 8 bits
        expected = wz.llm.load(file).logits(ids)
    assert mean_kl(expected, model.logits(ids)) < 1e-5
    assert model.generate(prompt, max_tokens=3, temperature=0).startswith(model.decode([expected[-1].argmax()]))
