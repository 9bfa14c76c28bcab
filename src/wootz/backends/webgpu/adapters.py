"""This module chooses an adapter, and what to ask of it."""

import os
from typing import Any

import wgpu

from wootz.backends.webgpu.program import Traits

_PREFERENCE = ("DiscreteGPU", "IntegratedGPU", "Unknown", "CPU")
# What WebGPU promises of every adapter.
_DEFAULT_LIMITS = {
    "max-buffer-size": 256 << 20,
    "max-storage-buffer-binding-size": 128 << 20,
    "max-storage-buffers-per-shader-stage": 8,
    "min-storage-buffer-offset-alignment": 256,
    "min-uniform-buffer-offset-alignment": 256,
    "max-compute-workgroup-storage-size": 16384,
    "max-compute-invocations-per-workgroup": 256,
    "max-compute-workgroup-size-x": 256,
    "max-compute-workgroups-per-dimension": 65535,
}


def name_of(adapter: Any) -> str:
    info = adapter.info
    name = f"{info['device']}, through {info['backend_type']}"
    return f"{name}, in software" if info["adapter_type"] == "CPU" else name


def _all() -> list[Any]:
    """Lists the usable adapters, the best first.

    OpenGL's floats are too loose, and DirectX's compiler may refuse barriers that WGSL allows.
    """

    def rank(adapter: Any) -> tuple[int, bool]:
        kind = adapter.info["adapter_type"]
        return [*_PREFERENCE, kind].index(kind), "D3D" in adapter.info["backend_type"]

    return sorted(
        (each for each in wgpu.gpu.enumerate_adapters_sync() if "GL" not in each.info["backend_type"]), key=rank
    )


def choose() -> Any:
    """Returns an adapter, or the reason why there is none."""
    try:
        adapters, wanted = _all(), os.environ.get("WOOTZ_WEBGPU_ADAPTER", "")
    except (RuntimeError, OSError) as error:
        return f"wgpu does not start: {error}"
    if not adapters:
        return "wgpu finds no adapter for Metal, Vulkan or DirectX; on Linux, install a Vulkan driver"
    for number, adapter in enumerate(adapters):
        if int(wanted) == number if wanted.isdecimal() else wanted.lower() in name_of(adapter).lower():
            return adapter
    listed = "; ".join(f"{number}: {name_of(adapter)}" for number, adapter in enumerate(adapters))
    return f"WOOTZ_WEBGPU_ADAPTER={wanted} is neither an adapter's number nor part of its name ({listed})"


def describe(adapter: Any) -> dict[str, str]:
    others = [name for name in map(name_of, _all()) if name != name_of(adapter)]
    return {"webgpu adapter": name_of(adapter)} | ({"other adapters": "; ".join(others)} if others else {})


def is_baseline() -> bool:
    return os.environ.get("WOOTZ_WEBGPU_BASELINE", "0") not in ("", "0")


def open_device(adapter: Any) -> tuple[Any, Traits]:
    features = [] if is_baseline() else [name for name in ("subgroup", "subgroups") if name in adapter.features][:1]
    device = adapter.request_device_sync(
        required_features=features, required_limits=_DEFAULT_LIMITS if is_baseline() else None
    )
    # llvmpipe silently leaves its loops once a thread has made this many turns in all.
    loop_turns = 65535 if "llvmpipe" in adapter.info["device"] else 2**62
    binding = min(device.limits["max-storage-buffer-binding-size"], 2**31)  # shaders count bytes in 32 bits
    return device, Traits(bool(features), binding, loop_turns)
