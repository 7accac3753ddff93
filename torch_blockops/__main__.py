"""Print the versions in use and any mismatch among them, the path that each device takes, and the kernel cache."""

import argparse
import ctypes
import importlib.util
import platform
from collections.abc import Iterator

import torch

import torch_blockops
from torch_blockops import _compat, gpu

Version = tuple[int, int]

# By major version: the least CUDA that a driver must support, and the first such driver. The DSL's own guide asks
# for more than CUDA 12 does.
_PYTORCH_NEEDS = {12: ((12, 0), "525"), 13: ((13, 0), "580")}
_DSL_NEEDS = _PYTORCH_NEEDS | {12: ((12, 9), "575.51.03")}


def _driver_cuda() -> Version | None:
    version = ctypes.c_int()
    try:
        failed = ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return None
    return None if failed or not version.value else (version.value // 1000, version.value % 1000 // 10)


def mismatches(pytorch: int | None, dsl: int | None, driver: Version | None) -> Iterator[str]:
    """The arguments are CUDA versions: the major ones that PyTorch and the DSL are built for, and the driver's."""
    for name, built_for, needs in (("PyTorch", pytorch, _PYTORCH_NEEDS), ("the CuTe DSL", dsl, _DSL_NEEDS)):
        if driver and built_for and built_for in needs and driver < needs[built_for][0]:
            yield (
                f"{name} is built for CUDA {built_for} and needs driver {needs[built_for][1]} or later, "
                f"but this driver supports only CUDA {driver[0]}.{driver[1]}"
            )
    # The DSL takes the newest of its libraries that the driver allows, so one that is ahead of PyTorch is as intended.
    if pytorch and dsl and dsl < pytorch and (driver is None or driver[0] >= pytorch):
        yield (
            f"PyTorch is built for CUDA {pytorch}, but the CuTe DSL has only its libraries for CUDA {dsl}; "
            f'run pip install "nvidia-cutlass-dsl[cu{pytorch}]"'
        )


def _report_the_dsl() -> int | None:
    """Return the major version of its CUDA."""
    if importlib.util.find_spec("cutlass") is None:
        print("CuTe DSL: not installed, so there is no kernel cache")
        return None
    try:
        from cute_kernels.runtime import cache, device
    except (ImportError, RuntimeError) as error:
        # That is how it says that none of its libraries suits the driver.
        raise SystemExit(f"CuTe DSL: installed, but cannot be loaded: {error}") from None
    for name, version in cache.toolchain().items():
        print(f"{name}: {version}")
    print(f"kernel cache: {cache.folder()}")
    return device.compiler_cuda()[0]


def _report_devices() -> None:
    print("cpu: PyTorch reference, since the kernels are for NVIDIA GPUs")
    if not torch.cuda.is_available():
        reason = "PyTorch finds no GPU" if torch.backends.cuda.is_built() else "this PyTorch is built without CUDA"
        print(f"cuda: none, since {reason}")
        return
    for index in range(torch.cuda.device_count()):
        major, minor = torch.cuda.get_device_capability(index)
        path = f"CuTe DSL kernels, since compute capability {major}.{minor} is supported (fp64 runs the reference)"
        if obstacle := gpu.obstacle(index):
            path = f"PyTorch reference, since {obstacle}"
        print(f"cuda:{index} ({torch.cuda.get_device_name(index)}): {path}")


def main() -> None:
    argparse.ArgumentParser(prog="python -m torch_blockops", description=__doc__).parse_args()
    driver = _driver_cuda()
    print(f"torch-blockops: {torch_blockops.__version__}")
    print(f"python: {platform.python_version()}")
    print(f"torch: {torch.__version__}")
    print("NVIDIA driver:", f"supports CUDA {driver[0]}.{driver[1]}" if driver else "none")
    pytorch = int(torch.version.cuda.split(".")[0]) if torch.version.cuda else None
    for mismatch in mismatches(pytorch, _report_the_dsl(), driver):
        print(f"mismatch: {mismatch}")
    if _compat.MISSING_FOR_REPLAY and pytorch:
        missing = ", ".join(_compat.MISSING_FOR_REPLAY)
        print(f"note: repeated calls take longer on the host, since this PyTorch has no {missing}")
    _report_devices()


if __name__ == "__main__":
    main()
