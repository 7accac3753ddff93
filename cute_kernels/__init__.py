"""The CuTe DSL kernels behind `torch_blockops`. Internal: they trust their caller to have checked the arguments."""

from cute_kernels import global_scale, rope, rows

__all__ = ["global_scale", "rope", "rows"]
