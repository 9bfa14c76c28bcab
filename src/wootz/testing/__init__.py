"""Checks kernels, ours or anyone's, against each op's float64 definition."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from wootz.core.custom import CustomOp, op_of
from wootz.core.device import DeviceArray
from wootz.core.dtypes import STORAGE, as_dtype
from wootz.core.errors import prefixed
from wootz.ops import require
from wootz.testing import conventions, custom, estimate, runner
from wootz.testing.checker import OpUnderTest
from wootz.testing.problem import pose
from wootz.testing.report import Report, Result
from wootz.testing.subjects import Arrays, Function, Named
from wootz.testing.trial import as_outputs, on_host
from wootz.testing.verdict import judge

__all__ = ["Report", "Result", "assert_matches", "check"]


def check(
    op_name: str | Callable[..., Any],
    implementation: str | Callable[..., Any] = "cpu",
    *,
    arrays: str = "numpy",
    device: str = "cpu",
    dtypes: Iterable[Any] | None = None,
    seed: int = 0,
    small: bool = False,
    case: str | None = None,
    fail_fast: bool = False,
    bound: Callable[..., Any] | None = None,
    options: Mapping[str, Any] | None = None,
    sizes: Mapping[str, int] | None = None,
    values: Mapping[str, Callable[[Any], Any]] | None = None,
) -> Report:
    """Run the op's table of cases on a backend, given by name, or on a function with the op's arguments.

    `arrays="torch"` hands it tensors on `device`. It declines a case that needs a keyword it lacks, or on
    which it raises `NotImplementedError`. `dtypes` keeps the cases that use no other float type, `small`
    the cheap ones, and `case` one kind ("widths") or one case ("widths/7"). `fail_fast` stops at a failure.

    In place of a name it takes a custom op, whose cases follow from its axes. Only then may `options` set the op's
    options, `sizes` fix some axes, and `values` map an input's random values to those that it may have. `bound` takes
    the definition's arguments, and returns the largest error of each output; without it, that is estimated.
    """
    with prefixed("check"):
        if not isinstance(implementation, str) and not callable(implementation):
            raise TypeError(f"implementation needs to be a backend's name or a function, got {implementation!r}")
        op, kind = op_of(op_name), Arrays(arrays, device)
        if isinstance(op, CustomOp):
            op = custom.under_test(op, bound, options or {}, sizes or {}, values or {})
        elif any(given is not None for given in (bound, options, sizes, values)):
            raise ValueError(f"bound, options, sizes and values are for a custom op, and {op.name} has its own")
        subject = (
            Named(op, implementation, kind) if isinstance(implementation, str) else Function(op, implementation, kind)
        )
        selection = runner.Selection(require.integer("seed", seed, minimum=0), _dtypes(dtypes), small, case)
        names = selection.names(op)
        if case is not None and not names:
            raise ValueError(f"case needs to name a case or a kind that {op.name} runs, got {case!r}")
    results = []
    for result in runner.run(subject, names, seed):
        results.append(result)
        if fail_fast and result.outcome == "failed":
            break
    return Report(op.name, subject.name, tuple(results))


def assert_matches(op_name: str | Callable[..., Any], result: Any, /, *args: Any, **kwargs: Any) -> None:
    """Raise AssertionError unless `result` is, within the op's bound, what `op(*args, **kwargs)` defines.

    The arguments need the contents that they had before the call. For `add_rms_norm`, `result` is the pair;
    for `write_kv`, the two caches after the write. A custom op is held to the bound that is estimated.
    """
    __tracebackhide__ = True  # pytest then points at the caller
    with prefixed("assert_matches"):
        op = op_of(op_name)
        if isinstance(op, CustomOp):
            op = OpUnderTest(op, lambda: iter(()), estimate.bounds)
        problem = pose(op, *map(on_host, args), **{name: on_host(value) for name, value in kwargs.items()})
        outputs = as_outputs(tuple(problem.outputs), result)
    parts = result if isinstance(result, tuple | list) else [result]
    may_flush = any(isinstance(part, DeviceArray) and part.device == "webgpu" for part in parts)
    if fault := judge(problem, outputs, may_flush=may_flush).fault:
        convention = conventions.identify(problem, outputs)
        raise AssertionError(
            f"{op.name}: {fault}" + (f"; it fits another convention: {convention}" if convention else "")
        )


def _dtypes(dtypes: Iterable[Any] | None) -> tuple[Any, ...]:
    if dtypes is None:
        return STORAGE
    listed = dtypes if isinstance(dtypes, Iterable) and not isinstance(dtypes, str) else [dtypes]
    if not (chosen := tuple(as_dtype("dtypes", dtype, STORAGE) for dtype in listed)):
        raise ValueError("dtypes needs at least one type, got none")
    return chosen
