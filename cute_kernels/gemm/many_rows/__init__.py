"""Products of many rows and a 4-bit weight, on Hopper: a persistent kernel with producer and consumer warpgroups."""

from cute_kernels.gemm.many_rows.kernel import ManyRowsKernel

__all__ = ["ManyRowsKernel"]
