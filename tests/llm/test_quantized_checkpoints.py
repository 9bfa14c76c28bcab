"""FP8, compressed-tensors and both versions of GPTQ, against transformers on the values that they stand for."""

import numpy as np
import pytest
import torch
from llm.families import IDS, random_model
from llm.samples import assert_close, edit_json, oracle_logits, save
from numpy.testing import assert_array_equal
from safetensors.torch import load_file, save_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize

import wootz as wz
from wootz.llm.loading.checkpoint import open_checkpoint

UP = "model.layers.1.mlp.up_proj."


def words(codes, bits):
    """Unsigned codes along the last axis, lowest first."""
    grouped = codes.reshape(len(codes), -1, 32 // bits).long() << torch.arange(0, 32, bits)
    return grouped.sum(-1).to(torch.int32)


def grid(shape, block):
    """Gives random scales, and the one that each weight has."""
    block = [size or whole for size, whole in zip(block, shape, strict=True)]
    scales = torch.rand([(whole - 1) // size + 1 for size, whole in zip(block, shape, strict=True)]) + 0.5
    return scales, lambda grid: grid[torch.arange(shape[0]) // block[0]][:, torch.arange(shape[1]) // block[1]].float()


def fp8(block, scale_name="weight_scale_inv", **others):
    def make(shape):
        codes, (scales, spread) = (torch.randn(shape) * 60).to(torch.float8_e4m3fn), grid(shape, block)
        codes[0, :4] = torch.tensor([448, -448, 2**-9, -(2**-7)]).to(codes.dtype)
        scales = scales / 500 if any(block) else (scales / 500).bfloat16().reshape(())
        values = codes.float() * spread(scales.reshape(scales.shape or (1, 1)))
        if not any(size and whole % size for size, whole in zip(block, shape, strict=True)):  # else it refuses
            theirs = Fp8Dequantize(None).convert({"weight": codes, "weight_scale_inv": scales.float()})
            assert torch.equal(theirs["weight"], values)
        return values, {"weight": codes, scale_name: scales} | {name: torch.tensor(v) for name, v in others.items()}

    return make


def integers(bits, block, packed=True, symmetric=True, shuffled=False):
    def make(shape):
        half, (scales, spread) = 2 ** (bits - 1), grid(shape, block)
        codes, scales = torch.randint(-half, half, shape), (scales / half / 5).bfloat16()
        zeros = torch.zeros_like(scales).long() if symmetric else torch.randint(-half // 2, half // 2, scales.shape)
        parts = {
            "weight": codes.to(torch.int8),
            "weight_zero_point": zeros.to(torch.int8),
            "input_scale": torch.ones(1),
        }
        if packed:
            parts = {"weight_packed": words(codes + half, bits), "weight_shape": torch.tensor(shape)}
            parts |= {} if symmetric else {"weight_zero_point": words(zeros.T + half, bits).T.contiguous()}
        order = torch.randperm(shape[1]) if shuffled else torch.arange(shape[1])
        parts |= {"weight_g_idx": (order // block[1]).int()} if shuffled else {}
        return (codes - spread(zeros)[:, order]) * spread(scales)[:, order], parts | {"weight_scale": scales}

    return make


def gptq(stored_less, symmetric):
    def make(shape):
        codes, (scales, spread) = torch.randint(16, shape), grid(shape, (1, 32))
        zeros, scales = (
            torch.full(scales.shape, 8) if symmetric else torch.randint(16, scales.shape),
            (scales / 50).half(),
        )
        parts = {"qweight": words(codes, 4).T, "scales": scales.T, "qzeros": words((zeros.T - stored_less) % 16, 4)}
        return (codes - spread(zeros)) * spread(scales), {name: part.contiguous() for name, part in parts.items()}

    return make


def compressed(format="pack-quantized", **weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": {"type": "int", "group_size": None} | weights}}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": groups, "sparsity_config": {}}


GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32}
W4 = {"num_bits": 4, "strategy": "group", "group_size": 32}
CHECKPOINTS = {
    "fp8 blocks": ({"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [32, 32]}, fp8((32, 32))),
    "fp8 short blocks": ({"quant_method": "fp8", "weight_block_size": [48, 96]}, fp8((48, 96))),
    "fp8 rows": ({"quant_method": "fbgemm_fp8"}, fp8((1, 0), "weight_scale")),
    "fp8 compressed": (compressed("float-quantized", type="float", strategy="channel"), fp8((1, 0), "weight_scale")),
    "w4": (compressed(**W4), integers(4, (1, 32))),
    "w4 zeros": (compressed(**W4, symmetric=False), integers(4, (1, 32), symmetric=False)),
    "w4 act-order": (compressed(**W4, actorder="group"), integers(4, (1, 32), shuffled=True)),
    "w8": (compressed(num_bits=8, strategy="channel"), integers(8, (1, 0))),
    "w8 zeros": (compressed(**W4 | {"num_bits": 8}, symmetric=False), integers(8, (1, 32), symmetric=False)),
    "w8a8": (compressed("int-quantized", num_bits=8, strategy="channel"), integers(8, (1, 0), packed=False)),
    "gptq with zeros of 0": (GPTQ | {"sym": False}, gptq(1, symmetric=False)),
    "gptq_v2": (GPTQ | {"sym": False, "checkpoint_format": "gptq_v2"}, gptq(0, symmetric=False)),
    "symmetric gptq": (GPTQ | {"sym": True}, gptq(1, symmetric=True)),
    "symmetric gptq that stores 8": (GPTQ | {"sym": True, "checkpoint_format": "gptq"}, gptq(0, symmetric=True)),
    "symmetric gptq_v2": (GPTQ | {"sym": True, "format": "gptq_v2"}, gptq(0, symmetric=True)),
}
MINISTRAL = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None, "dequantize": False}


def write(folder, config, make, family="llama"):
    """Saves a model with its layers' matrices quantized, and gives the model with their values."""
    model = random_model(family)
    tensors = load_file(save(model, folder) / "model.safetensors")
    for name, layer in model.get_decoder().layers.named_modules():
        if isinstance(layer, torch.nn.Linear):
            [stem] = [key[:-6] for key in tensors if key.endswith(f"model.layers.{name}.weight")]
            layer.weight.data, parts = make(tuple(tensors.pop(stem + "weight").shape))
            tensors |= {stem + part: values for part, values in parts.items()}
    save_file(tensors, folder / "model.safetensors")
    edit_json(folder / "config.json", quantization_config=config)
    return model


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_values(name, tmp_path):
    model = write(tmp_path, *CHECKPOINTS[name])
    layer, tensors = model.model.layers[1], open_checkpoint(tmp_path).tensors.layers[1]
    for role, linear in (("k", layer.self_attn.k_proj), ("down", layer.mlp.down_proj)):
        assert_array_equal(tensors[role].read().values(), linear.weight.detach())


@pytest.mark.parametrize(
    ("config", "make", "family"),
    [
        (MINISTRAL, fp8((0, 0), activation_scale=0.1), "ministral3 in mistral3"),
        (*CHECKPOINTS["w4 zeros"], "llama"),
        (*CHECKPOINTS["symmetric gptq that stores 8"], "llama"),
    ],
    ids=["Ministral 3", "w4 zeros", "symmetric gptq that stores 8"],
)
def test_logits(config, make, family, tmp_path, exact_products):
    model = write(tmp_path, config, make, family)
    assert_close(wz.llm.load(tmp_path, kv_dtype="float32").logits(IDS), oracle_logits(model, IDS))


def test_fp8_stays_one_byte_a_weight_unless_it_is_quantized_again(tmp_path):
    up = write(tmp_path, *CHECKPOINTS["fp8 rows"]).model.layers[1].mlp.up_proj.weight.detach()

    def loaded(**options):
        return wz.llm.load(tmp_path, **options)._decoder.weights.layers[1]["gate_up"].matrices[-1]

    assert (loaded().format, loaded().nbytes) == ("fp8", up.numel() + 4 * len(up))
    assert_array_equal(wz.dequantize(loaded(quantize="q4_0")), wz.dequantize(wz.quantize(up, "q4_0")))


def test_every_scheme_that_is_lacking_is_named_at_once(folder):
    config = compressed("nvfp4-pack-quantized", type="float", num_bits=4, strategy="tensor_group", group_size=16)
    config["config_groups"]["group_1"] = {"format": "pack-quantized", "weights": {"num_bits": 3}}
    edit_json(folder / "config.json", quantization_config=config)
    with pytest.raises(ValueError, match=r"json: .* float4, int3, nvfp4-pack-quantized, tensor_group is not supported"):
        wz.llm.load(folder)


@pytest.mark.parametrize(
    "extra", [{"transform_config": {"config_groups": {"u": {}}}}, {"sparsity_config": {"format": "sparse-bitmask"}}]
)
def test_transforms_and_sparsity_are_refused(extra, folder):
    edit_json(folder / "config.json", quantization_config=compressed(**W4) | extra)
    with pytest.raises(ValueError, match=f"{next(iter(extra))}.* is not supported"):
        wz.llm.load(folder)


@pytest.mark.parametrize(
    ("name", "part", "change", "cause"),
    [
        ("fp8 blocks", "weight_scale_inv", None, "has no tensor .*weight_scale_inv"),
        ("fp8 blocks", "weight_scale_inv", lambda part: part[:, :1], "needs a scale for each 32×32 block"),
        ("fp8 blocks", "weight", lambda part: part.float().fill_(np.nan).to(part.dtype), "needs finite values"),
        ("fp8 blocks", "weight", lambda part: part.to(torch.float8_e5m2), "got F8_E5M2"),
        ("fp8 blocks", "weight", lambda part: part.float(), "does not use: .*weight_scale_inv"),
        ("w4", "weight_shape", lambda part: part * 2**40, "needs int32 words that hold"),
        ("w4", "weight_shape", lambda part: part.float(), "needs two integers"),
        ("w4", "weight_scale", lambda part: part.int(), "scales needs type"),
        ("w4 zeros", "weight_zero_point", None, "has no tensor .*weight_zero_point"),
        ("w4 zeros", "weight_zero_point", lambda part: part[:1], "zero_point needs a 4-bit value for each"),
        ("w4 act-order", "weight_g_idx", lambda part: part + 1, "g_idx needs values from 0"),
    ],
)
def test_a_damaged_matrix_is_named(name, part, change, cause, tmp_path):
    write(tmp_path, *CHECKPOINTS[name])
    tensors = load_file(path := tmp_path / "model.safetensors")
    old = tensors.pop(UP + part)
    save_file(tensors | ({UP + part: change(old).contiguous()} if change else {}), path)
    with pytest.raises(ValueError, match=rf"model\.safetensors: .*{cause}") as refusal:
        wz.llm.load(tmp_path)
    assert UP in str(refusal.value)
