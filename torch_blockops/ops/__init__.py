"""Importing this package registers `torch.ops.blockops.*`."""

from torch_blockops.ops import activation, norm, nvfp4, quantizers, rope  # noqa: F401
