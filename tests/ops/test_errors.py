"""Bad input gets an error that names op, argument, requirement and what arrived, before anything is written."""

import re

import numpy as np
import pytest
import torch

import wootz as wz


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


X, TABLE, Q, KV, CACHE = ones(2, 8), ones(5, 4), ones(1, 2, 4, 8), ones(1, 3, 2, 8), ones(3, 4, 2, 8)
GOOD = {
    "rms_norm": {"x": X},
    "add_rms_norm": {"x": X, "residual": X},
    "linear": {"x": X, "weight": ones(3, 8)},
    "embedding": {"table": TABLE, "ids": [0, 4]},
    "rope": {"x": Q, "cos": TABLE, "sin": TABLE, "positions": [0, 1]},
    "attention": {"q": Q, "k": KV, "v": KV},
    "paged_attention": {
        "q": Q[0],
        "k_cache": CACHE,
        "v_cache": CACHE,
        "page_table": [[0, 1], [2, 9]],
        "kv_lens": [5, 4],
    },
    "gelu": {"x": X},
    "silu_mul": {"gate": X, "up": X},
    "add": {"a": X, "b": 1.0},
    "softcap": {"x": X, "cap": 1.0},
    "softmax": {"x": X},
    "copy": {"x": ones(2, dtype=np.int32)},
    "argmax": {"logits": X},
    "sample": {"logits": X},
}
BAD = [
    ("rms_norm", {"weight": ones(4)}, ValueError, "weight needs shape (8,) to match axis -1 of x, got (4,)"),
    ("rms_norm", {"x": ones(2, 8, dtype=np.int32)}, TypeError, "bfloat16 or float64, got int32"),
    ("rms_norm", {"x": X.astype(">f4")}, TypeError, "got >f4"),
    ("rms_norm", {"x": X.tolist()}, TypeError, "x needs to be an array, got list"),
    ("rms_norm", {"x": None}, TypeError, "x needs to be an array, got None"),
    ("rms_norm", {"x": np.ma.array(X)}, TypeError, "got a masked one"),
    ("rms_norm", {"x": torch.ones(2, 8, requires_grad=True)}, ValueError, "x requires grad"),
    ("rms_norm", {"axis": 2}, ValueError, "axis needs to be from -2 to 1"),
    ("rms_norm", {"axis": 1.0}, TypeError, "axis needs to be an integer, got 1.0"),
    ("rms_norm", {"eps": -1}, ValueError, "eps needs to be at least 0"),
    ("rms_norm", {"eps": float("nan")}, ValueError, "eps needs to be finite"),
    ("rms_norm", {"eps": np.float16("inf")}, ValueError, "eps needs to be finite"),
    ("rms_norm", {"eps": [1e-6]}, TypeError, "eps needs to be a number"),
    ("rms_norm", {"round_normed": "float16"}, ValueError, "round_normed needs a weight"),
    ("rms_norm", {"out_dtype": "int8"}, TypeError, "out_dtype needs to be float32"),
    ("rms_norm", {"out_dtype": "float16"}, TypeError, "out needs type float16, got float32"),
    ("rms_norm", {"backend": "abacus"}, wz.UnsupportedError, "abacus is not a backend here"),
    ("rms_norm", {"x": X.astype(float), "backend": "cpu"}, wz.UnsupportedError, "cpu does not compute in float64"),
    ("add_rms_norm", {"residual": ones(8)}, ValueError, "residual needs shape (2, 8) to match x, got (8,)"),
    ("add_rms_norm", {"sum_out": ones(2, 8, dtype=np.float16)}, TypeError, "sum_out needs type float32"),
    ("linear", {"weight": ones(3, 7)}, ValueError, "weight needs shape (3, 8) to match the K of x, got (3, 7)"),
    ("linear", {"weight": wz.pack(ones(3, 7))}, ValueError, "weight needs shape (3, 8)"),
    ("linear", {"x": wz.pack(X)}, TypeError, "x needs to be an array, got Weight"),
    ("linear", {"bias": ones(8)}, ValueError, "bias needs shape (3,)"),
    ("linear", {"activations": "int4"}, ValueError, "activations needs to be 'exact', 'int8' or 'mxint8', got 'int4'"),
    ("embedding", {"ids": [0, 5]}, ValueError, "ids needs values from 0 to 4, the rows of table, got 5"),
    ("embedding", {"ids": np.array([-1, 0])}, ValueError, "got -1"),
    ("embedding", {"ids": [0.0, 1.0]}, TypeError, "ids needs to hold integers"),
    ("embedding", {"ids": [0, 2**70]}, ValueError, "at most 64 bits"),
    ("rope", {"positions": [0, 5]}, ValueError, "positions needs values from 0 to 4"),
    ("rope", {"positions": [0, 1, 2]}, ValueError, "positions needs to broadcast to (1, 2)"),
    ("rope", {"cos": ones(5, 5), "sin": ones(5, 5)}, ValueError, "cos needs at most 4 columns"),
    ("rope", {"interleaved": 1}, TypeError, "interleaved needs to be True or False"),
    ("attention", {"q": ones(1, 2, 3, 8)}, ValueError, "q needs a multiple of the 2 heads of k, got 3"),
    ("attention", {"v": ones(1, 4, 2, 8)}, ValueError, "v needs shape (1, 3, 2, 8)"),
    ("attention", {"window": 2}, ValueError, "window needs causal=True"),
    ("attention", {"window": 0, "causal": True}, ValueError, "window needs to be at least 1"),
    ("attention", {"kv_lens": [4]}, ValueError, "kv_lens needs values from 0 to 3"),
    ("attention", {"mask": ones(2, 3)}, TypeError, "mask needs type bool"),
    ("attention", {"mask": ones(3, 2, dtype=bool)}, ValueError, "mask needs to broadcast to (1, 4, 2, 3)"),
    ("paged_attention", {"kv_lens": [5, 5]}, ValueError, "page_table needs values from 0 to 2"),
    ("paged_attention", {"kv_lens": [9, 1]}, ValueError, "kv_lens needs values from 0 to 8"),
    ("paged_attention", {"q_lens": [2, 1]}, ValueError, "q_lens needs a sum of at most 2"),
    ("paged_attention", {"page_table": [[0, 1], [2]]}, ValueError, "page_table needs rows of one length"),
    ("gelu", {"approximate": "erf"}, ValueError, "approximate needs to be 'tanh' or 'none'"),
    ("silu_mul", {"up": ones(8)}, ValueError, "up needs shape (2, 8)"),
    ("add", {"b": ones(3, 2, 8)}, ValueError, "b needs to broadcast to (2, 8)"),
    ("softcap", {"cap": 0}, ValueError, "cap needs to be above 0"),
    ("softmax", {"x": ones()}, ValueError, "x needs shape [..., N], got ()"),
    ("copy", {"x": np.array([1, 2**31])}, ValueError, "which int32 holds"),
    ("copy", {"x": ones(2)}, TypeError, "out needs type float32"),
    ("argmax", {"logits": ones(2, 0)}, ValueError, "logits needs at least one id"),
    ("sample", {"temperature": -1.0}, ValueError, "temperature needs to be finite and at least 0, got -1.0"),
    ("sample", {"top_p": [0.5, 1.5]}, ValueError, "top_p needs to be from 0 to 1, got 1.5"),
    ("sample", {"top_k": 1.5}, TypeError, "top_k needs to hold integers"),
    ("sample", {"top_k": [1, 2, 3]}, ValueError, "top_k needs to broadcast to (2,)"),
    ("sample", {"repetition_penalty": 0}, ValueError, "repetition_penalty needs to be finite and above 0"),
    ("sample", {"history": [8]}, ValueError, "history needs values from -1 to 7"),
]  # fmt: skip


