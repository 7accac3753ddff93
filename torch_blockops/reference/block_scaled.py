"""Four-bit values with an fp32 scale for each block of the flattened tensor. Each step is one fp32 operation."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from torch_blockops.reference import blocks, e2m1

_SMALLEST_SCALE = 1e-12


def _split(flat: Tensor, block_size: int) -> Tensor:
    # A block may be far larger than the tensor.
    return blocks.split(flat, min(block_size, max(flat.numel(), 1)))


def quantize(x: Tensor, block_size: int, encoding: str) -> tuple[Tensor, Tensor]:
    values = _split(x.reshape(-1), block_size)
    largest = values.abs().amax(-1, keepdim=True)
    broken = ~largest.isfinite()
    scales = (largest / torch.full_like(largest, e2m1.LARGEST)).clamp(min=_SMALLEST_SCALE)
    scaled = blocks.join((values / scales).masked_fill(broken, 0), x.numel())
    if encoding == "int":
        data = (scaled.clamp(-6, 6).round() + 6).to(torch.uint8)
    else:
        data = e2m1.pack(e2m1.encode(blocks.split(scaled, 2).flatten()))
    return data, scales.squeeze(-1).masked_fill(broken.squeeze(-1), torch.nan)


def dequantize(
    data: Tensor, scales: Tensor, shape: Sequence[int], block_size: int, encoding: str, dtype: torch.dtype
) -> Tensor:
    count = math.prod(shape)
    values = data.float() - 6 if encoding == "int" else e2m1.decode(e2m1.unpack(data))[:count]
    decoded = blocks.join(_split(values, block_size) * scales.unsqueeze(-1), count)
    return decoded.reshape(shape).to(dtype, copy=True)
