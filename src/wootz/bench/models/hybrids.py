"""Eight layers of hybrid models with random weights and a small vocabulary, as GGUF files in Q4_K_M.

The files have the names, keys and types that llama.cpp's converter and quantizer give. Their blocks are drawn directly,
since quantizing would take minutes.
"""

import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from wootz.bench import gguf_files
from wootz.bench.models.subject import Subject
from wootz.core import cache
from wootz.core.arrays import HostArray
from wootz.ops.formats import ggml

TYPE = "Q4_K_M"
QWEN, GRANITE = "Qwen3.5-4B-random-8-layers-16k-vocabulary", "Granite-4-H-Micro-random-8-layers-16k-vocabulary"
_LAYERS, _VOCABULARY = 8, 16384
_MORE_BITS = (0, 3, 6, 7)  # the layers in which Q4_K_M has some matrices in Q6_K
# Each type's root mean square when its scale is 1 and its other bits are random, and Q4_K's mean code.
_SIZES, _MEAN_CODE = {"Q4_K": 258, "Q6_K": 1370}, 7.5
Entry = tuple[str, str | float, tuple[int, ...]]  # a name, the type of a matrix or the mean of floats, and a shape


def _mlp(layer: int, width: int, inner: int) -> Iterator[Entry]:
    yield from ((f"ffn_{name}.weight", "Q4_K", (inner, width)) for name in ("gate", "up"))
    yield "ffn_down.weight", "Q6_K" if layer in _MORE_BITS else "Q4_K", (width, inner)


def _attention(width: int, queries: int, keys: int, values: int) -> Iterator[Entry]:
    yield from (("attn_q.weight", "Q4_K", (queries, width)), ("attn_k.weight", "Q4_K", (keys, width)))
    yield from (("attn_v.weight", "Q6_K", (keys, width)), ("attn_output.weight", "Q4_K", (width, values)))


def _qwen_layer(layer: int) -> Iterator[Entry]:
    yield from ((f"{name}_norm.weight", 1.0, (2560,)) for name in ("attn", "post_attention"))
    yield from _mlp(layer, 2560, 9216)
    if layer % 4 == 3:
        yield from _attention(2560, 8192, 1024, 4096)
        yield from ((f"attn_{name}_norm.weight", 1.0, (256,)) for name in "qk")
        return
    yield "attn_qkv_gate.weight", "Q6_K" if layer in _MORE_BITS else "Q4_K", (12288, 2560)
    yield from (("ssm_beta_alpha.weight", "Q4_K", (64, 2560)), ("ssm_out.weight", "Q4_K", (2560, 4096)))
    yield from (("ssm_conv1d.weight", 0.25, (8192, 4)), ("ssm_norm.weight", 1.0, (128,)))
    yield from (("ssm_a", -0.5, (32,)), ("ssm_dt.bias", -1.0, (32,)))


def _granite_layer(layer: int) -> Iterator[Entry]:
    yield from ((f"{name}_norm.weight", 1.0, (2048,)) for name in ("attn", "ffn"))
    yield from _mlp(layer, 2048, 8192)
    if layer == 5:
        yield from _attention(2048, 2048, 512, 2048)
        return
    yield from (("ssm_in.weight", "Q4_K", (8512, 2048)), ("ssm_out.weight", "Q4_K", (2048, 4096)))
    yield from (("ssm_conv1d.weight", 0.25, (4352, 4)), ("ssm_conv1d.bias", 0.01, (4352,)))
    yield from (("ssm_a", -0.5, (64, 1)), ("ssm_d", 1.0, (64, 1)), ("ssm_dt.bias", -1.0, (64,)))
    yield "ssm_norm.weight", 1.0, (1, 4096)