@pytest.mark.parametrize(("op", "change", "error", "text"), BAD, ids=[f"{case[0]}: {case[3]}" for case in BAD])
def test_bad_input(op, change, error, text):
    function = getattr(wz, op)
    good = function(**GOOD[op])
    out = np.full_like(good[0] if op == "add_rms_norm" else good, 77)
    with pytest.raises(error, match=f"^{op}: .*{re.escape(text)}"):
        function(**GOOD[op] | change, out=out)
    assert (out == 77).all()


def test_values_are_checked_against_an_output_that_is_not_given():
    with pytest.raises(ValueError, match="which int32 holds"):
        wz.copy(np.array([2**40 + 5]), out_dtype="int32")


def test_a_weight_is_no_array():
    with pytest.raises(TypeError, match="linear: x needs to be an array, got Weight"):
        wz.linear(wz.pack(X), X)


def test_a_bad_slot_leaves_the_caches_alone():
    caches = np.zeros((2, *CACHE.shape), np.float16)
    with pytest.raises(ValueError, match="write_kv: slots needs values from -1 to 11"):
        wz.write_kv(KV[0], KV[0], *caches, [0, 1, 12])
    with pytest.raises(ValueError, match="write_kv: v_cache needs to share no memory with k_cache"):
        wz.write_kv(KV[0], KV[0], caches[0], caches[0], [0, 1, 2])
    assert not caches.any()


