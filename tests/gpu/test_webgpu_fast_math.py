"""Metal compiles as if no float were NaN or infinite, and regroups arithmetic. These tests stand in for it."""

import re
from pathlib import Path

import numpy as np
import pytest
from gpu.samples import assert_right, normal, run

import wootz as wz
from wootz.backends.webgpu import kernels
from wootz.dispatch.state import plans

pytestmark = pytest.mark.usefixtures("webgpu")
SOURCES = {path.name: re.sub("//.*", "", path.read_text()) for path in Path(kernels.__file__).parent.glob("*.wgsl")}
CAST = "bitcast<vec4<u32>>(x)"


@pytest.fixture
def rewrite(webgpu, monkeypatch):
    """Replaces a piece of the text of every shader."""
    from wootz.backends.webgpu import shaders

    def rewrite(old, new, text=shaders.text):
        def rewritten(*arguments):
            assert old in text(*arguments)
            return text(*arguments).replace(old, new)

        monkeypatch.setattr(shaders, "text", rewritten)
        monkeypatch.setattr(webgpu, "_pipelines", {})
        plans.clear()

    yield rewrite
    plans.clear()


@pytest.mark.parametrize("op", [wz.rms_norm, wz.add_rms_norm, wz.layer_norm])
def test_a_norm_needs_no_infinity_to_rescue_a_row(rewrite, op):
    rewrite(CAST, f"select({CAST}, vec4(0u), ({CAST} & vec4(INFINITY)) == vec4(INFINITY))")  # it can never be seen
    x = (np.array([[1e20], [1e38], [1e-25], [1]]) * normal((4, 200)).clip(-3, 3)).astype(np.float32)
    exact = x.astype(np.float64) - (x.mean(1, np.float64, keepdims=True) if op is wz.layer_norm else 0)
    exact /= np.sqrt(np.mean(exact**2, 1, keepdims=True))
    got = run(op, x, np.zeros_like(x), eps=0.0)[0] if op is wz.add_rms_norm else run(op, x, eps=0.0)
    np.testing.assert_allclose(got, exact, atol=2e-6)


def test_eps_counts_at_any_size():
    for size, eps in ((1e-30, 1e-60), (1e19, 3e38), (1e-30, 1.0)):
        assert_right(wz.rms_norm, np.float32(size) * normal((2, 200)), eps=eps)
    assert not run(wz.layer_norm, np.full((1, 64), 2.0**120, np.float32)).any()


def test_the_rescue_cannot_be_regrouped():
    """Squaring first and scaling afterwards would overflow again."""
    uses = re.findall(r"(\w*\(?)values \* prescale", SOURCES["norm.wgsl"])
    assert uses == ["settled("]
    assert len(re.findall(r"\bprescale\b", SOURCES["norm.wgsl"])) == 2  # that, and its definition


@pytest.mark.parametrize(
    ("example", "pattern"),
    [
        ("x != x", r"\b([\w.]+) *[!=]= *\1(?![\w.\[(])"),
        ("sum > 3.4e38f", r"[<>=]=? *-?(vec4\()?-?(\d[\d.]*e\+?3[5-8]|0x1[\da-f.]*p\+?12\d)"),
        ("score == minus_infinity()", r"([<>]|[<>=!]=) *(not_a_number|minus_infinity)\("),
        ("(bitcast<u32>(y) & ~SIGN) > INFINITY", r"(u32>|to_float32)\([a-z][^;,]*[<>=] (vec4\()?(INFINITY|NAN)"),
    ],
)
def test_no_shader_has_a_test_that_fast_math_could_fold(example, pattern):
    assert re.search(pattern, example)
    assert [(name, found[0]) for name, text in SOURCES.items() for found in re.finditer(pattern, text)] == []


def test_the_compiler_cannot_see_through_a_test_of_bits():
    bodies = dict(re.findall(r"fn (\w+)\([^{]*\{([^}]*)\}", SOURCES["numbers.wgsl"]))
    assert f"{CAST} ^ vec4(p.nothing)" in bodies["bits_of"]
    for name, source in {
        "is_nan": "size_bits",
        "size_bits": "bits_of",
        "keys_of": "bits_of",
        "settled": "bits_of",
    }.items():
        assert re.findall(r"(\w+|>)\(x\)", bodies[name]) == [source]
