"""A decode step of a gated delta net: the convolution, the delta rule and the gated norm."""

from cute_kernels.gated_delta.plan import launch, takes

__all__ = ["launch", "takes"]
