"""GGUF files of a safetensors checkpoint, so that wootz and llama.cpp can run the same file.

Needs the `gguf` package to write, and `llama-cpp-python` for llama.cpp's own quantizer.
"""

import ctypes
import hashlib
import json
import os
import re
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from wootz.bench import converter, random_experts
from wootz.core import cache
from wootz.core.dtypes import float32
from wootz.llm.blocks.architecture import Architecture
from wootz.llm.blocks.attention import Attention
from wootz.llm.blocks.mlp import Mlp
from wootz.llm.blocks.positions import Rope
from wootz.llm.formats.files import Repository
from wootz.llm.formats.tensor import FLOAT_TYPES, Tensor
from wootz.llm.loading.checkpoint import Checkpoint, open_checkpoint
from wootz.llm.models import llama
from wootz.llm.models.family import NAMES
from wootz.llm.models.sizes import Sizes
from wootz.llm.text.splittings import SPLITTINGS
from wootz.llm.text.tokenizer import Tokenizer
from wootz.llm.text.vocabulary import TokenType
from wootz.ops import require

TYPES = ("BF16", "F16", "Q8_0", "Q4_0", "Q4_K_M", "Q3_K_M", "IQ4_XS")
# Text that each pre-tokenizer cuts in its own way.
_PROBE = "WE'LL see camelCase's 12345 (files)/\n/ \n\n  cafe\u0301?\n"


def gguf_file(model: str | os.PathLike[str], type: str) -> Path:
    """A model of the hub, or in a folder, as a GGUF file of one of TYPES, kept in wootz's cache."""
    require.choice("gguf_file: type", type, TYPES)
    path = cache.folder() / "gguf" / f"{_label(model)}-{type}.gguf"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            draft = Path(scratch, path.name)
            if (model, type) == (random_experts.NAME, "Q4_K_M"):
                finish(random_experts.writer_of(draft))
            elif type in FLOAT_TYPES:
                _convert(model, draft, type)
            else:
                _quantize(gguf_file(model, "BF16"), draft, type)
            draft.replace(path)
    return path


def _convert(model: str | os.PathLike[str], path: Path, type: str) -> None:
    """llama.cpp's converter has to be fetched, and is slow, so a plain Llama goes without it."""
    checkpoint = open_checkpoint(model)
    try:
        _plain_llama(checkpoint.architecture)
    except ValueError:
        folder = Path(model) if Path(model).is_dir() else Repository(str(model)).require("config.json").parent
        converter.convert(folder, path, type)
    else:
        write(checkpoint, path, type)


