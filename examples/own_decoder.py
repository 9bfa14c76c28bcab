"""A Llama decoder of one's own, from the ops: `python examples/own_decoder.py FOLDER 1 2 3` continues those ids."""

import json
import sys
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

import wootz as wz


class Decoder:
    """`shard(name, matrix)` and `total(update)` are for an engine that splits the layers among processes."""

    def __init__(self, folder, context=256, shard=lambda name, matrix: matrix, total=lambda update: update):
        self.config = config = json.loads(Path(folder, "config.json").read_text())
        tensors = {name.removeprefix("model."): x for name, x in load_file(Path(folder, "model.safetensors")).items()}
        self.w = {name: wz.pack(shard(name, x)) if x.ndim == 2 else x for name, x in tensors.items()}
        self.eps, self.total, self.length = config["rms_norm_eps"], total, 0
        self.dim = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
        rope = config.get("rope_scaling") or config.get("rope_parameters")
        self.tables = wz.rope_tables(self.dim, context, theta=config.get("rope_theta"), scaling=rope)
        kv_heads = self.w["layers.0.self_attn.k_proj.weight"].shape[0] // self.dim
        self.caches = wz.zeros((config["num_hidden_layers"], 2, 1, context, kv_heads, self.dim), "float32")  # one page

    def feed(self, ids):
        """The logits after these tokens."""
        positions = np.arange(self.length, self.length + len(ids))
        self.length += len(ids)
        x = wz.embedding(self.w["embed_tokens.weight"], ids, out_dtype="float32")
        for number, caches in enumerate(self.caches):
            w = {name.split(".")[-2]: x for name, x in self.w.items() if name.startswith(f"layers.{number}.")}
            h = wz.rms_norm(x, w["input_layernorm"], eps=self.eps)
            q, k, v = (wz.linear(h, w[f"{name}_proj"]).reshape(len(ids), -1, self.dim) for name in "qkv")
            wz.write_kv(wz.rope(k, *self.tables, positions), v, *caches, slots=positions)
            h = wz.paged_attention(wz.rope(q, *self.tables, positions), *caches, [[0]], [self.length], [len(ids)])
            update = self.total(wz.linear(h.reshape(len(ids), -1), w["o_proj"]))
            h, x = wz.add_rms_norm(update, x, w["post_attention_layernorm"], eps=self.eps)
            x = wz.add(x, self.mlp(h, w))
        head = self.w.get("lm_head.weight", self.w["embed_tokens.weight"])
        return wz.linear(wz.rms_norm(x[-1], self.w["norm.weight"], eps=self.eps), head)

    def mlp(self, h, w):
        h = wz.silu_mul(wz.linear(h, w["gate_proj"]), wz.linear(h, w["up_proj"]))
        return self.total(wz.linear(h, w["down_proj"]))

    def generate(self, ids, count=8):
        tokens = []
        for _ in range(count):
            tokens.append(int(wz.argmax(self.feed(tokens[-1:] or ids))))
        return tokens


if __name__ == "__main__":
    print(*Decoder(sys.argv[1]).generate(list(map(int, sys.argv[2:]))))
