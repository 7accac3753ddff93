"""Reduces each map of `[N, C, *spatial]` to one value. Other kernels add up their partial sums with it too."""

from cute_kernels.pool.plan import add_column_sums, launch

__all__ = ["add_column_sums", "launch"]
