"""Each step is one fp32 operation. Divisors are tensors, since PyTorch may turn a scalar one into a reciprocal."""

import torch
from torch import Tensor

from torch_blockops.reference import e2m1, scale_layouts

BLOCK = 16
_SMALLEST_SCALE, _LARGEST_SCALE, _NAN_SCALE_BYTE = 2.0**-6, 448.0, 0x7F
_SMALLEST_GLOBAL_SCALE = 2.0**-120


def global_scale(x: Tensor) -> Tensor:
    if x.numel() == 0:
        return x.new_ones((), dtype=torch.float32)
    largest = x.float().abs().nan_to_num(nan=0.0, posinf=0.0).amax()
    scale = largest / torch.full_like(largest, e2m1.LARGEST * _LARGEST_SCALE)
    return torch.where(largest == 0, 1.0, scale.clamp(min=_SMALLEST_GLOBAL_SCALE))


def _blocks(values: Tensor) -> Tensor:
    return values.unflatten(-1, (values.shape[-1] // BLOCK, BLOCK))


def quantize(x: Tensor, global_scale: Tensor, scale_layout: str) -> tuple[Tensor, Tensor]:
    blocks, g = _blocks(x.contiguous().float()), global_scale.reshape(())
    largest = blocks.abs().amax(-1, keepdim=True)
    wanted = largest / torch.full_like(g, e2m1.LARGEST) / g
    scales = wanted.clamp(_SMALLEST_SCALE, _LARGEST_SCALE).to(torch.float8_e4m3fn)
    codes = e2m1.encode(blocks * (torch.ones_like(g) / g / scales.float()))
    broken = ~largest.isfinite()
    scale_bytes = scales.view(torch.uint8).masked_fill(broken, _NAN_SCALE_BYTE).squeeze(-1)
    data = e2m1.pack(codes.masked_fill(broken, 0).flatten(-2))
    return data, scale_layouts.to_layout(scale_bytes, scale_layout).view(torch.float8_e4m3fn)


def dequantize(data: Tensor, scales: Tensor, global_scale: Tensor, scale_layout: str, dtype: torch.dtype) -> Tensor:
    blocks = _blocks(e2m1.decode(e2m1.unpack(data.contiguous())))
    factors = scale_layouts.from_layout(scales.float(), blocks.shape[:-1], scale_layout) * global_scale.reshape(())
    return (blocks * factors.unsqueeze(-1)).flatten(-2).to(dtype).contiguous()
