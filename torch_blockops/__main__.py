"""Print the versions in use, the path that each device takes and why, and the kernel cache's folder."""

import argparse
import importlib.util
import platform

import torch

import torch_blockops
from torch_blockops import gpu


def main() -> None:
    argparse.ArgumentParser(prog="python -m torch_blockops", description=__doc__).parse_args()
    print(f"torch-blockops: {torch_blockops.__version__}")
    print(f"python: {platform.python_version()}")
    print(f"torch: {torch.__version__}")
    if importlib.util.find_spec("cutlass") is None:
        print("CuTe DSL: not installed, so there is no kernel cache")
    else:
        from cute_kernels.runtime import cache

        for name, version in cache.toolchain().items():
            print(f"{name}: {version}")
        print(f"kernel cache: {cache.folder()}")

    print("cpu: PyTorch reference, since the kernels are for NVIDIA GPUs")
    if not torch.cuda.is_available():
        reason = "PyTorch finds no GPU" if torch.backends.cuda.is_built() else "this PyTorch is built without CUDA"
        print(f"cuda: none, since {reason}")
    for index in range(torch.cuda.device_count()):
        major, minor = torch.cuda.get_device_capability(index)
        path = f"CuTe DSL kernels, since compute capability {major}.{minor} is supported (fp64 runs the reference)"
        if obstacle := gpu.obstacle(index):
            path = f"PyTorch reference, since {obstacle}"
        print(f"cuda:{index} ({torch.cuda.get_device_name(index)}): {path}")


if __name__ == "__main__":
    main()
