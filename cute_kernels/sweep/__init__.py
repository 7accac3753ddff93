"""GPTQ's column sweep into NVFP4 or MXFP4."""

from cute_kernels.sweep.plan import launch

__all__ = ["launch"]
