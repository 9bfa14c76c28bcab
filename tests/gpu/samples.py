"""What the GPU tests share."""

import json

import numpy as np
import tokenizers
from safetensors.numpy import save_file

import wootz as wz

DEVICE = "cuda"  # that of the test that is running
WIDTH, MLP, VOCABULARY = 128, 160, 200
IDS = np.random.default_rng(0).integers(0, VOCABULARY, 70).tolist()


def normal(shape, dtype="float32", seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32).astype(dtype)


def there(value):
    return wz.to_device(value, DEVICE) if isinstance(value, np.ndarray | wz.Weight) else value


def run(op, *arguments, **options):
    """The op's result on copies of its arrays on the device, as NumPy arrays."""
    result = op(*map(there, arguments), **{name: there(value) for name, value in options.items()})
    return tuple(map(wz.to_numpy, result)) if isinstance(result, tuple) else wz.to_numpy(result)


def assert_right(op, *arguments, **options):
    wz.testing.assert_matches(op.__name__, run(op, *arguments, **options), *arguments, **options)


class Foreign:
    """An array of a library that wootz knows only through DLPack."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__

    def __array_namespace__(self):
        return self

    def from_dlpack(self, array):
        return Foreign(array)


def save_decoder(folder, layers=2):
    """A tiny one, with random weights."""
    rng = np.random.default_rng(0)
    layer = {
        **dict.fromkeys(("input_layernorm", "post_attention_layernorm"), (WIDTH,)),
        **dict.fromkeys(("self_attn.q_proj", "self_attn.o_proj"), (WIDTH, WIDTH)),
        **dict.fromkeys(("self_attn.k_proj", "self_attn.v_proj"), (WIDTH // 2, WIDTH)),
        **dict.fromkeys(("mlp.gate_proj", "mlp.up_proj"), (MLP, WIDTH)),
        "mlp.down_proj": (WIDTH, MLP),
    }
    shapes = {f"model.layers.{number}.{name}": shape for number in range(layers) for name, shape in layer.items()}
    shapes |= {"model.norm": (WIDTH,), **dict.fromkeys(("model.embed_tokens", "lm_head"), (VOCABULARY, WIDTH))}
    tensors = {
        f"{name}.weight": rng.normal(len(shape) == 1, 0.1, shape).astype("bfloat16") for name, shape in shapes.items()
    }
    save_file(tensors, folder / "model.safetensors")
    sizes = {"vocab_size": VOCABULARY, "hidden_size": WIDTH, "intermediate_size": MLP, "max_position_embeddings": 256}
    counts = {"num_hidden_layers": layers, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "eos_token_id": 0}
    (folder / "config.json").write_text(json.dumps(config | sizes | counts))
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{number}": number for number in range(VOCABULARY)}))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    words.save(str(folder / "tokenizer.json"))
    return folder
