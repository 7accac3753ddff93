"""The choice of a token from a row of logits, without sorting them."""

from cute_kernels.sampling.plan import launch

__all__ = ["launch"]
