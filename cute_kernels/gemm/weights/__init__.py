"""A file for each weight format: how its bytes are staged, and how a thread decodes them."""

from cute_kernels.gemm.weights.format import WeightFormat
from cute_kernels.gemm.weights.nvfp4 import Nvfp4
from cute_kernels.gemm.weights.plain import Plain

__all__ = ["Nvfp4", "Plain", "WeightFormat"]