_SHARED_KEYS = {"block_count": _LAYERS, "vocab_size": _VOCABULARY, "context_length": 4096, "ssm.conv_kernel": 4}
_SHARED_KEYS |= {"ssm.inner_size": 4096, "ssm.state_size": 128}
_QWEN_KEYS = {
    "embedding_length": 2560,
    "feed_forward_length": 9216,
    "attention.head_count": 16,
    "attention.head_count_kv": 4,
    "attention.key_length": 256,
    "attention.value_length": 256,
    "attention.layer_norm_rms_epsilon": 1e-6,
    "full_attention_interval": 4,
    "rope.dimension_count": 64,
    "rope.dimension_sections": [11, 11, 10, 0],
    "rope.freq_base": 1e7,
    "ssm.group_count": 16,
    "ssm.time_step_rank": 32,
}
_GRANITE_KEYS = {
    "embedding_length": 2048,
    "feed_forward_length": 8192,
    "expert_shared_feed_forward_length": 8192,
    "attention.head_count": 32,
    "attention.head_count_kv": [8 * (layer == 5) for layer in range(_LAYERS)],
    "attention.layer_norm_rms_epsilon": 1e-5,
    "attention.scale": 1 / 64,
    "embedding_scale": 12.0,
    "residual_scale": 0.22,
    "logit_scale": 8.0,
    "rope.scaling.finetuned": False,
    "ssm.group_count": 1,
    "ssm.time_step_rank": 64,
}
MODELS: dict[str, tuple[str, dict[str, Any], Callable[[int], Iterator[Entry]]]] = {
    QWEN: ("qwen35", _QWEN_KEYS, _qwen_layer),
    GRANITE: ("granitehybrid", _GRANITE_KEYS, _granite_layer),
}


class RandomSubject(Subject):
    """It has no tokenizer, so its text is random too."""

    @property
    def path(self) -> Path:
        path = cache.folder() / "gguf" / f"{self.source}-{TYPE}.gguf"
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
                _write(self.source, draft := Path(scratch, path.name))
                draft.replace(path)
        return path

    def text(self, length: int) -> list[int]:
        return np.random.default_rng(0).integers(_VOCABULARY, size=length).tolist()


def _write(name: str, path: Path) -> None:
    import gguf

    architecture, keys, layer_of = MODELS[name]
    writer, rng, width = gguf.GGUFWriter(path, architecture), np.random.default_rng(0), keys["embedding_length"]
    adders = {int: writer.add_uint32, float: writer.add_float32, bool: writer.add_bool, list: writer.add_array}
    for key, value in (_SHARED_KEYS | keys).items():
        adders[type(value)](f"{architecture}.{key}", value)
    writer.add_tokenizer_model("none")
    entries: list[Entry] = [("token_embd.weight", "Q6_K", (_VOCABULARY, width)), ("output_norm.weight", 1.0, (width,))]
    entries += [(f"blk.{layer}.{own}", kind, shape) for layer in range(_LAYERS) for own, kind, shape in layer_of(layer)]
    for own, kind, shape in entries:
        if isinstance(kind, str):
            writer.add_tensor(own, _blocks(kind, shape, rng), raw_dtype=gguf.GGMLQuantizationType[kind])
        else:
            writer.add_tensor(own, (kind * rng.uniform(0.5, 1.5, shape)).astype(np.float32))
    gguf_files.finish(writer)


def _blocks(kind: str, shape: tuple[int, ...], rng: np.random.Generator) -> HostArray:
    """Draws the bytes of a matrix whose values have a mean of 0, and whose product keeps the size of its input."""
    size, scale = ggml.TYPES[kind].size, shape[1] ** -0.5 / _SIZES[kind]
    data = rng.bit_generator.random_raw(shape[0] * shape[1] // 256 * size // 8).view(np.uint8)
    halves = data.reshape(-1, size).view(np.float16)
    if kind == "Q4_K":  # a block begins with its scale and its minimum
        halves[:, :2] = scale, scale * _MEAN_CODE
    else:
        halves[:, -1] = scale
    return data.reshape(shape[0], -1)
