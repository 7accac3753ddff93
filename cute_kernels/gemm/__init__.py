"""The product of a few rows of 16-bit floats and an NVFP4 weight."""

from cute_kernels.gemm.plan import launch, takes

__all__ = ["launch", "takes"]
