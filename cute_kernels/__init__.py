"""The CuTe DSL kernels behind `torch_blockops`. Internal: they trust their caller to have checked the arguments."""

from cute_kernels import block_scaled, fp8_tiles, global_scale, rope, rows

__all__ = ["block_scaled", "fp8_tiles", "global_scale", "rope", "rows"]
