"""The vector paths besides the host's own, which the conformance tests cover, and what only some hosts have."""

import platform
from pathlib import Path

import numpy as np
import pytest
from cpu.op_groups import GROUPS

import wootz as wz
from wootz.backends.cpu.isa import TARGET

AVX2 = "+avx2,+fma,+f16c"
AVX512 = AVX2 + ",+avx512f,+avx512bw,+avx512vl,+avx512dq"
PORTABLE = {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": ""}
# A processor, its features and path, and the groups of ops that differ from every other entry's.
X86 = [
    ("generic", "", "portable 4", GROUPS),
    ("haswell", AVX2, "avx2 8", GROUPS),
    ("haswell", AVX2 + ",+avxvnni", "avx2 8", ["linear"]),
    ("skylake-avx512", AVX512, "avx512 16", ["linear"]),
]
ON_THIS_HOST = [
    pytest.param(
        {"NUMBA_CPU_NAME": cpu, "NUMBA_CPU_FEATURES": features}, path, group, id=f"{cpu}{features[-9:]}-{group}"
    )
    for cpu, features, path, groups in X86
    for group in groups
    if TARGET.is_x86 and all(TARGET.has(feature[1:]) for feature in features.split(",") if feature)
]
if TARGET.path != "avx512":  # its sizes of vectors and tiles, on narrower instructions
    ON_THIS_HOST += [
        pytest.param({"WOOTZ_CPU_LANES": 16}, f"{TARGET.path} 16", group, id=f"16 lanes-{group}") for group in GROUPS
    ]

CONVERT = """
import ml_dtypes, numpy as np, wootz as wz
for dtype in (np.float16, ml_dtypes.bfloat16):
    every = np.arange(2**16, dtype=np.uint16).view(dtype)
    wide = every.astype(np.float32)
    steps = np.sort(wide[np.isfinite(wide)]).astype(np.float64)
    beyond = 2 * steps[-1] - steps[-2]
    steps = np.concatenate([[-beyond], steps, [beyond]])
    ties = ((steps[1:] + steps[:-1]) / 2).astype(np.float32)
    others = np.random.default_rng(0).integers(0, 2**32, 2**18, np.uint32).view(np.float32)
    hard = np.concatenate([wide, ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf), others])
    for values, to in [(every, np.float32), (hard, dtype)]:
        ours, theirs = wz.copy(values, out_dtype=to), values.astype(to)
        same_bits = ours.view(f"u{ours.itemsize}") == theirs.view(f"u{ours.itemsize}")
        assert (same_bits | (np.isnan(ours) & np.isnan(theirs))).all()
print("exact")
"""

# Planning a call compiles its kernels, and a capture runs none of them.
COMPILE_ONLY = """
import numpy as np, wootz as wz
x = np.ones((20, 64), np.float32)
with wz.capture():
    for format in ("q4_0", "q8_0"):
        wz.linear(x, wz.quantize(x, format), activations="int8")
    wz.linear(x, wz.pack(x.astype(np.float16)))
    wz.sample(x, top_k=3)
"""


@pytest.mark.slow
@pytest.mark.parametrize(("variables", "path", "group"), ON_THIS_HOST)
def test_ops_pass_the_checker_and_stay_in_bounds(run_python, variables, path, group):
    assert on_path(run_python, variables, "sample", group) == path


@pytest.mark.soak
@pytest.mark.parametrize(("variables", "path", "group"), [each for each in ON_THIS_HOST if "linear" in each.values])
def test_every_format_at_every_height(run_python, variables, path, group):
    assert on_path(run_python, variables, "every", group) == path


def on_path(run_python, variables, cases, group):
    script = f"import sys; sys.argv[1:] = {[cases, '66', *GROUPS[group]]}; import cpu.on_path"
    return run_python(script, PYTHONPATH=Path(__file__).parents[1], **variables)


@pytest.mark.parametrize("variables", [{}, pytest.param(PORTABLE, marks=pytest.mark.slow)])
def test_16_bit_conversions_are_exact(run_python, variables):
    assert run_python(CONVERT, **variables) == "exact"


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="LLVM compiles for the host's architecture")
@pytest.mark.parametrize(("extra", "instruction"), [(",+avx512vnni", "vpdpbusd"), ("", "vpmaddubsw")])
def test_avx512_compiles_to_its_instructions(run_python, tmp_path, extra, instruction):
    features = AVX512 + extra
    folders = {"WOOTZ_CACHE_DIR": tmp_path / "cache", "WOOTZ_ASSEMBLY_DIR": tmp_path}
    run_python(COMPILE_ONLY, NUMBA_CPU_NAME="skylake-avx512", NUMBA_CPU_FEATURES=features, **folders)
    lines = [line for path in tmp_path.glob("*.s") for line in path.read_text().splitlines() if "%zmm" in line]
    assert {instruction, "vfmadd231ps", "vcvtph2ps", "vcompressps"} <= {line.split()[0] for line in lines}


@pytest.mark.parametrize(("x_scale", "weight_scale"), [(1, 1), (2.0**-53, 2.0**-50), (2.0**-90, 2.0**-45), (1, 1e-39)])
def test_bfloat16_products_have_the_same_bits_in_any_batch(x_scale, weight_scale):
    # Some processors multiply many rows with an instruction that flushes subnormals.
    rng = np.random.default_rng(0)
    x, weight = (rng.uniform(1, 2, (rows, 200)) * rng.choice([-1, 1], (rows, 200)) for rows in (40, 70))
    x[::9] *= x_scale
    x[:, 100:] = 0  # a subnormal sum has to survive these blocks too
    x, weight = x.astype("bfloat16"), wz.pack((weight * weight_scale).astype("bfloat16"))
    together = wz.linear(x, weight, out_dtype="float32")
    np.testing.assert_array_equal(together, [wz.linear(row, weight, out_dtype="float32") for row in x])
    wz.testing.assert_matches("linear", together, x, weight, out_dtype="float32")
