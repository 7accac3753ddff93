"""The product of E4M3 rows and a 4-bit weight, which is rounded a second time, to E4M3, as FP8 tensor cores need."""

import torch
from torch import Tensor

from torch_blockops.reference import mx, nvfp4

_E4M3 = torch.float8_e4m3fn


def nvfp4_weight(data: Tensor, scales: Tensor, global_scale: Tensor) -> tuple[Tensor, Tensor]:
    """Return the E4M3 weight, and a factor for each of its rows. An eighth of the largest product is within range."""
    weight = nvfp4.dequantize(data, scales, torch.full_like(global_scale, 1 / 8), "row", torch.float32)
    is_broken = (scales.view(torch.uint8) >= 0x7F).any(-1)
    return weight.to(_E4M3), torch.where(is_broken, torch.nan, 8 * global_scale.reshape(()))


def mxfp4_weight(data: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    """The same, with each row's largest scale taken as 2^6."""
    exponents = scales.view(torch.uint8).int()
    largest = torch.nn.functional.pad(exponents, (1, 0)).amax(-1, keepdim=True)
    relative = (exponents - largest + 127 + 6).clamp(min=0).to(torch.uint8).view(torch.float8_e8m0fnu)
    factors = largest.squeeze(-1).to(torch.uint8).view(torch.float8_e8m0fnu).float() * 2.0**-6
    return mx.dequantize(data, relative, "row", torch.float32).to(_E4M3), factors


def stacked_weight(data: Tensor, scales: Tensor, global_scales: Tensor | None, *, inverse: bool) -> list[Tensor]:
    """Experts' 4-bit weights as FP8 ones with scales by channel."""
    if global_scales is None:
        weight, factors = mxfp4_weight(data, scales)
    else:
        weight, factors = nvfp4_weight(data, scales, global_scales.new_ones(()))
        factors = factors * nvfp4.multiplier(global_scales, inverse).reshape(-1, 1)
    return [weight, factors.unsqueeze(-1)]


def scaled(sums: Tensor, factors: Tensor, x_scales: Tensor, bias: Tensor | None) -> Tensor:
    """In the dtype of `sums`. Rows of no values have no scale."""
    y = sums * factors * x_scales if x_scales.shape[-1] else sums
    return y if bias is None else y + bias.to(y.dtype)
