"""Check torch's own CPU ops: `python examples/check_torch.py [OP ...]`.

Each function gives one torch op the signature of the wootz op, and declines what torch does not offer.
"""

import sys

import torch
import torch.nn.functional as F

import wootz as wz


def require_one_type(*tensors):
    if len({tensor.dtype for tensor in tensors if tensor is not None}) > 1:
        raise NotImplementedError("mixed types")


def rms_norm(x, weight=None, *, eps):
    require_one_type(x, weight)
    return F.rms_norm(x, x.shape[-1:], weight, eps)


def linear(x, weight, bias=None):
    require_one_type(x, weight, bias)
    return F.linear(x, weight, bias)


def embedding(table, ids):
    return F.embedding(ids, table)


def attention(q, k, v, *, causal, scale=None, mask=None):
    require_one_type(q, k, v)
    if causal and mask is not None:
        raise NotImplementedError("causal with a mask")
    q, k, v = (tensor.transpose(1, 2) for tensor in (q, k, v))
    mask = None if mask is None else mask.expand(*q.shape[:3], k.shape[2])
    y = F.scaled_dot_product_attention(q, k, v, mask, is_causal=causal, scale=scale, enable_gqa=True)
    return y.transpose(1, 2)


def silu(x):
    return F.silu(x)


def silu_mul(gate, up):
    require_one_type(gate, up)
    return F.silu(gate) * up


def gelu(x, *, approximate):
    return F.gelu(x, approximate=approximate)


def softmax(x, *, axis):
    return torch.softmax(x, axis)


def log_softmax(x, *, axis):
    return torch.log_softmax(x, axis)


def argmax(logits):
    return torch.argmax(logits, -1)


FUNCTIONS = (rms_norm, linear, embedding, attention, silu, silu_mul, gelu, softmax, log_softmax, argmax)

if __name__ == "__main__":
    for function in FUNCTIONS:
        if function.__name__ in sys.argv[1:] or len(sys.argv) == 1:
            print(wz.testing.check(function.__name__, function, arrays="torch"), end="\n\n", flush=True)
