"""`wootz.torch.patch` across transformers' causal architectures, each against itself unpatched."""

import pickle
import re
import warnings

import numpy as np
import pytest
import torch
from llm import families
from llm.samples import assert_close
from stacks.architectures import STEPS, logits_of, logits_of_one, small_model

import wootz as wz

# Between them they have each form of norm, RoPE, attention, experts and recurrent layer, and each way to be left alone.
OTHERS = [
    *("apertus", "arcee", "bart", "bert", "biogpt", "bitnet", "bloom", "codegen", "cohere", "cohere2", "ctrl"),
    *("deepseek_v2", "deepseek_v32", "deepseek_v4", "diffllama", "doge", "ernie4_5", "ernie4_5_moe", "exaone4"),
    *("falcon", "falcon_h1", "falcon_mamba", "gemma", "glm4", "gpt2", "gpt_bigcode", "gpt_neox", "gptj", "helium"),
    *("hunyuan_v1_moe", "jetmoe", "llama4_text", "mamba", "minimax", "minimax_m2", "mpt", "nanochat", "nemotron"),
    *("olmo", "olmo2", "olmoe", "opt", "persimmon", "phi", "phimoe", "qwen2_moe", "rwkv", "stablelm", "starcoder2"),
    "xglm",
]
EAGER = ("deepseek_v3", "glm4_moe_lite")  # in each step, transformers expands their whole cache


def patched_quietly(model, **options):
    with warnings.catch_warnings(action="ignore", category=wz.FallbackWarning):
        return wz.torch.patch(model, **options)


@pytest.mark.slow
@pytest.mark.parametrize("name", OTHERS)
def test_any_architecture_keeps_its_logits(name):
    model = small_model(name)
    expected, linears = logits_of(model), [key for key, x in model.named_modules() if type(x) is torch.nn.Linear]
    assert_close(logits_of(patched_quietly(model)), expected)
    assert "linear" in model.wootz_replaced.values()
    assert {*linears} <= {*model.wootz_replaced, *model.wootz_left_alone}


@pytest.mark.parametrize("name", families.CASES)
def test_a_family_of_the_runner_is_replaced_whole_and_replayed(name):
    original, model = families.random_model(name), patched_quietly(families.random_model(name))
    for logits in (logits_of_one, logits_of):
        assert_close(logits(model), logits(original))
    heavy = [key for key, reason in model.wootz_left_alone.items() if "worth" not in reason]
    assert [key for key in heavy if not re.search("vis|projector", key)] == []
    assert name in EAGER or model.wootz_decoder.replays == 2 * STEPS - 1, model.wootz_decoder


@pytest.mark.parametrize(
    ("name", "functions"),
    [
        ("granitemoe", {"expert_linear", "attention", "apply_rotary_pos_emb", "embedding"}),
        ("qwen3_5", {"torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule", "causal_conv1d_update"}),
        ("granite 4 h", {"mamba2_chunk_scan", "mamba2_selective_state_update", "causal_conv1d_fn"}),
    ],
)
def test_it_says_what_it_replaced(name, functions):
    replaced = wz.torch.patch(families.random_model(name)).wootz_replaced
    assert functions <= {each for what in replaced.values() for each in what.split(", ")}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt_oss", "qwen3_5", "granite 4 h with experts", "gemma4 small"])
def test_in_bfloat16_it_is_as_near_to_float32_as_transformers_is(name):
    exact = logits_of(families.random_model(name).bfloat16().float())
    theirs = logits_of(model := families.random_model(name).bfloat16())
    ours = logits_of(wz.torch.patch(model))
    assert model.wootz_decoder.replays == STEPS - 1
    # Either may choose another expert at a near tie, which would decide a mean.
    assert np.median(abs(ours - exact)) < 1.5 * np.median(abs(theirs - exact))


@torch.no_grad()
def test_a_model_that_drops_queries_keeps_them_causal():
    """Gemma 4 runs its last layers on the kept tokens alone, and takes care of SDPA's missing mask by its name."""
    model, ids = families.random_model("gemma4 small"), torch.tensor([families.IDS[:9]])
    expected = model(ids, logits_to_keep=3).logits.numpy()
    assert_close(wz.torch.patch(model)(ids, logits_to_keep=3).logits.numpy(), expected)


@pytest.mark.parametrize("make", [lambda: families.random_model("gpt_oss"), lambda: small_model("gpt2")])
def test_transposed_matrices_are_saved_as_they_were(make, tmp_path):
    make().save_pretrained(tmp_path / "original")
    wz.torch.patch(make()).save_pretrained(tmp_path / "patched")
    for file in ("config.json", "model.safetensors"):
        assert (tmp_path / "patched" / file).read_bytes() == (tmp_path / "original" / file).read_bytes()


def test_quantized_experts_leave_their_router_exact():
    model = wz.torch.patch(small_model("phimoe"), quantize="q8_0")
    block = model.model.layers[0].mlp
    assert block.experts.down_proj.packed.format == "q8_0"
    assert type(block.router.weight) is torch.nn.Parameter
    shared = wz.torch.patch(small_model("qwen2_moe"), quantize="q4_0").model.layers[0].mlp
    assert (shared.shared_expert_gate.packed.format, shared.shared_expert.up_proj.packed.format) == ("float32", "q4_0")


@pytest.mark.parametrize("implementation", ["eager", "batched_mm", "grouped_mm"])
def test_packed_experts_refuse_what_needs_their_values(implementation):
    model = families.random_model("mixtral")
    experts = {key: x for key, x in model.state_dict().items() if ".experts." in key}
    with pytest.raises(ValueError, match="_proj is packed"):
        wz.torch.patch(model).load_state_dict(experts, strict=False)
    model.set_experts_implementation(implementation)
    with pytest.raises(ValueError, match="these experts are packed"):
        model(torch.tensor([[5, 6]]))


@pytest.mark.parametrize("name", ["gpt_oss", "qwen3_5", "gemma4 small"])
def test_an_unpickled_model_runs_the_same_ops(name):
    model = wz.torch.patch(families.random_model(name))
    np.testing.assert_array_equal(logits_of_one(pickle.loads(pickle.dumps(model))), logits_of_one(model))


def test_a_model_can_be_built_from_a_patched_ones_config():
    original = families.random_model("mixtral")
    model = type(original)(wz.torch.patch(families.random_model("mixtral")).config).eval()
    model.load_state_dict(original.state_dict())
    assert_close(logits_of_one(model), logits_of_one(original))


@pytest.mark.slow
def test_experts_and_recurrent_layers_compile():
    model, ids = families.random_model("qwen3_next"), torch.tensor([families.IDS[:5]])
    with torch.no_grad():
        expected = model(ids).logits.numpy()
        compiled = torch.compile(wz.torch.patch(model), backend="eager")
        assert_close(compiled(ids, use_cache=False).logits.numpy(), expected)
