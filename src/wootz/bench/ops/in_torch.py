"""The ops as torch's users write them, on any device. Each takes the torch module first."""

from typing import Any

EPS = 1e-6
TEMPERATURE, TOP_K, TOP_P = 0.8, 40, 0.95


def rms_norm(torch: Any, x: Any, weight: Any) -> Any:
    return torch.rms_norm(x, weight.shape, weight, EPS)


def add_rms_norm(torch: Any, x: Any, residual: Any, weight: Any) -> Any:
    summed = x + residual
    return torch.rms_norm(summed, weight.shape, weight, EPS), summed


def silu_mul(torch: Any, gate: Any, up: Any) -> Any:
    return torch.nn.functional.silu(gate).mul_(up)


def gelu_mul(torch: Any, gate: Any, up: Any) -> Any:
    return torch.nn.functional.gelu(gate, approximate="tanh").mul_(up)


def rope(torch: Any, x: Any, cos: Any, sin: Any) -> Any:
    a, b = x.chunk(2, -1)
    return torch.cat([(a * cos).addcmul_(b, sin, value=-1), (b * cos).addcmul_(a, sin)], -1)


def linear(torch: Any, x: Any, weight: Any) -> Any:
    return torch.nn.functional.linear(x, weight)


def prompt_attention(torch: Any, q: Any, k: Any, v: Any) -> Any:
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)


def token_attention(torch: Any, q: Any, k: Any, v: Any) -> Any:
    """A group's heads pose as one head's tokens, so that each key is read only once."""
    return torch.nn.functional.scaled_dot_product_attention(q, k, v)


def argmax(torch: Any, x: Any) -> Any:
    return x.argmax(-1)


def sample(torch: Any, x: Any) -> Any:
    # One search of the running sum: `torch.multinomial` would draw a number for every token.
    sums = torch.softmax(x.float() / TEMPERATURE, -1).cumsum_(-1)
    return torch.searchsorted(sums, torch.rand(len(x), 1, device=x.device) * sums[:, -1:])


def sample_top(torch: Any, x: Any) -> Any:
    values, ids = x.topk(TOP_K)
    shares = torch.softmax(values.float() / TEMPERATURE, -1)
    shares = shares.masked_fill(shares.cumsum(-1) - shares >= TOP_P, 0)
    return ids.gather(-1, torch.multinomial(shares, 1))
