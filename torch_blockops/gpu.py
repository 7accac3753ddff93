"""Which GPUs run the kernels. The DSL is slow to import, so that waits for the first CUDA call."""

import functools
import importlib
import importlib.util
import warnings
from typing import TYPE_CHECKING, Any

import torch

if TYPE_CHECKING:
    import cute_kernels as kernels
else:

    def __getattr__(name: str) -> Any:
        if name != "kernels":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return globals().setdefault(name, importlib.import_module("cute_kernels"))


__all__ = ["kernels", "obstacle", "runs_kernels"]


def obstacle(device_index: int) -> str | None:
    """Say why this GPU cannot run the kernels, or return None if it can."""
    if torch.version.hip is not None:
        return "the kernels need an NVIDIA GPU, and this PyTorch is built for ROCm"
    if importlib.util.find_spec("cutlass") is None:
        return "nvidia-cutlass-dsl is not installed (it is available for Linux only)"
    from cute_kernels.runtime import device

    major, minor = torch.cuda.get_device_capability(device_index)
    if major < 8:
        return f"compute capability {major}.{minor} is below 8.0"
    if device.architecture_of(major, minor) is None:
        libraries = "the installed CuTe DSL, with its libraries for CUDA {}.{},".format(*device.compiler_cuda())
        return f"{libraries} cannot compile for compute capability {major}.{minor}"
    return None


@functools.cache
def runs_kernels(device_index: int) -> bool:
    reason = obstacle(device_index)
    if reason is not None:
        warnings.warn(f"blockops: cuda:{device_index} runs the slow PyTorch reference: {reason}", stacklevel=2)
    return reason is None
