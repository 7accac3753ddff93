import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import cutlass
import torch
from cutlass.base_dsl.enums import Arch


class Architecture(NamedTuple):
    capability: int

    @property
    def name(self) -> str:
        return f"sm_{self.capability}{'a' if self.capability >= 90 else ''}"

    @property
    def compares_pairs(self) -> bool:
        """Whether one instruction takes the larger magnitudes of two pairs of 16-bit floats."""
        return self.capability >= 86

    @property
    def converts_fp8(self) -> bool:
        return self.capability >= 89

    @property
    def overlaps_launches(self) -> bool:
        """Whether it has programmatic dependent launch and bulk prefetch."""
        return self.capability >= 90

    @property
    def is_hopper(self) -> bool:
        return self.capability == 90


# The DSL lists these whichever CUDA its libraries are for, but needs at least this one to compile for them.
_LEAST_CUDA = {107: (13, 4)}


def compiler_cuda() -> tuple[int, int]:
    return cutlass.CUDA_VERSION.major, cutlass.CUDA_VERSION.minor


def architecture_of(major: int, minor: int) -> Architecture | None:
    """Return None for a GPU that the kernels cannot be compiled for."""
    candidate = Architecture(10 * major + minor)
    is_known = candidate.name in Arch.__members__ and compiler_cuda() >= _LEAST_CUDA.get(candidate.capability, (0, 0))
    return candidate if major >= 8 and is_known else None


@functools.cache
def architecture(device_index: int) -> Architecture:
    major, minor = torch.cuda.get_device_capability(device_index)
    return Architecture(10 * major + minor)


@functools.cache
def multiprocessors(device_index: int) -> int:
    return torch.cuda.get_device_properties(device_index).multi_processor_count


@functools.cache
def _driver() -> ctypes.CDLL:
    """The `cuda.bindings` package probes every function as it loads, and compute-sanitizer reports each miss."""
    return ctypes.CDLL("libcuda.so.1")


def _check(status: int) -> None:
    if status:
        raise RuntimeError(f"blockops: cannot give this thread a CUDA context: the driver reports error {status}")


@functools.cache
def _primary_context(device_index: int) -> ctypes.c_void_p:
    handle, context = ctypes.c_int(), ctypes.c_void_p()
    _check(_driver().cuDeviceGet(ctypes.byref(handle), device_index))
    _check(_driver().cuDevicePrimaryCtxRetain(ctypes.byref(context), handle))
    return context


def bind_context(device_index: int) -> None:
    """Give the thread this device's context if it has none. No stream is touched, so it is safe during a capture.

    A launcher makes its TMA tensor maps by driver calls, and aborts the process if no context is current. A new thread
    has none until its first runtime call, and neither the caching allocator nor `torch.cuda.device` need make one.
    """
    current = ctypes.c_void_p()
    _check(_driver().cuCtxGetCurrent(ctypes.byref(current)))
    if not current:
        _check(_driver().cuCtxSetCurrent(_primary_context(device_index)))


class Launch(NamedTuple):
    """A compiled launcher takes a stream and one tuple: the addresses of `tensors`, and then `arguments`."""

    function: Callable[..., None]
    device_index: int
    tensors: Sequence[torch.Tensor]
    arguments: Sequence[float]
    # Those of the tensors that only the kernel uses.
    scratch: Sequence[torch.Tensor] = ()


def run(function: Callable[..., None], tensors: Sequence[torch.Tensor | None], *arguments: float) -> Launch:
    """Launch on the current stream of the first tensor's device."""
    present = [tensor for tensor in tensors if tensor is not None]
    device_index = present[0].get_device()
    with torch.cuda.device(device_index):
        bind_context(device_index)
        stream = torch.cuda.current_stream().cuda_stream
        function(stream, (*(tensor.data_ptr() for tensor in present), *arguments))
    return Launch(function, device_index, present, arguments)