def write(checkpoint: Checkpoint, path: Path, type: str) -> None:
    """Write matrices as "BF16", "F16" or "F32", and norm weights as F32, as llama.cpp's converter does."""
    import gguf

    architecture, (outer, layers), eos_ids, tokenizer = checkpoint
    config, rope = _plain_llama(architecture)
    if "qkv" in layers[0]:
        raise ValueError("gguf_file: needs a model whose matrices are not fused; for another, name a .gguf file")
    if isinstance(tokenizer, str):
        raise FileNotFoundError(tokenizer)
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_file_type(gguf.LlamaFileType["ALL_F32" if type == "F32" else f"MOSTLY_{type}"])
    _add_config(writer, config, rope)
    _add_tokenizer(writer, tokenizer, config.vocab_size, eos_ids)

    def add(role: str, tensor: Tensor, prefix: str = "") -> None:
        values, kind = tensor.read(), type if len(tensor.shape) == 2 else "F32"
        if role in ("q", "k") and not rope.interleaved:
            # Within each head, rows i and i + D / 2 become neighbours.
            values = values.reshape(-1, 2, config.head_dim // 2, config.width).swapaxes(1, 2)
        data = values.reshape(tensor.shape).astype(float32).astype(FLOAT_TYPES[kind]).view(np.uint8)
        writer.add_tensor(prefix + NAMES[role].gguf, data, raw_dtype=gguf.GGMLQuantizationType[kind])

    for role, tensor in outer.items():
        if role != "head" or tensor is not outer["embedding"]:
            add(role, tensor)
    for index, layer in enumerate(layers):
        for role, tensor in layer.items():
            add(role, tensor, f"blk.{index}.")
    finish(writer)


def finish(writer: Any) -> None:
    """Write out all that a `gguf.GGUFWriter` was given."""
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _label(model: str | os.PathLike[str]) -> str:
    """A hub name stands for itself. A folder's label changes with its files."""
    if not (folder := Path(model)).is_dir():
        return re.sub(r"[^\w.-]", "--", str(model))
    files = sorted((str(file.resolve()), file.stat().st_mtime_ns) for file in folder.iterdir())
    return f"{folder.resolve().name}-{hashlib.sha256(repr(files).encode()).hexdigest()[:16]}"


def _plain_llama(model: Architecture) -> tuple[Sizes, Rope]:
    """Give the settings of a model that has nothing beyond them, and refuse any other."""
    attention, mlp, *_ = (branch.block for branch in model.layers[0].branches)
    if isinstance(attention, Attention) and isinstance(mlp, Mlp) and (rope := attention.rope):
        if (scaling := rope.scaling.get("rope_type", rope.scaling.get("type", "default"))) != "default":
            raise ValueError(f"gguf_file: needs a model without RoPE scaling, got {scaling}")
        counts = len(model.layers), attention.heads, attention.kv_heads, attention.head_dim
        sizes = Sizes(model.vocab_size, model.width, mlp.inner_width, *counts, model.max_context, model.final_norm.eps)
        if model == llama.build(sizes, rope) and rope.dim == sizes.head_dim:
            return sizes, rope
    raise ValueError("gguf_file: needs a plain Llama model")


def _add_config(writer: Any, config: Sizes, rope: Rope) -> None:
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_context)
    writer.add_embedding_length(config.width)
    writer.add_feed_forward_length(config.mlp_width)
    writer.add_block_count(config.layers)
    writer.add_head_count(config.heads)
    writer.add_head_count_kv(config.kv_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_layer_norm_rms_eps(config.norm_eps)
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_rope_freq_base(rope.scaling["rope_theta"])


def _add_tokenizer(writer: Any, tokenizer: Tokenizer, vocab_size: int, eos_ids: frozenset[int]) -> None:
    codec = tokenizer.codec
    words = codec.pre_tokenizer and codec.pre_tokenizer.pre_tokenize_str(_PROBE)
    bpe = json.loads(codec.to_str())["model"]
    names = [
        name
        for name, splitting in SPLITTINGS.items()
        if splitting.pre_tokenizer().pre_tokenize_str(_PROBE) == words
        and splitting.whole_words == bpe.get("ignore_merges")
    ]
    if not names:
        raise ValueError("gguf_file: needs a byte-level BPE tokenizer with a known pre-tokenizer")
    tokens = [codec.id_to_token(index) for index in range(vocab_size)]
    types = [TokenType.NORMAL if token else TokenType.UNUSED for token in tokens]
    for index, added in codec.get_added_tokens_decoder().items():
        types[index] = TokenType.CONTROL if added.special else TokenType.USER_DEFINED
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(names[0])
    writer.add_token_list([token or f"[PAD{index}]" for index, token in enumerate(tokens)])
    writer.add_token_types([int(kind) for kind in types])
    writer.add_token_merges([" ".join(pair) for pair in bpe["merges"]])
    writer.add_add_bos_token(bool(tokenizer.encode("")))
    if "bos_token" in tokenizer.special:
        writer.add_bos_token_id(codec.token_to_id(tokenizer.special["bos_token"]))
    adders = (writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id)
    for add, token in zip(adders, sorted(eos_ids), strict=False):
        add(token)
    if tokenizer.chat_template:
        writer.add_chat_template(tokenizer.chat_template)


def _quantize(source: Path, target: Path, type: str) -> None:
    import llama_cpp
    from llama_cpp._logger import set_verbose

    set_verbose(False)  # else it prints a line for each tensor
    parameters = llama_cpp.llama_model_quantize_default_params()
    parameters.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{type}")
    if llama_cpp.llama_model_quantize(os.fsencode(source), os.fsencode(target), ctypes.pointer(parameters)):
        raise ValueError(f"gguf_file: llama.cpp could not quantize {source} to {type}")
