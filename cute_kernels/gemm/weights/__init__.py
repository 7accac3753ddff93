"""A file for each weight format: how its bytes are staged, and how a thread decodes them."""

from cute_kernels.gemm.weights.format import WeightFormat
from cute_kernels.gemm.weights.fp4 import Fp4Format
from cute_kernels.gemm.weights.fp8 import Fp8
from cute_kernels.gemm.weights.mxfp4 import Mxfp4
from cute_kernels.gemm.weights.nvfp4 import Nvfp4
from cute_kernels.gemm.weights.plain import Plain

__all__ = ["Fp4Format", "Fp8", "Mxfp4", "Nvfp4", "Plain", "WeightFormat"]
