"""Models with experts, as their files are published and as they may be damaged."""

import numpy as np
import pytest
import torch
from llm.families import IDS, assert_same_logits, random_model, turn_experts
from llm.samples import edit_json, save
from llm.test_dense_families import edit_tensors, edit_text_config
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import wootz as wz
from wootz.llm.loading.checkpoint import open_checkpoint

WITH_EXPERTS = ["granitemoe", "qwen3_moe", "gpt_oss", "gemma4 with experts", "glm4_moe", "deepseek_v3"]


@pytest.mark.parametrize(("name", "quantize"), [*((name, None) for name in WITH_EXPERTS), ("mixtral", "q4_0")])
def test_logits_have_the_same_bits_for_any_cut_and_batch(name, quantize, tmp_path):
    model = wz.llm.load(save(random_model(name), tmp_path), quantize=quantize)
    whole, sequence, fed = model.logits(IDS), model.sequence(), 0
    for count in (1, 1, 3, 8, 1, 30, 2):
        np.testing.assert_array_equal(sequence.feed(IDS[fed : fed + count]), whole[(fed := fed + count) - 1])
    prompts, options = ["Once upon a time", "x", "steel " * 20], {"max_tokens": 6, "temperature": 2.0, "seed": 1}
    assert model.generate(prompts, **options) == [model.generate(prompt, **options) for prompt in prompts]


@pytest.mark.parametrize("name", ["granitemoe", "mixtral", "in qwen3_vl_moe", "deepseek_v3"])
def test_experts_as_transformers_holds_them(name, tmp_path):
    model = random_model(name)
    assert_same_logits(save(model, tmp_path, save_original_format=False), model, IDS[:12])


def test_qwen3_vl_as_it_was_published(tmp_path):
    model = random_model("in qwen3_vl_moe")
    assert_same_logits(turn_experts(save(model, tmp_path)), model, IDS[:12])


def test_gpt_oss_in_mxfp4_has_the_values_that_transformers_reads(tmp_path):
    model, packed = random_model("gpt_oss"), {}
    for name, stack in model.named_parameters():
        if name.endswith("_proj"):
            experts, columns, rows = stack.shape
            packed[f"{name}_blocks"] = blocks = torch.randint(
                256, (experts, rows, columns // 32, 16), dtype=torch.uint8
            )
            packed[f"{name}_scales"] = scales = torch.randint(121, 124, blocks.shape[:3], dtype=torch.uint8)
            stack.data = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    edit_tensors(save(model, tmp_path), lambda old: {n: x for n, x in old.items() if not n.endswith("_proj")} | packed)
    edit_json(tmp_path / "config.json", quantization_config={"quant_method": "mxfp4"})
    layer = wz.llm.load(tmp_path)._decoder.weights.layers[1]
    gate_up, down = (layer[role].matrices[0] for role in ("experts_gate_up", "experts_down"))
    theirs = model.model.layers[1].mlp.experts.requires_grad_(False)
    assert (gate_up.format, down.format) == ("mxfp4", "mxfp4")
    np.testing.assert_array_equal(wz.dequantize(down), theirs.down_proj.mT)
    gate, up = np.split(wz.dequantize(gate_up), 2, axis=1)
    np.testing.assert_array_equal([gate, up], [theirs.gate_up_proj[..., start::2].mT for start in (0, 1)])

    edit_tensors(
        tmp_path, lambda old: {n: x for n, x in old.items() if not n.endswith("1.mlp.experts.down_proj_scales")}
    )
    with pytest.raises(ValueError, match=r"has no tensor model\.layers\.1\.mlp\.experts\.down_proj_scales"):
        open_checkpoint(tmp_path)


def test_deepseek_in_fp8_has_the_logits_of_its_values(tmp_path):
    model, coded = random_model("deepseek_v3"), {}
    for name, parameter in model.named_parameters():
        if "proj" in name and "bias" not in name:
            parameter.data = (parameter.data * 64).to(torch.float8_e4m3fn).float() / 64

    def in_fp8(tensors):
        for name, matrix in tensors.items():
            if "proj" in name and matrix.ndim == 2:
                coded[name] = (matrix * 64).to(torch.float8_e4m3fn)
                coded[f"{name}_scale_inv"] = torch.full([(size + 127) // 128 for size in matrix.shape], 1 / 64)
        return tensors | coded

    edit_tensors(save(model, tmp_path), in_fp8)
    edit_json(tmp_path / "config.json", quantization_config={"quant_method": "fp8", "weight_block_size": [128, 128]})
    assert_same_logits(tmp_path, model, IDS[:12])


def test_a_layer_that_guesses_further_tokens_is_skipped(tmp_path):
    model = random_model("glm4_moe")
    extra = {f"model.layers.2.{name}.weight": torch.ones(3) for name in ("eh_proj", "mlp.gate", "shared_head.head")}
    edit_tensors(save(model, tmp_path), lambda tensors: tensors | extra)
    assert_same_logits(tmp_path, model, IDS[:12])


@pytest.mark.parametrize(
    ("name", "missing"),
    [
        ("mixtral", "model.layers.1.block_sparse_moe.experts.3.w3.weight"),
        ("qwen3_moe", "model.layers.1.mlp.experts.5.down_proj.weight"),
        ("granitemoe", "model.layers.0.block_sparse_moe.input_linear.weight"),
        ("deepseek_v3", "model.layers.0.self_attn.kv_b_proj.weight"),
    ],
)
def test_a_missing_tensor_is_named(name, missing, tmp_path):
    edit_tensors(save(random_model(name), tmp_path), lambda old: {n: x for n, x in old.items() if n != missing})
    with pytest.raises(ValueError, match=f"has no tensor {missing}$"):
        open_checkpoint(tmp_path)


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("mixtral", {"num_experts_per_tok": 7}, "needs at most 6 experts for each token, got 7"),
        ("deepseek_v3", {"n_group": 5}, "equal groups of its 12 experts, got 2 of 5 groups"),
        ("deepseek_v3", {"scoring_func": "softmax"}, "scoring_func = 'softmax' is not supported"),
        ("glm4_moe_lite", {"mlp_layer_types": ["dense"]}, "mlp_layer_types needs 'dense' or 'sparse' for each of 2"),
    ],
    ids=str,
)
def test_a_router_that_we_would_not_follow_is_refused(name, changes, cause, tmp_path):
    with pytest.raises(ValueError, match=rf"config\.json: .*{cause}"):
        open_checkpoint(edit_text_config(save(random_model(name), tmp_path), **changes))


def test_a_latent_cache_holds_one_short_vector_for_each_token(tmp_path):
    folder = save(random_model("deepseek_v3"), tmp_path)
    assert [[kind[:2] for kind in kinds.values()] for kinds in wz.llm.load(folder)._decoder.state_kinds] == [
        [(1, 40)]
    ] * 2
    with pytest.raises(wz.UnsupportedError, match="latent attention, which needs a kv_dtype of floats"):
        wz.llm.load(folder, kv_dtype="int8")
