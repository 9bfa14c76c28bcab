"""This module plans argmax.wgsl and sample.wgsl."""

from dataclasses import replace
from typing import Any

from wootz.backends.sizes import count_rows
from wootz.backends.webgpu.kernels.rowwise import threads_for
from wootz.backends.webgpu.program import KINDS, Program, View, part, vectors_in
from wootz.core.dtypes import INDICES, int32, int64
from wootz.core.sizes import round_up
from wootz.core.spec import Spec, merge_axes

_ABSENT = 99
_SCRATCH_WORDS = 4 << 20  # more rows than fit are drawn in several rounds
_PASSES = 50  # over a row, if two searches go as badly as they can


def argmax(program: Program, logits: Spec, out: Spec) -> None:
    rows, threads, ids = count_rows(logits), threads_for(vectors_in(logits)), program.scratch(out.shape, int32)
    arguments = {"logits": program.vectors(logits), "out": _words(ids), "rows": rows, "size": logits.shape[-1]}
    program.dispatch("argmax", rows, threads, arguments, vectors_in(logits) // threads + 128)
    program.move(*merge_axes(ids, out))


def sample(program: Program, logits: Spec, history: Spec | None, out: Spec, **options: Spec | None) -> None:
    rows, size, threads = count_rows(logits), logits.shape[-1], threads_for(vectors_in(logits))
    # An adapter may bind only eight arrays, so the options first move into one.
    gathered, ids = program.scratch((*out.shape, len(options)), int64), program.scratch(out.shape, int32)
    arguments: dict[str, Any] = {
        "logits": program.vectors(logits),
        "options": View("words", gathered),
        "out": _words(ids),
    }
    for column, (name, spec) in enumerate(options.items()):
        arguments[name] = KINDS.index(int64 if spec.dtype in INDICES else spec.dtype) if spec else _ABSENT
        if spec:
            program.move(spec.broadcast_to(out.shape).expand_last(), part(gathered, -1, column, column + 1))
    if history:
        arguments["history"] = program.numbers(history.broadcast_to(out.shape + history.shape[-1:]))
    stride = round_up(size, 4)
    at_once = max(1, min(rows, _SCRATCH_WORDS // stride))
    arguments |= {name: _words(program.scratch((at_once, stride), int32)) for name in ("keys", "survivors")}
    arguments |= {"size": size, "stride": stride, "history_size": history.shape[-1] if history else 0}
    arguments["seed_is_shared"] = options["seed"] is not None and options["seed"].ndim == 0
    turns = (_PASSES * size + arguments["history_size"]) // threads + 16_000
    for first in range(0, rows, at_once):
        count = min(at_once, rows - first)
        program.dispatch(
            "sample", count, threads, arguments | {"first": first, "rows": count}, turns, order=(*options,)
        )
    program.move(*merge_axes(ids, out))


def _words(scratch: Spec) -> View:
    return View("words", replace(scratch, shape=(scratch.size,), strides=(4,)))
