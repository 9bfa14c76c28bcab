"""A real model from the hub: against transformers in float32, and against llama.cpp on the same files.

With `pytest -rP`, these tests print the figures in docs/models.md.
"""

import functools
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tokenizers
import torch
import transformers
from huggingface_hub import hf_hub_download
from llm.samples import AWKWARD, SMOL, TEXTS, mean_kl, oracle_logits
from sharing import gguf_file

import wootz as wz
from wootz.bench.gguf_files import TYPES

pytestmark = pytest.mark.slow
CHAT = [{"role": "user", "content": "What is the capital of France?"}]
TOKENS = 256


@pytest.fixture(scope="module")
def smol():
    return wz.llm.load(SMOL)


@pytest.fixture(scope="module")
def oracle():
    return transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)


@pytest.fixture(scope="module")
def truth(smol, oracle):
    """For a text's name, its first TOKENS ids and their logits in transformers."""

    @functools.cache
    def of(name):
        ids = smol.encode(TEXTS[name])[:TOKENS]
        assert len(ids) == TOKENS
        return ids, oracle_logits(oracle, ids)

    return of


@pytest.fixture(scope="module", params=TYPES)
def file(request):
    return gguf_file(SMOL, request.param)


@pytest.fixture(scope="module")
def from_file(file):
    return wz.llm.load(file)


def test_kl_in_one_pass(smol, truth):
    ids, expected = truth("history")
    kl = mean_kl(expected, smol.logits(ids))
    print(f"KL {kl:.3g}")
    assert kl < 1e-5


def test_kl_token_by_token(smol, truth):
    (ids, expected), sequence = truth("history"), smol.sequence()
    kl = mean_kl(expected, [sequence.feed([token]) for token in ids])
    print(f"KL {kl:.3g}")
    assert kl < 1e-5


def test_64_greedy_tokens_are_those_of_transformers(smol, oracle):
    chat = [
        {
            "role": "user",
            "content": "Write a Python function that computes the factorial of n, and explain it.",
        }
    ]
    prompt = smol.encode(chat)
    result = oracle.generate(
        torch.tensor([prompt]), max_new_tokens=64, output_logits=True, return_dict_in_generate=True
    )
    best, second = torch.cat(result.logits).topk(2).values.T
    assert len(best) == 64
    assert (best - second).min() > 0.1, "the prompt has a near tie"
    assert smol.generate(chat, max_tokens=64, temperature=0) == smol.decode(result.sequences[0, len(prompt) :])


def test_a_chat_has_the_ids_of_transformers(smol):
    chat = [*CHAT, {"role": "assistant", "content": "Paris."}, {"role": "user", "content": "Et l'Égypte ?"}]
    hub = transformers.AutoTokenizer.from_pretrained(SMOL)
    assert smol.encode(chat) == hub.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]


@pytest.mark.parametrize(("quantize", "options"), [(None, {"temperature": 0}), ("q4_0", {"seed": 1})])
def test_each_prompt_of_a_batch_gives_its_own_text(quantize, options):
    model = wz.llm.load(SMOL, quantize=quantize)
    prompts = [CHAT, "One", TEXTS["story"] + TEXTS["history"], TEXTS["program"][:200], "1, 2, 3,"]
    alone = [model.generate(prompt, max_tokens=24, **options) for prompt in prompts]
    assert all(alone)
    assert model.generate(prompts, max_tokens=24, **options) == alone


def test_a_file_answers(from_file):
    assert "Paris" in from_file.generate(CHAT, max_tokens=24, temperature=0)


def test_a_file_has_the_ids_of_the_hubs_tokenizer(from_file, smol):
    hub = tokenizers.Tokenizer.from_file(hf_hub_download(SMOL, "tokenizer.json"))
    for text in [*AWKWARD, *TEXTS.values(), "a<|im_end|> b"]:
        assert from_file.encode(text) == smol.encode(text) == hub.encode(text).ids
        assert from_file.decode(from_file.encode(text)) == text
    assert from_file.encode(CHAT) == smol.encode(CHAT)
    # A GGUF file also stops at the end-of-turn tokens of its vocabulary, as in llama.cpp.
    assert from_file.eos_ids == smol.eos_ids | {hub.token_to_id(end) for end in ("<|endoftext|>", "<reponame>")}


def test_a_file_is_as_accurate_as_in_llama_cpp(file, from_file, truth):
    llama_cpp = pytest.importorskip("llama_cpp")
    peer = llama_cpp.Llama(str(file), n_ctx=TOKENS, n_threads=1, n_threads_batch=1, logits_all=True, verbose=False)
    ours, theirs = [], []
    for ids, expected in map(truth, TEXTS):
        peer.reset()
        peer.eval(ids)
        ours.append(mean_kl(expected, from_file.logits(ids)))
        theirs.append(mean_kl(expected, peer.scores[:TOKENS]))
    print(f"KL {np.mean(ours):.3g}, and in llama.cpp {np.mean(theirs):.3g}")
    assert len(ours) >= 4
    assert np.mean(theirs) < 0.5, "llama.cpp does not read the file as this model"
    assert np.mean(ours) <= 1.1 * np.mean(theirs) or np.mean(ours) < 1e-4


def test_the_formats_of_quantize_rank_by_their_bits(truth):
    kls = []
    for format in ("q8_0", "q4_0", "int4"):
        model = wz.llm.load(SMOL, quantize=format)
        kls.append(np.mean([mean_kl(expected, model.logits(ids)) for ids, expected in map(truth, TEXTS)]))
        print(f"{format}: KL {kls[-1]:.3g}")
    assert kls[0] < 0.005 < kls[1] < 0.25 < kls[2] < 0.5


@pytest.mark.parametrize(("type", "quantize"), [(None, ""), (None, "q4_0"), ("BF16", ""), ("Q4_K_M", "")])
def test_peak_memory(type, quantize):
    source = gguf_file(SMOL, type) if type else SMOL
    # A file of the same format tells the size of the weights, whatever wootz makes of them.
    weights = gguf_file(SMOL, type or quantize.upper() or "BF16").stat().st_size
    script = Path(__file__).with_name("peak_memory.py")
    prompt = TEXTS["story"] + TEXTS["history"]
    run = subprocess.run([sys.executable, script, source, quantize, prompt], stdout=subprocess.PIPE, check=True)
    tokens, peak = map(int, run.stdout.split())
    cache = tokens * 30 * 2 * 3 * 64 * 2  # layers, K and V, heads, head size, bytes
    limit = 1.2 * weights + cache + 350e6
    print(f"weights {weights / 1e6:.0f} MB, peak {peak / 1e6:.0f} MB, limit {limit / 1e6:.0f} MB")
    assert tokens > 512
    assert weights < peak <= limit
