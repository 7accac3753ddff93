"""Kernels that take a tensor row by row: the norms, the gated activations, most quantizers, and the loss."""

from cute_kernels.rowwise import norm_backward, softmax_statistics
from cute_kernels.rowwise.kernel import launch

__all__ = ["launch", "norm_backward", "softmax_statistics"]
