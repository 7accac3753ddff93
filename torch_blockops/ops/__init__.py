"""Importing this package registers `torch.ops.blockops.*`."""

from torch_blockops.ops import activation, block_scaled, fp8, fp8_linear, mx, norm, nvfp4, quantizers, rope  # noqa: F401
