"""Checks ops on whichever vector path this process has: `python -m cpu.on_path sample|every LONGEST_TAIL OP ...`."""

import faulthandler
import sys

from cpu import cuts, fences
from cpu.sample import small_trials

from wootz.backends.cpu.isa import TARGET
from wootz.core.op import OPS
from wootz.testing import runner, subjects

faulthandler.enable()
_, cases, longest, *ops = sys.argv
for op in ops:
    trials = small_trials(op, every=cases == "every")
    for result in runner.run(subjects.Named(OPS[op], "cpu", subjects.Arrays()), list(trials), 0):
        assert result.outcome == "passed", result
    assert fences.run_fenced(op, list(filter(None, trials.values())), int(longest)) > 100
if "paged_attention" in sys.argv:
    cuts.assert_same_bits_on_a_sample()
print(TARGET.path, TARGET.lanes)
