from collections.abc import Sequence

import torch
from torch import Tensor

from torch_blockops.ops.registry import call


def quantize_block_scaled(x: Tensor, block_size: int = 32, *, encoding: str = "e2m1") -> tuple[Tensor, Tensor]:
    """Return flat `(data, scales)`, with an fp32 scale for each `block_size` values of the flattened `x`.

    Args:
        block_size: a power of two, at least 16. The last block may be partial.
        encoding: `"e2m1"` packs two FP4 codes to a byte. `"int"` stores an integer from -6 to 6, plus 6, in each.
    """
    return call("quantize_block_scaled", x, block_size, encoding=encoding)


def dequantize_block_scaled(
    data: Tensor,
    scales: Tensor,
    shape: Sequence[int],
    block_size: int = 32,
    *,
    encoding: str = "e2m1",
    dtype: torch.dtype | None = None,
) -> Tensor:
    """Decode the output of `quantize_block_scaled` to `shape` in fp32, and round once to `dtype` (bf16 by default)."""
    return call("dequantize_block_scaled", data, scales, shape, block_size, encoding=encoding, dtype=dtype)
