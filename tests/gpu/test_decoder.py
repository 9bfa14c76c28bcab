"""A tiny decoder with random weights, against the same one on the reference backend."""

import json

import numpy as np
import pytest
import tokenizers
from safetensors.numpy import save_file

import wootz as wz
from wootz.cli import main
from wootz.core.device import open_device

pytestmark = pytest.mark.usefixtures("is_emulated")
WIDTH, MLP, VOCABULARY = 128, 160, 200
IDS = np.random.default_rng(0).integers(0, VOCABULARY, 70).tolist()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("decoder"), np.random.default_rng(0)
    layer = {
        **dict.fromkeys(("input_layernorm", "post_attention_layernorm"), (WIDTH,)),
        **dict.fromkeys(("self_attn.q_proj", "self_attn.o_proj"), (WIDTH, WIDTH)),
        **dict.fromkeys(("self_attn.k_proj", "self_attn.v_proj"), (WIDTH // 2, WIDTH)),
        **dict.fromkeys(("mlp.gate_proj", "mlp.up_proj"), (MLP, WIDTH)),
        "mlp.down_proj": (WIDTH, MLP),
    }
    shapes = {f"model.layers.{number}.{name}": shape for number in range(2) for name, shape in layer.items()}
    shapes |= {"model.norm": (WIDTH,), **dict.fromkeys(("model.embed_tokens", "lm_head"), (VOCABULARY, WIDTH))}
    tensors = {
        f"{name}.weight": rng.normal(len(shape) == 1, 0.1, shape).astype("bfloat16") for name, shape in shapes.items()
    }
    save_file(tensors, folder / "model.safetensors")
    sizes = {"vocab_size": VOCABULARY, "hidden_size": WIDTH, "intermediate_size": MLP, "max_position_embeddings": 256}
    counts = {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "eos_token_id": 0}
    (folder / "config.json").write_text(json.dumps(config | sizes | counts))
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{number}": number for number in range(VOCABULARY)}))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    words.save(str(folder / "tokenizer.json"))
    return folder


EXACT = {"dtype": "float32", "kv_dtype": "float32"}


@pytest.mark.parametrize(
    ("options", "share"),
    [(EXACT, 1e-5), (EXACT | {"quantize": "q4_0"}, 1e-5), ({}, 3e-2), ({"quantize": "q4_0"}, 4e-3)],
    ids=str,
)
def test_logits_match_the_reference(folder, options, share):
    with wz.use_backend("reference"):
        expected = wz.llm.load(folder, **options | EXACT).logits(IDS)
    model = wz.llm.load(folder, device="cuda", **options)
    sequence = model.sequence()
    stepwise = [sequence.feed(IDS[:62]), *(sequence.feed([token]) for token in IDS[62:])]  # on to a second page
    for logits, truth in ((model.logits(IDS), expected), (np.array(stepwise), expected[61:])):
        np.testing.assert_allclose(logits, truth, rtol=0, atol=share * np.abs(expected).max(), strict=True)


def test_activations_default_to_16_bits(folder):
    for options, name in (({}, "bfloat16"), ({"quantize": "q8_0"}, "float16")):
        decoder = wz.llm.load(folder, device="cuda", **options)._decoder
        assert decoder.dtype.name == decoder.kv_dtype.name == name


def test_a_batch_draws_the_same_text_as_on_the_host(folder):
    prompts = ["w5 w9 w1", "w7", " ".join(f"w{number}" for number in IDS[:30])]
    options = {"max_tokens": 6, "temperature": 0.7, "top_k": 20, "repetition_penalty": 1.3, "seed": 3}
    expected = wz.llm.load(folder, **EXACT).generate(prompts, **options)
    assert all(expected)
    assert wz.llm.load(folder, device="cuda", **EXACT).generate(prompts, **options) == expected


def test_a_decode_step_copies_only_the_token_back(folder, emulator):
    generation = wz.llm.load(folder, device="cuda")._generation([IDS[:5]], 8, temperature=0.5)
    generation.step(), generation.step()
    names = ("bytes to the host", "waits", "graph launches", "launches")
    before = [emulator.count(name) for name in names]
    generation.step()
    assert [emulator.count(name) - count for name, count in zip(names, before, strict=True)] == [8, 1, 1, 1]


@pytest.mark.parametrize("quantize", [None, "q4_0"])
def test_a_prefill_and_a_batch_of_16_run_on_tensor_cores(folder, launched, quantize):
    if not (traits := open_device("cuda").traits).has_tensor_cores:
        pytest.skip("this GPU has none")
    model = wz.llm.load(folder, device="cuda", quantize=quantize)
    generation = model._generation([IDS[:8]] * 16, 3, temperature=0)
    generation.step()
    in_prefill = {kernel.name for kernel in launched}
    launched.clear()
    generation.step()
    in_decode = {kernel.name for kernel in launched}
    # Outside a graph, large dense products are cuBLAS's.
    assert in_prefill >= ({"flash"} if traits.has_cublas and not quantize else {"flash", "tensor_gemm"})
    assert "tensor_gemm" in in_decode
    assert not (in_prefill | in_decode) & {"gemv", "gemm", "prefill"}


def test_the_command(folder, capsys):
    assert main(["generate", "w3 w4", "--raw", "--model", str(folder), "--device", "cuda", "--max-tokens", "4"]) == 0
    printed = capsys.readouterr()
    assert len(printed.out.split()) == 4
    assert "decode: 3 tokens" in printed.err
