"""Compiles kernels for another processor into the kernel cache, which under qemu would take twenty times as long."""

import contextlib
from unittest import mock

import llvmlite.binding as llvm
import numpy as np

import wootz as wz
from wootz.backends.cpu import isa
from wootz.core.op import OPS


def compile_for(target):
    """From now on, in a process that has run no op. Nothing is loaded, so ops may only be captured."""
    isa.TARGET, isa.LANES = target, target.lanes
    from wootz.backends.cpu.jit import native

    llvm.initialize_all_targets(), llvm.initialize_all_asmprinters()
    native._engine = lambda: mock.Mock(get_function_address=lambda symbol: 1)


def plan_small_cases(ops, longest_tail, every):
    from cpu import fences, sample

    from wootz.testing import axes, subjects, trial

    for op in ops:
        subject = subjects.Named(OPS[op], "cpu", subjects.Arrays())
        trials = sample.valid_trials(op, every)
        rows = [axes.cut(whole, axis, np.s_[0:1]) for whole in trials if (axis := axes.batch_axis(whole)) is not None]
        for each in (*trials, *rows, *fences.with_every_tail(trials, longest_tail)):
            with contextlib.suppress(trial.Fault, ValueError), wz.capture():
                trial.execute(subject, each)
