"""A user's program, written for the release, that prints its results as JSON: `python program.py MODEL_FOLDER`.

It stands for code that we cannot edit, so a change to wootz is never a reason to change it.
"""

import contextlib
import io
import json
import sys

import numpy as np
import torch

import wootz as wz
import wootz.torch
from wootz.cli import main

rng = np.random.default_rng(0)


def normal(*shape):
    return rng.standard_normal(shape, np.float32)


def a_layer():
    x, residual, positions = normal(6, 64), normal(6, 64), np.arange(6)
    normed, _ = wz.add_rms_norm(x, residual, normal(64), sum_out=residual)
    q, k, v = wz.linear(normed, wz.pack(normal(192, 64) / 8)).reshape(6, 3, 2, 32).transpose(1, 0, 2, 3)
    cos, sin = wz.rope_tables(32, 8, theta=500.0)
    q, k = wz.rope(q, cos, sin, positions), wz.rope(k, cos, sin, positions)
    k_cache, v_cache = np.zeros((2, 2, 4, 2, 32), np.float32)
    wz.write_kv(k, v, k_cache, v_cache, positions)
    paged = wz.paged_attention(q, k_cache, v_cache, [[0, 1]], [6], [6], window=4)
    dense = wz.attention(q[None], k[None], v[None], causal=True, softcap=3.0)
    table = wz.quantize(normal(40, 64), "q4_0")
    logits = wz.linear(wz.silu_mul(paged.reshape(6, 64), wz.embedding(table, positions)), table)
    return {
        "residual": residual,
        "attention": dense,
        "log_softmax": wz.log_softmax(logits),
        "sample": wz.sample(logits, temperature=2.0, top_k=20, top_p=0.9, seed=1),
        "weight": [table.shape, table.format, table.device],
    }


def a_graph():
    x, head = np.zeros(64, np.float32), wz.pack(np.eye(64, dtype=np.float32))
    with wz.capture() as graph:
        token = wz.argmax(wz.linear(wz.rms_norm(x), head))
    x[7] = 1
    graph.replay()
    return {"replayed": token}


def a_model(folder):
    model = wz.llm.load(folder, kv_dtype="float32", max_context=64)
    chat = [{"role": "user", "content": "The ferry"}]
    ids, sequence = model.encode(chat), model.sequence()
    sequence.feed([*ids, 5])
    sequence.truncate(len(ids))
    stream = model.stream(chat, max_tokens=6, temperature=0)
    stream.prepare()
    every_option = {"temperature": [0, 0.8], "top_k": 30, "top_p": 0.9, "min_p": 0.01, "repetition_penalty": 1.2}
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        status = main(["generate", "Once", "--raw", "--model", folder, "--max-tokens", "4"])
    return {
        "model": [model.vocab_size, model.max_context, sorted(model.eos_ids), ids, model.decode(ids)],
        "logits": model.logits(ids),
        "feed": sequence.feed([9]),
        "stream": ["".join(stream), stream.prompt_tokens, stream.new_tokens],
        "statistics": [stream.prefill_seconds > 0, stream.decode_seconds > 0],
        "generate": model.generate(["One", "Two"], max_tokens=6, stop="\n", seed=1, **every_option),
        "command": [status, printed.getvalue()],
    }


def in_torch():
    x, weight = torch.from_numpy(normal(3, 64)), torch.from_numpy(normal(64))
    return {"custom op": torch.ops.wootz.rms_norm(x, weight, eps=0.5).numpy(), "tensor": wootz.gelu(x).numpy()}


def an_own_kernel():
    def softcap(x, cap):
        return np.float32(cap) * np.tanh(x.astype(np.float32) / np.float32(cap))

    wz.register_backend("mine", {"softcap": softcap})
    x = normal(8)
    with wz.use_backend("mine"):
        wz.testing.assert_matches("softcap", wz.softcap(x, 2.0), x, 2.0)
        chosen = wz.explain("softcap", x, 2.0).backend
    right = wz.testing.check("softcap", softcap, small=True, case="widths")
    wrong = wz.testing.check("softcap", lambda x, cap: x, small=True, fail_fast=True)
    return {"own kernel": [chosen, right.passed, right.op, wrong.passed, wrong.failures[0].outcome]}


results = a_layer() | a_graph() | a_model(sys.argv[1]) | in_torch() | an_own_kernel()
print(json.dumps(results, default=lambda x: {"dtype": x.dtype.name, "values": x.tolist()}))
