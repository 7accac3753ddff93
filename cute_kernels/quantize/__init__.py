"""The quantizers whose scales span more than a row."""

from cute_kernels.quantize import block_scaled, fp8_plan, global_scale

__all__ = ["block_scaled", "fp8_plan", "global_scale"]
