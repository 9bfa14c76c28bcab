"""Calls that between them reach every kernel template, planned for a large GPU that need not be there."""

from dataclasses import replace

import numpy as np

import wootz as wz
from wootz.backends.cuda import fusion, planning
from wootz.backends.cuda.kernels.transfer import fills
from wootz.backends.cuda.program import Launch, Traits
from wootz.backends.cuda.tiles import pack_tiles
from wootz.backends.gpu import layouts
from wootz.core.quantized import Quantized
from wootz.core.weight import shaped, unpacked
from wootz.dispatch import calls
from wootz.testing.cases.weights import coded


def empty(shape, dtype="float16"):
    return np.empty(shape, dtype)


def _on_device(spec, operand):
    if spec is None or not spec.layout:
        return spec and replace(spec, device="cuda:0")
    plain = unpacked(operand)
    layout = pack_tiles(plain)[0] if isinstance(plain, Quantized) else layouts.DenseRows(plain.shape, plain.dtype)
    return replace(spec, device="cuda:0", layout=shaped(spec.shape, layout, None)[0])


def launches_of(function, architecture=90):
    """Those of the ops that `function` calls on host arrays, were these on the device."""
    found = []

    def note(op, arguments, options, _, out_dtype):
        call = calls.validate(op, operands := calls.as_operands(op, arguments), options, out_dtype)
        specs = dict(zip(call.specs, map(_on_device, call.specs.values(), operands), strict=True))
        program = planning.plan(replace(call, specs=specs, device="cuda:0"), Traits(architecture, 132, False))
        found.extend(step for step in program.steps[True] if isinstance(step, Launch))

    with calls.intercepted(note):
        function()
    return found


def _weight(format, rows=256):
    return coded(format, (rows, 256)).make(np.random.default_rng(0))


def _hot_attention():
    for dim in (64, 128, 256):
        q, k = empty((1, 2048, 32, dim), "bfloat16"), empty((1, 2048, 8, dim), "bfloat16")
        wz.attention(q, k, k, causal=True, softcap=50.0)  # which is flash.cu's on any GPU
    q, latent, pages = empty((1, 16, 576)), empty((64, 64, 1, 576)), np.arange(64)[None]
    wz.paged_attention(q, latent, latent[..., :512], pages, [4096])
    q, codes, scales = empty((1, 32, 128)), empty((64, 64, 8, 128), "int8"), empty((64, 64, 8, 1), "float32")
    wz.paged_attention(q, codes, codes, pages, [4096], k_scales=scales, v_scales=scales)
    wz.merge_attention(q, q[..., 0], q, q[..., 0])


def hot_calls():
    """What models spend their time on."""
    x, wide, brain = (empty((512, 4096), dtype) for dtype in ("float16", "float32", "bfloat16"))
    wz.rms_norm(x, x[0]), wz.rms_norm(wide, wide[0]), wz.softmax(x), wz.argmax(x)
    wz.add_rms_norm(brain, brain, brain[0]), wz.add_rms_norm(x, wide, wide[0])
    wz.layer_norm(x, x[0], x[0]), wz.silu_mul(brain, brain), wz.gelu(wide), wz.mul(x, 2.0)
    for weight in (wz.pack(empty((256, 256))), _weight("Q4_0")):
        wz.linear(x[:1, :256], weight), wz.linear(x[:16, :256], weight), wz.linear(x[:, :256], weight)
    wz.linear(wide[:1], wide), wz.linear(wide, wide), wz.linear(wide[:1, :256], _weight("Q4_K"))
    for format, rows in (("Q4_K", 16), ("Q6_K", 8), ("gptq", 32), ("Q2_K", 1), ("fp8", 16)):
        wz.linear(brain[:rows, :256], _weight(format))
    wz.linear(brain[:64], brain), wz.linear(wide[:8, :256], _weight("Q4_K"), activations="mxint8")
    experts = wz.Weight(*shaped((4, 64, 256), (flat := _weight("MXFP4"))._layout, flat._data))
    for tokens in (1, 512):
        wz.expert_linear(brain[:tokens, :256], experts, np.zeros((tokens, 2), np.int32))
    wz.embedding(_weight("Q5_0"), [0]), wz.embedding(brain, [0], out_dtype="float32")
    for dim, dtype in ((64, "float16"), (128, "bfloat16"), (256, "float16"), (128, "float32")):
        q, cache = empty((512, 32, dim), dtype), empty((64, 64, 8, dim), dtype)
        wz.attention(q[None], cache[:1], cache[:1], causal=True), wz.attention(q[None, :1], cache[:1], cache[:1])
    _hot_attention()
    (
        wz.rope(q, wide[:, :64], wide[:, :64], [0]),
        wz.rope(x.reshape(512, 32, 128), wide[:, :64], wide[:, :64], [0], interleaved=True),
    )
    wz.write_kv(q[:1, :8], q[:1, :8], *[empty(cache.shape)] * 2, [0])


def _calls_of_experts_and_recurrent_layers(x):
    heads, state = x.reshape(70, 5, 10), empty((70, 5, 10, 10), "float32")
    wz.route(x, 2), wz.weighted_sum(heads, x[:, :5]), wz.causal_conv1d(x, x[:50, :4], empty((70, 3, 50), "float32"))
    wz.gated_delta_rule(heads, heads, heads, x[:, :5], x[:, :5], state)
    wz.ssm_scan(heads, x[:, :5], x[0, :5], heads, heads, state)


def other_calls():
    x, q, odd = empty((70, 50)), empty((40, 4, 50)), empty((8, 64, 4, 50))
    (
        wz.add_rms_norm(x, x, x[0]),
        wz.rms_norm(x, axis=0),
        wz.softmax(x),
        wz.log_softmax(x, axis=0),
        wz.add(x[:, ::2], x[:, ::2]),
    )
    _calls_of_experts_and_recurrent_layers(x)
    wz.linear(x[:2], x), wz.linear(x, x), wz.embedding(x, [0]), wz.argmax(x), wz.sample(x), wz.copy(empty(3, "int32"))
    wz.rope(q, x[:, :5], x[:, :5], [0]), wz.write_kv(q[:1], q[:1], odd, odd, [0])
    wz.paged_attention(q, odd, odd, [[0, 1]], [1], [1]), wz.paged_attention(q[:1], odd, odd, [[0, 1]], [1])


def _joined(architecture):
    heads, table, cache = empty((1, 40, 128)), empty((512, 64), "float32"), empty((64, 64, 8, 128))

    def calls():
        wz.rope(heads, table, table, [0]), wz.write_kv(heads[:, :8], heads[:, :8], cache, cache.copy(), [0])

    return fusion.joined(*(fusion.Node(launch, [0] * 16, []) for launch in launches_of(calls, architecture))).launch


def catalogue(architecture):
    """By kernel: a launch of it, and whether it is hot."""
    others = [*launches_of(other_calls, architecture), *(launch for *_, launch in fills(4096))]
    hot = [*launches_of(hot_calls, architecture), _joined(architecture)]
    return {launch.kernel: (launch, is_hot) for is_hot, some in enumerate((others, hot)) for launch in some}
