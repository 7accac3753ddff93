"""Attention of a few new tokens over a KV cache, with their QK-norm, their RoPE and their write to the cache.

A unit is up to 16 query rows that share one KV head. Its keys are dealt out, 16 at a time, to the warps of several
CTAs. Each warp keeps a running softmax, and the partial results are merged in a fixed order.
"""

from cute_kernels.attention.plan import Options, launch, takes
from cute_kernels.attention.problem import Tensors

__all__ = ["Options", "Tensors", "launch", "takes"]
