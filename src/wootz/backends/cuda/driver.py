"""This module wraps CUDA's driver API, and turns its status codes into exceptions."""

from typing import Any

from cuda.bindings import driver as cu
from cuda.bindings import nvrtc

from wootz.core.errors import BackendError

__all__ = ["absence", "architecture", "attribute", "checked", "cu", "describe", "event_on", "is_capturing", "wait"]


def checked(returned: tuple[Any, ...]) -> Any:
    """Raises for a bad status, and otherwise returns what the call gave besides it."""
    if returned[0]:
        raise BackendError(_meaning(returned[0]))
    return returned[1] if len(returned) == 2 else returned[1:]


def is_capturing(stream: int) -> bool:
    """Tells whether a stream is being captured.

    The default stream never is, and asking about it could spoil another stream's capture.
    """
    return (
        stream > 1 and checked(cu.cuStreamIsCapturing(stream)) != cu.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_NONE
    )


def wait(waiting: int, awaited: int) -> None:
    """Orders one stream's later work after another's earlier work. The host goes on."""
    event = event_on(awaited)
    try:
        checked(cu.cuStreamWaitEvent(waiting, event, 0))
    finally:
        cu.cuEventDestroy(event)


def event_on(stream: int) -> Any:
    event = checked(cu.cuEventCreate(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING))
    checked(cu.cuEventRecord(event, stream))
    return event


def absence() -> str | None:
    """Returns why this process cannot compile and run kernels, or None if it can."""
    try:
        [status] = cu.cuInit(0)
    except (RuntimeError, OSError):
        return "no NVIDIA driver is installed"
    if status == cu.CUresult.CUDA_ERROR_NO_DEVICE:
        return "the NVIDIA driver finds no GPU that CUDA_VISIBLE_DEVICES allows"
    if status:
        return f"the NVIDIA driver does not start: {status.name}"
    try:
        _, compiler, _ = nvrtc.nvrtcVersion()
    except (RuntimeError, OSError):
        return "NVRTC is missing: it comes with the extras wootz[cuda13] and wootz[cuda12]"
    # Within a major version, any driver runs any compiler's machine code.
    if (supported := checked(cu.cuDriverGetVersion()) // 1000) < compiler:
        return f"the driver supports CUDA {supported} and NVRTC is of CUDA {compiler}: update it, or use wootz[cuda12]"
    return None


def describe() -> dict[str, str]:
    """Describes the GPUs without making a context, which takes memory on its GPU."""
    version, (_, *compiler) = checked(cu.cuDriverGetVersion()), nvrtc.nvrtcVersion()
    lines = {"cuda versions": f"driver {version // 1000}.{version % 1000 // 10}, NVRTC {compiler[0]}.{compiler[1]}"}
    for number in range(checked(cu.cuDeviceGetCount())):
        name = checked(cu.cuDeviceGetName(256, gpu := checked(cu.cuDeviceGet(number)))).partition(b"\0")[0].decode()
        size = checked(cu.cuDeviceTotalMem(gpu)) / 2**30
        lines[f"cuda:{number}"] = f"{name}, {size:.0f} GiB, compute capability {architecture(number) / 10}"
    return lines


def attribute(number: int, name: str) -> int:
    which = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return checked(cu.cuDeviceGetAttribute(which, checked(cu.cuDeviceGet(number))))


def architecture(number: int) -> int:
    return 10 * attribute(number, "COMPUTE_CAPABILITY_MAJOR") + attribute(number, "COMPUTE_CAPABILITY_MINOR")


def _meaning(status: Any) -> str:
    failed, text = cu.cuGetErrorString(status)
    return status.name if failed else f"{text.decode()} ({status.name})"
