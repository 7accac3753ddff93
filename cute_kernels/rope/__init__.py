"""Rotary embedding of q and k in one launch."""

from cute_kernels.rope.plan import launch

__all__ = ["launch"]
