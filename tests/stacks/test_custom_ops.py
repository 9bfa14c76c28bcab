"""`torch.ops.wootz`, and the arrays of other libraries."""

import importlib.util
import shutil

import numpy as np
import pytest
import torch

import wootz as wz
from wootz.core.arrays import to_torch, torch_type
from wootz.core.op import OPS
from wootz.testing.checker import table
from wootz.torch import custom_ops
from wootz.torch.schemas import overloads

torch.manual_seed(0)
X, W, Q = torch.randn(3, 32).bfloat16(), torch.randn(5, 32), torch.randn(1, 3, 2, 8)
CACHE, IDS, ONE = torch.randn(2, 4, 2, 8), torch.tensor([2, 0, 1]), torch.tensor([3])
PACKED = custom_ops.WEIGHTS.setdefault(7, wz.quantize(W, "q4_0"))
needs_inductor = pytest.mark.skipif(not shutil.which("c++"), reason="torch.compile needs a C++ compiler")
OVERLOADS = {each.name: each for op in OPS.values() for each in overloads(op)}
CALLS = {
    "rms_norm": ((X, W[0]), {"round_normed": torch.bfloat16, "out_dtype": torch.float32}),
    "add_rms_norm": ((X, W[:3], W[0]), {"eps": 0.1}),
    "linear": ((X, W, W[:, 0]), {}),
    "linear.packed": ((X, 7), {"activations": "int8"}),
    "embedding": ((W, IDS), {}),
    "embedding.packed": ((7, IDS), {"out_dtype": torch.float16}),
    "rope": ((Q, W[:, :4], W[:, 4:8], IDS), {"interleaved": True}),
    "attention": ((Q, Q.flip(1), Q), {"causal": True, "window": 2, "kv_lens": ONE}),
    "paged_attention": ((Q[0], CACHE, CACHE.flip(0), IDS[None, 1:], ONE, ONE), {"softcap": 3.0}),
    "write_kv": ((Q[0], Q[0].flip(0), CACHE.clone(), CACHE.clone(), IDS), {}),
    **dict.fromkeys(("silu", "argmax", "log_softmax"), ((X,), {})),
    **dict.fromkeys(("silu_mul", "gelu_mul", "add", "mul"), ((X, W[:3]), {})),
    **dict.fromkeys(("add.scalar", "mul.scalar", "softcap"), ((X, 2.0), {})),
    **dict.fromkeys(("sigmoid", "softplus", "relu"), ((X,), {})),
    "sigmoid_mul": ((X[:, :1], X), {}),
    "layer_norm": ((X, W[0], W[1]), {"eps": 0.1}),
    "causal_conv1d": ((Q[0, :, 0], W[:2, :8].T, torch.randn(3, 1, 8)), {"slots": IDS, "activation": "silu"}),
    "gated_delta_rule": ((Q[0], Q[0].flip(0), Q[0], -X[:, :2].abs(), X[:, 2:4], torch.randn(3, 2, 8, 8)), {}),
    "ssm_scan": ((Q[0], X[:, :2].abs(), -W[0, :2].abs(), Q[0], Q[0], torch.randn(1, 2, 8, 8)), {"q_lens": ONE}),
    "gelu": ((X.T,), {"approximate": "none"}),
    "softmax": ((X,), {"axis": 0}),
    "copy": ((X,), {"out_dtype": torch.float16}),
    "sample": ((X,), {"top_k": 4, "seed": 1}),
    "sample.per_row": ((X,), {"temperature": W[0, :3].abs(), "seed": IDS}),
}


def overload(name):
    return getattr(getattr(torch.ops.wootz, name.partition(".")[0]), name.partition(".")[2] or "default")


def as_tensor(value):
    if isinstance(value, np.dtype):
        return torch_type(value)
    return to_torch(value.copy()) if isinstance(value, np.ndarray) else value


def calls_of(chosen):
    """Yields the arguments of the checker's small cases that this overload takes, one case of each kind."""
    op, schema = chosen.op, overload(chosen.name)._schema
    tensors = {argument.name: "Tensor" in str(argument.type) for argument in schema.arguments}
    required = {argument.name for argument in schema.arguments if not argument.has_default_value()}
    kinds = set()
    for case in table(op.name).values():
        given = {name: value for name, value in case.arguments.items() if name != chosen.flag}
        if case.kind in kinds or case.raises or not case.small or not required <= given.keys() <= tensors.keys():
            continue
        made = case.make(op, np.random.default_rng(0)).arguments
        if tuple(name for name in given if isinstance(made[name], wz.Weight)) != chosen.weights:
            continue
        if all(isinstance(made[name], np.ndarray) == tensors[name] for name in given):
            kinds.add(case.kind)
            yield {name: as_tensor(made[name]) for name in given}


