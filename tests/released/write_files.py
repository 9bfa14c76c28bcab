"""Run by the release alone, to write the files that its users have: `python write_files.py FOLDER`."""

import pickle
import sys
from pathlib import Path

import numpy as np
import torch
import transformers

import wootz as wz
from wootz.testing.cases.weights import FORMATS, QUANTIZERS, coded

# Between them they have each function and class that a patched model's pickle names.
FAMILIES = ("llama", "gemma3_text")
SIZES = {"vocab_size": 96, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "head_dim": 32}


def write_weights(path):
    rng = np.random.default_rng(0)
    matrix = rng.standard_normal((37, 200), np.float32)  # neither its rows nor its columns fill whole blocks
    weights = [wz.pack(matrix.astype(dtype)) for dtype in ("float32", "float16", "bfloat16")]
    weights += [wz.quantize(matrix, format) for format in QUANTIZERS]
    weights += [coded(format, (40, 512)).make(rng) for format in FORMATS]
    path.write_bytes(pickle.dumps([(weight, weight.format, wz.dequantize(weight)) for weight in weights]))


def write_patched_model(path, family, quantize):
    torch.manual_seed(0)
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.AutoConfig.for_model(family, **SIZES, **heads, initializer_range=0.15)
    model = wz.torch.patch(transformers.AutoModelForCausalLM.from_config(config), quantize=quantize)
    ids = torch.randint(1, SIZES["vocab_size"], (2, 12))
    ids[1, :5] = 0  # padding, which is lost unless loading registers wootz's masks with transformers
    torch.save((model, ids, model(ids, attention_mask=ids != 0).logits), path)


folder = Path(sys.argv[1])
write_weights(folder / "weights.pickle")
for family in FAMILIES:
    for quantize in (None, "q4_0"):
        write_patched_model(folder / f"{family}-{quantize}.pt", family, quantize)
