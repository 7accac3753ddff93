"""Lp normalization along any dimension, its gradient, and its bit-faithful form."""

from cute_kernels.normalize.plan import launch

__all__ = ["launch"]