def test_outputs_that_cannot_be_written():
    buffer, square = np.arange(24, dtype=np.float32).reshape(3, 8), ones(8, 8)
    repeated = np.lib.stride_tricks.as_strided(ones(8), (2, 8), (0, 4))
    wz.silu(buffer[:2], out=buffer.copy()[1:])  # the same signature, already planned, is still checked
    for call, text in [
        (lambda: wz.silu(buffer[:2], out=buffer[1:]), "out needs to be x itself or to share no memory with x"),
        (lambda: wz.silu(square, out=square.T), "out needs to be x itself"),
        (lambda: wz.linear(buffer, square, out=buffer), "out needs to share no memory with x"),
        (lambda: wz.rms_norm(buffer, buffer[0], out=buffer), "share no memory with weight"),
        (
            lambda: wz.add_rms_norm(X, X, out=buffer[:2], sum_out=buffer[:2]),
            "sum_out needs to share no memory with out",
        ),
        (lambda: wz.silu(X, out=np.frombuffer(bytes(64), np.float32).reshape(2, 8)), "out needs to be writable"),
        (lambda: wz.silu(X, out=repeated), "out needs distinct elements"),
        (lambda: wz.silu(X, out=buffer), r"out needs shape \(2, 8\), got \(3, 8\)"),
    ]:
        with pytest.raises(ValueError, match=text):
            call()
    assert buffer.ravel().tolist() == list(range(24))


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        ({"rotary_dim": 7}, "rotary_dim needs to be even"),
        ({"scaling": {"rope_type": "dynamic", "factor": 2}}, "rope_type needs to be .* got 'dynamic'"),
        ({"scaling": {"type": "linear"}}, "needs the key 'factor'"),
        ({"scaling": {"type": "proportional", "partial_rotary_factor": 2}}, "factor needs to be at most 1"),
        (
            {"scaling": {"type": "longrope", "original_max_position_embeddings": 8, "short_factor": [1.0]}},
            "short_factor needs a number for each of 4 pairs",
        ),
        ({"theta": 1e4, "scaling": {"rope_theta": 1e5}}, "theta needs to equal scaling's rope_theta"),
    ],
)
def test_bad_rope_tables(arguments, text):
    with pytest.raises(ValueError, match=f"rope_tables: .*{text}"):
        wz.rope_tables(**{"rotary_dim": 8, "max_positions": 4} | arguments)
