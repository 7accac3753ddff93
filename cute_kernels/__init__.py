"""The CuTe DSL kernels behind `torch_blockops`. Internal: they trust their caller to have checked the arguments."""

from cute_kernels import gemm, normalize, pool, qk_norm_rope, quantize, rope, rowwise

__all__ = ["gemm", "normalize", "pool", "qk_norm_rope", "quantize", "rope", "rowwise"]
