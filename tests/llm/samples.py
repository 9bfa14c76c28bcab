"""The texts, models and oracles that the tests share."""

import functools
import json
from pathlib import Path

import gguf
import numpy as np
import tokenizers
import torch
import transformers
from hypothesis import strategies
from tokenizers import decoders, models, pre_tokenizers, trainers

from wootz.bench.gguf_files import finish

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXTS = {path.stem: path.read_text("utf-8") for path in sorted(Path(__file__).parent.glob("texts/*.txt"))}
AWKWARD = [
    "Crème brûlée, señor? Ångström's naïve cafe\u0301 in Łódź",
    "Order 1234567 costs $3.14, or ½ of 2²; call 020 7946 0018",
    "Ship it 🚀🚀 👩\u200d👩\u200d👧 🇳🇴!",
    "def f(x):\n\tif x  >=  10:\r\n        return {'camelCase': x}  // path/to/\n\n\n",
    "東京は晴れです。Привет, мир! مرحبا",
    "I'LL say IT'SSSSSS DONE, they'Re not   ",
    "Look in:\n/usr/lib;\n/opt",
    "  two spaces first",
]
TEMPLATE = (
    "{% for message in messages %}{{ bos_token + message.role + ': ' + message.content + eos_token }}"
    "{% endfor %}{% if add_generation_prompt %}{{ bos_token }}assistant:{% endif %}"
)
TINY = {
    "vocab_size": 400,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1280,
    "initializer_range": 0.15,
    "eos_token_id": 2,
}


@functools.cache
def tiny_tokenizer():
    codec = tokenizers.Tokenizer(models.BPE())
    codec.pre_tokenizer, codec.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=TINY["vocab_size"],
        special_tokens=["<pad>", "<s>", "</s>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    codec.train_from_iterator(TEXTS.values(), trainer)
    return codec


def letters(text):
    """A token for each character, or for each byte of one."""
    return [token for character in text for token in tiny_tokenizer().encode(character).ids]


def random_llama(**changes):
    torch.manual_seed(0)
    llama = transformers.LlamaForCausalLM(transformers.LlamaConfig(**TINY | changes)).eval()
    for name, parameter in llama.named_parameters():
        if "norm" in name:
            parameter.data.uniform_(0.5, 1.5)
    return llama


def reciting_llama(ids):
    """A model that follows each of these distinct tokens with the next, whatever came before."""
    assert len(set(ids)) == len(ids)
    llama = random_llama().requires_grad_(False)
    for layer in llama.model.layers:
        layer.self_attn.o_proj.weight.zero_()
        layer.mlp.down_proj.weight.zero_()
    llama.model.norm.weight.fill_(1)
    llama.lm_head.weight.zero_()
    llama.lm_head.weight[ids[1:]] = llama.model.embed_tokens.weight[ids[:-1]]
    return llama


def save(llama, folder, **options):
    llama.save_pretrained(folder, **options)
    tiny_tokenizer().save(str(folder / "tokenizer.json"))
    settings = {"chat_template": TEMPLATE, "bos_token": "<s>", "eos_token": {"content": "</s>"}}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def split_gguf(whole, target, extra=None, **options):
    """Writes a Llama file again in parts, with `extra` tensors as `(data, type)`, and gives their paths."""
    reader, writer = gguf.GGUFReader(whole), gguf.GGUFWriter(target, "llama", **options)
    for key, field in reader.fields.items():
        if not key.startswith(("GGUF.", "general.architecture")):
            writer.add_key_value(key, field.contents(), field.types[0])
    tensors = {tensor.name: (tensor.data, tensor.tensor_type) for tensor in reader.tensors}
    for name, (data, kind) in (tensors | (extra or {})).items():
        writer.add_tensor(name, data, raw_dtype=kind)
    finish(writer)
    return sorted(target.parent.glob(f"{target.stem}-*-of-*.gguf"))


def generated_texts(*tokens):
    """Gives a strategy for texts of these tokens, of what patterns turn on, and of any other character."""
    marks = [*" \n\r\t'sS\u017féÉaZ09./-~▁\0\v\x1c\x85\xa0\u3000\u0301\u200d東は한。½", "'LL", "'re", " the", *tokens]
    runs = strategies.builds(str.__mul__, strategies.sampled_from(" \n1a"), strategies.integers(2, 40))
    # Libraries differ on the characters that their Unicode does not have yet.
    others = strategies.characters(exclude_categories=["Cn", "Cs"], max_codepoint=0x2FFF)
    pieces = strategies.one_of(strategies.sampled_from(marks), strategies.sampled_from(AWKWARD), runs, others)
    return strategies.lists(pieces, max_size=12).map("".join)


def edit_json(path, **changes):
    """Set keys, or with `...` remove them."""
    settings = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in settings.items() if value is not ...}))


def random_ids(count, seed=0):
    return np.random.default_rng(seed).integers(3, TINY["vocab_size"], count).tolist()


def oracle_logits(llama, ids):
    with torch.no_grad():
        return llama(torch.tensor([ids])).logits[0].numpy()


def assert_close(logits, expected, share=1e-4):
    """To a share of the largest magnitude."""
    assert logits.dtype == np.float32
    np.testing.assert_allclose(logits, expected, rtol=0, atol=share * np.abs(expected).max(), strict=True)


def token_kls(truth, logits):
    """Of each row of `logits` from that of `truth`."""
    p, q = (torch.from_numpy(np.asarray(rows, np.float64)).log_softmax(-1) for rows in (truth, logits))
    return (p.exp() * (p - q)).sum(-1)


def mean_kl(truth, logits):
    return token_kls(truth, logits).mean().item()