@pytest.mark.parametrize("name", OVERLOADS)
def test_the_compiler_foresees_each_results_shape_and_type(name):
    calls = list(calls_of(OVERLOADS[name]))
    assert calls
    for call in calls:
        numbers = {key: custom_ops.number_of(call[key]) for key in OVERLOADS[name].weights}
        with wz.use_backend("reference"):
            torch.library.opcheck(overload(name), (), call | numbers, test_utils="test_faketensor")


@pytest.mark.parametrize("name", CALLS)
def test_opcheck(name):
    assert set(torch.library.opcheck(overload(name), *CALLS[name]).values()) == {"SUCCESS"}


@pytest.mark.slow
@needs_inductor
def test_all_compile_into_one_graph_and_give_the_ops_results():
    recurrent = ("causal_conv1d", "gated_delta_rule", "ssm_scan")

    def run(function_of):
        caches = CACHE.clone(), CACHE.clone()
        function_of("write_kv")(Q[0], Q[0].flip(0), *caches, IDS)
        results = [*caches]
        for name, (given, named) in CALLS.items():
            if name in recurrent:  # their last argument is state, which they update
                results.append(state := given[-1].clone())
                results.append(function_of(name)(*given[:-1], state, **named))
            elif name != "write_kv":
                results.append(function_of(name)(*given, **named))
        return results

    def plain(name):
        function = getattr(wz, name.partition(".")[0])
        return lambda *given, **named: function(*(PACKED if type(x) is int else x for x in given), **named)

    overloads = {name: overload(name) for name in CALLS}
    compiled = torch.compile(lambda: run(lambda name: overloads[name]), fullgraph=True)
    torch.testing.assert_close(compiled(), run(plain), rtol=0, atol=0)


@pytest.mark.slow
@needs_inductor
def test_unseeded_draws_stay_apart_when_compiled():
    draw_twice = torch.compile(lambda x: (torch.ops.wootz.sample(x), torch.ops.wootz.sample(x)), fullgraph=True)
    assert not torch.equal(*draw_twice(torch.zeros(8, 1000)))


def test_a_trace_follows_the_custom_ops_and_refuses_the_others():
    x = torch.linspace(-1, 1, 8)
    assert torch.equal(torch.jit.trace(lambda x: torch.ops.wootz.silu(x), x)(2 * x), wz.silu(2 * x))
    with pytest.raises(ValueError, match="silu: x is being traced"):
        torch.jit.trace(lambda x: wz.silu(x), x)


def test_an_input_that_requires_grad_is_an_error():
    x = torch.ones(4, requires_grad=True)
    for function in (torch.ops.wootz.silu, torch.compile(lambda x: torch.ops.wootz.silu(x), fullgraph=True)):
        with pytest.raises(Exception, match="requires grad"):
            function(x)
    with torch.no_grad():
        assert not torch.ops.wootz.silu(x).requires_grad


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize(("library", "kind"), [("jax.numpy", "ndarray"), ("mlx.core", "array")])
def test_jax_and_mlx_arrays(run_python, library, kind, dtype):
    if not importlib.util.find_spec(package := library.partition(".")[0]):
        pytest.skip(f"needs {package}")
    # In a process of its own: JAX's threads do not survive the forks of other tests.
    script = f"""
import numpy as np, wootz as wz, {library} as xp
x = xp.array(np.arange(24, dtype=np.float32).reshape(3, 8) / 7).astype(xp.{dtype})
for given in (x, x.T):
    y = wz.rms_norm(given, given[0] + 1)
    assert isinstance(y, xp.{kind}) and y.dtype == x.dtype
    wz.testing.assert_matches("rms_norm", y, given, given[0] + 1)
rows = wz.embedding(wz.pack(x), xp.array([2, 0]))
assert isinstance(rows, xp.{kind}) and (rows[0] == x[2]).all()
print(wz.argmax(x).tolist())
"""
    assert run_python(script) == str(np.full(3, 7).tolist())
