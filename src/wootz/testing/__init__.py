"""Checks kernels, ours or anyone's, against each op's float64 definition."""

from collections.abc import Callable, Iterable
from typing import Any

from wootz.core.device import DeviceArray
from wootz.core.dtypes import STORAGE, as_dtype
from wootz.core.errors import prefixed
from wootz.ops import require
from wootz.testing import conventions, runner
from wootz.testing.problem import op_named, pose
from wootz.testing.report import Report, Result
from wootz.testing.subjects import Arrays, Function, Named
from wootz.testing.trial import as_outputs, on_host
from wootz.testing.verdict import judge

__all__ = ["Report", "Result", "assert_matches", "check"]


def check(
    op_name: str,
    implementation: str | Callable[..., Any],
    *,
    arrays: str = "numpy",
    device: str = "cpu",
    dtypes: Iterable[Any] | None = None,
    seed: int = 0,
    small: bool = False,
    case: str | None = None,
    fail_fast: bool = False,
) -> Report:
    """Run the op's table of cases on a backend, given by name, or on a function with the op's arguments.

    `arrays="torch"` hands it tensors on `device`. It declines a case that needs a keyword it lacks, or on
    which it raises `NotImplementedError`. `dtypes` keeps the cases that use no other float type, `small`
    the cheap ones, and `case` one kind ("widths") or one case ("widths/7"). `fail_fast` stops at a failure.
    """
    with prefixed("check"):
        if not isinstance(implementation, str) and not callable(implementation):
            raise TypeError(f"implementation needs to be a backend's name or a function, got {implementation!r}")
        op, kind = op_named(op_name), Arrays(arrays, device)
        subject = (
            Named(op, implementation, kind) if isinstance(implementation, str) else Function(op, implementation, kind)
        )
        selection = runner.Selection(require.integer("seed", seed, minimum=0), _dtypes(dtypes), small, case)
        names = selection.names(op_name)
        if case is not None and not names:
            raise ValueError(f"case needs to name a case or a kind that {op_name} runs, got {case!r}")
    results = []
    for result in runner.run(subject, names, seed):
        results.append(result)
        if fail_fast and result.outcome == "failed":
            break
    return Report(op_name, subject.name, tuple(results))


def assert_matches(op_name: str, result: Any, /, *args: Any, **kwargs: Any) -> None:
    """Raise AssertionError unless `result` is, within the op's bound, what `op(*args, **kwargs)` defines.

    The arguments need the contents that they had before the call. For `add_rms_norm`, `result` is the pair;
    for `write_kv`, the two caches after the write.
    """
    __tracebackhide__ = True  # pytest then points at the caller
    with prefixed("assert_matches"):
        op = op_named(op_name)
        problem = pose(op, *map(on_host, args), **{name: on_host(value) for name, value in kwargs.items()})
        outputs = as_outputs(tuple(problem.outputs), result)
    parts = result if isinstance(result, tuple | list) else [result]
    may_flush = any(isinstance(part, DeviceArray) and part.device == "webgpu" for part in parts)
    if fault := judge(problem, outputs, may_flush=may_flush).fault:
        convention = conventions.identify(problem, outputs)
        raise AssertionError(
            f"{op_name}: {fault}" + (f"; it fits another convention: {convention}" if convention else "")
        )


def _dtypes(dtypes: Iterable[Any] | None) -> tuple[Any, ...]:
    if dtypes is None:
        return STORAGE
    listed = dtypes if isinstance(dtypes, Iterable) and not isinstance(dtypes, str) else [dtypes]
    if not (chosen := tuple(as_dtype("dtypes", dtype, STORAGE) for dtype in listed)):
        raise ValueError("dtypes needs at least one type, got none")
    return chosen
