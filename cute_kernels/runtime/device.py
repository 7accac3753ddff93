import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from cutlass.base_dsl.arch import Arch


class Architecture(NamedTuple):
    capability: int

    @property
    def name(self) -> str:
        return f"sm_{self.capability}{'a' if self.capability >= 90 else ''}"

    @property
    def converts_fp8(self) -> bool:
        return self.capability >= 89

    @property
    def overlaps_launches(self) -> bool:
        """Whether it has programmatic dependent launch and bulk prefetch."""
        return self.capability >= 90


def architecture_of(major: int, minor: int) -> Architecture | None:
    """Return None for a GPU that the kernels cannot be compiled for."""
    candidate = Architecture(10 * major + minor)
    return candidate if major >= 8 and candidate.name in Arch.__members__ else None


@functools.cache
def architecture(device_index: int) -> Architecture:
    major, minor = torch.cuda.get_device_capability(device_index)
    return Architecture(10 * major + minor)


def call(function: Callable[..., None], device_index: int, *arguments: float) -> None:
    """Run a compiled launcher on the device's current stream."""
    stream = torch._C._cuda_getCurrentRawStream(device_index)
    if device_index == torch._C._cuda_getDevice():
        function(stream, arguments)
    else:
        with torch.cuda.device(device_index):
            function(stream, arguments)
