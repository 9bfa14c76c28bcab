"""The WebGPU backend runs through wgpu: on Metal on a Mac, and on Vulkan or DirectX elsewhere."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from wootz.backends.gpu import GpuBackend
from wootz.core.device import HOST
from wootz.core.errors import UnsupportedError
from wootz.core.op import Call, Operands, Runner
from wootz.core.spec import Spec


class WebGpuBackend(GpuBackend):
    name = device = "webgpu"

    def unavailable(self) -> str | None:
        found = _adapter()
        return found if isinstance(found, str) else None

    def describe(self) -> dict[str, str]:
        from wootz.backends.webgpu import adapters

        return adapters.describe(_adapter())

    def declines(self, call: Call) -> str | None:
        from wootz.backends.webgpu import planning

        if reason := super().declines(call):
            return reason
        try:
            # Host data would be copied. Only a Weight's layout there cannot be known beforehand.
            staged = {name: spec for name, spec in call.data.items() if spec.device == HOST}
            if not any(spec.layout for spec in staged.values()):
                dense = {name: Spec.dense(spec.shape, spec.dtype, spec.slot) for name, spec in staged.items()}
                copies = {name: replace(spec, device=self.device) for name, spec in dense.items()}
                planning.plan(replace(call, specs=call.specs | copies), self.open(0).traits)
        except UnsupportedError as reason:
            return str(reason)
        return None

    def prepare(self, call: Call) -> Runner:
        from wootz.backends.webgpu import planning
        from wootz.backends.webgpu.dispatches import Executable

        return Executable(planning.plan(call, self.open(0).traits), self.open(0))

    def _new_device(self, number: int) -> Any:
        from wootz.backends.webgpu.device import WebGpuDevice

        if number:
            raise UnsupportedError(f"there is no webgpu:{number}: WOOTZ_WEBGPU_ADAPTER picks the one adapter in use")
        return WebGpuDevice(_adapter())

    def _recording(self, steps: Sequence[tuple[Any, Operands]], device: Any) -> Callable[[], object]:
        from wootz.backends.webgpu.dispatches import Recording

        return Recording(steps, device).replay


@functools.cache
def _adapter() -> Any:
    """Returns the adapter, or the reason why there is none."""
    try:
        from wootz.backends.webgpu import adapters
    except ImportError as error:
        return f"it needs the extra wootz[webgpu] ({error})"
    return adapters.choose()
