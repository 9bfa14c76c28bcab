"""This module turns bound dispatches into command buffers.

A graph has hundreds of dispatches, and wgpu's Python methods cost many times the C functions behind them. So a pass is
filled through those. They report no error themselves: WebGPU defers it to `finish`.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

from wgpu.backends.wgpu_native._ffi import ffi, lib


class Bound(NamedTuple):
    pipeline: Any  # C handles
    bindings: Any
    grid: tuple[int, int]
    flops: int
    owners: tuple[Any, ...]  # of the handles

    @classmethod
    def of(cls, pipeline: Any, bindings: Any, grid: tuple[int, int], flops: int) -> Self:
        return cls(pipeline._internal, bindings._internal, grid, flops, (pipeline, bindings))


def divided(dispatches: Sequence[Bound], most_flops: int) -> list[list[Bound]]:
    """Cuts the dispatches into submissions that do not run for too long."""
    submissions: list[list[Bound]] = [[]]
    flops = 0
    for dispatch in dispatches:
        if flops and flops + dispatch.flops > most_flops:
            submissions.append([])
            flops = 0
        submissions[-1].append(dispatch)
        flops += dispatch.flops
    return submissions


def encode(gpu: Any, dispatches: Sequence[Bound]) -> Any:
    encoder = gpu.create_command_encoder()
    compute_pass = encoder.begin_compute_pass()
    handle = compute_pass._internal
    for pipeline, bindings, (x, y), _, _ in dispatches:
        lib.wgpuComputePassEncoderSetPipeline(handle, pipeline)
        lib.wgpuComputePassEncoderSetBindGroup(handle, 0, bindings, 0, ffi.NULL)
        lib.wgpuComputePassEncoderDispatchWorkgroups(handle, x, y, 1)
    compute_pass.end()
    return encoder.finish()
