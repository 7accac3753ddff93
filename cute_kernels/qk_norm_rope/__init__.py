"""RMSNorm of each head and then RoPE, forward and backward, with the bits of the unfused kernels."""

from cute_kernels.qk_norm_rope.plan import launch

__all__ = ["launch"]
