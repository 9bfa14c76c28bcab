"""This module plans sampling.cu."""

from typing import NamedTuple

from wootz.backends.cuda.arguments import Rows, rows, tag, vector_width
from wootz.backends.cuda.program import WARP, Kernel, Program
from wootz.backends.sizes import count_rows, power_of_two
from wootz.core.dtypes import float32, int64
from wootz.core.sizes import ceil_div, round_up
from wootz.core.spec import Spec

_LEAST_SLICE, _LEAST_RUN = 2048, 64  # ids for a block, and for a thread


class Settings(NamedTuple):
    temperature: Rows
    top_k: Rows
    top_p: Rows
    min_p: Rows
    penalty: Rows
    history: Rows
    seed: Rows
    step: Rows
    history_size: int
    seed_is_shared: bool


class Workspace(NamedTuple):
    logits: Spec
    keys: Spec | None
    runs: Spec
    counters: Spec | None
    run: int
    slices: int


def _slices(program: Program, count: int, size: int) -> int:
    """Chooses the blocks for each row: a power of two, and several only while processors would be idle."""
    return power_of_two(min(WARP, program.traits.processors // count, size // _LEAST_SLICE))


def argmax(program: Program, logits: Spec, out: Spec) -> None:
    count, size, width = count_rows(logits), logits.shape[-1], vector_width(logits)
    kernel, slices = Kernel("sampling", "argmax", (tag(logits, width > 1), width)), _slices(program, count, size)
    arrays = rows(logits), rows(out.expand_last())
    if slices > 1:
        shared = program.scratch((count, slices), int64), program.counters(count)
        program.launch(kernel, count * slices, 256, *arrays, *shared, count, size, slices)
    else:
        team = program.team_size(count, size // width, 16, 1, 1024)
        program.launch_teams(kernel, count, team, *arrays, None, None, count, size, 1)


def sample(program: Program, logits: Spec, history: Spec | None, seed: Spec, out: Spec, **options: Spec | None) -> None:
    count, size = count_rows(logits), logits.shape[-1]

    def per_row(spec: Spec | None) -> Rows:
        return rows(spec and spec.broadcast_to(out.shape).expand_last())

    settings = Settings(
        temperature=per_row(options["temperature"]),
        top_k=per_row(options["top_k"]),
        top_p=per_row(options["top_p"]),
        min_p=per_row(options["min_p"]),
        penalty=per_row(options["repetition_penalty"]),
        history=rows(history and history.broadcast_to(out.shape + history.shape[-1:])),
        seed=per_row(seed),
        step=per_row(options["step"]),
        history_size=history.shape[-1] if history else 0,
        seed_is_shared=seed.ndim == 0,
    )
    threads, slices = min(1024, max(WARP, power_of_two(size // (2 * _LEAST_RUN)))), _slices(program, count, size)
    run = max(_LEAST_RUN, round_up(ceil_div(size, threads), 16))
    places = min(count, program.traits.processors * (1024 // threads))  # no more than run at once: each needs scratch
    is_filtered = any(options[name] for name in ("top_k", "top_p", "min_p"))
    space = Workspace(
        logits=program.scratch((places, threads, run), float32),
        keys=program.scratch((places, threads, run), int64) if is_filtered else None,
        runs=program.scratch((places, threads, 2), int64),
        counters=program.counters(places) if slices > 1 else None,
        run=run,
        slices=slices,
    )
    arguments = rows(logits), settings, rows(out.expand_last()), space, count, size
    program.launch(Kernel("sampling", "sample"), places * slices, threads, *arguments)
