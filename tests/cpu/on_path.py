"""Checks ops on whichever vector path this process has: `python -m cpu.on_path LONGEST_TAIL OP ...`."""

import faulthandler
import sys

from cpu import cuts, fences

import wootz as wz
from wootz.backends.cpu.isa import TARGET

faulthandler.enable()
for op in sys.argv[2:]:
    report = wz.testing.check(op, "cpu", small=True)
    assert report.passed, str(report)
    assert report.counts["passed"] == len(report.results), str(report)
    assert fences.run_fenced(op, int(sys.argv[1])) > 100
if "paged_attention" in sys.argv:
    cuts.assert_same_bits_on_a_sample()
print(TARGET.path, TARGET.lanes)
