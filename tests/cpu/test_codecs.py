"""The CPU's codec and products hold for any bits, groups and mins, also where no format of today has them."""

import itertools
from pathlib import Path

import pytest
from cpu.test_paths import X86

from wootz.backends.cpu.isa import TARGET

EVERY = list(itertools.product((2, 3, 4, 5, 6, 8), (32, 16), (False, True)))
PATHS = [
    pytest.param({"NUMBA_CPU_NAME": cpu, "NUMBA_CPU_FEATURES": features}, id=f"{cpu}{features[-9:]}")
    for cpu, features, *_ in X86
    if TARGET.is_x86 and all(TARGET.has(feature[1:]) for feature in features.split(",") if feature)
]


def sweep(run_python, schemes, **variables):
    script = f"from cpu.schemes import check; [check(*scheme) for scheme in {schemes}]; print('exact')"
    assert run_python(script, PYTHONPATH=Path(__file__).parents[1], **variables) == "exact"


@pytest.mark.skipif(TARGET.path not in ("avx2", "avx512"), reason="only x86 without VNNI sums in 16 bits")
def test_codes_that_never_fill_a_run_of_16_bit_sums_are_counted(run_python):
    schemes = [(2, 32, False), (3, 32, False), (4, 16, True)]
    sweep(run_python, schemes, NUMBA_CPU_NAME="haswell", NUMBA_CPU_FEATURES="+avx2,+fma,+f16c")


@pytest.mark.soak
@pytest.mark.parametrize("variables", [pytest.param({}, id="host"), *PATHS])
def test_every_scheme_on_every_path(run_python, variables):
    sweep(run_python, EVERY, **variables)
