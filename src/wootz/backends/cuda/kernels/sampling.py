"""This module plans sampling.cu."""

from typing import NamedTuple

from wootz.backends.cuda.arguments import Rows, rows, tag, vector_width
from wootz.backends.cuda.program import WARP, Kernel, Program
from wootz.backends.sizes import count_rows, power_of_two
from wootz.core.dtypes import float32, int32
from wootz.core.spec import Spec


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


def argmax(program: Program, logits: Spec, out: Spec) -> None:
    count, size, width = count_rows(logits), logits.shape[-1], vector_width(logits)
    kernel = Kernel("sampling", "argmax", (tag(logits, width > 1), width))
    team = program.team_size(count, size // width, 16, 1, 1024)
    program.launch_teams(kernel, count, team, rows(logits), rows(out.expand_last()), count, size)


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
    threads = min(1024, max(2 * WARP, power_of_two(size // 8)))
    blocks = min(count, program.traits.processors * (1024 // threads))  # no more than run at once: each needs scratch
    survivors = program.scratch((blocks, size), int32) if options["top_k"] or options["top_p"] else None
    arguments = rows(logits), settings, rows(out.expand_last()), program.scratch((blocks, size), float32), survivors
    program.launch(Kernel("sampling", "sample"), blocks, threads, *arguments, count, size)
