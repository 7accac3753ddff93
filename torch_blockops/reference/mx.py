"""MXFP4 and MXFP8. The data's dtype, uint8 or E4M3, tells them apart."""

import torch
from torch import Tensor

from torch_blockops.reference import blocks, e2m1, scale_layouts
from torch_blockops.reference.precision import rounded, widened

BLOCK = 32
# The largest exponent, the mantissa's bits and the largest value of an element.
_ELEMENTS = {torch.uint8: (2, 1, 6.0), torch.float8_e4m3fn: (8, 3, 448.0)}


def _scale_bytes(largest: Tensor, data_dtype: torch.dtype, scale_rule: str) -> Tensor:
    top_exponent, mantissa_bits, top = _ELEMENTS[data_dtype]
    if scale_rule == "rceil":
        wanted = largest / torch.full_like(largest, top)
        return torch.where(wanted <= 2.0**-127, 0, (wanted.view(torch.int32) + 0x7FFFFF) >> 23)
    half_step = 1 << (22 - mantissa_bits) if scale_rule == "even" else 0
    return (((largest.view(torch.int32) + half_step) >> 23) - top_exponent).clamp(min=0)


def quantize(x: Tensor, data_dtype: torch.dtype, scale_layout: str, scale_rule: str) -> tuple[Tensor, Tensor]:
    values = blocks.split(x, BLOCK)
    broken = ~values.isfinite().all(-1, keepdim=True)
    values = values.masked_fill(broken, 0)
    exponents = _scale_bytes(values.abs().amax(-1, keepdim=True), data_dtype, scale_rule)
    scaled = (values * ((254 - exponents) << 23).view(torch.float32)).flatten(-2)
    data = e2m1.pack(e2m1.encode(scaled)) if data_dtype is torch.uint8 else blocks.to_fp8(scaled, data_dtype)
    scale_bytes = exponents.masked_fill(broken, 0xFF).squeeze(-1).to(torch.uint8)
    return data, scale_layouts.to_layout(scale_bytes, scale_layout).view(torch.float8_e8m0fnu)


def dequantize(data: Tensor, scales: Tensor, scale_layout: str, dtype: torch.dtype) -> Tensor:
    values = blocks.split(e2m1.decode(e2m1.unpack(data)) if data.dtype is torch.uint8 else data, BLOCK)
    factors = scale_layouts.from_layout(scales.float(), values.shape[:-1], scale_layout)
    return (values * factors.unsqueeze(-1)).flatten(-2).to(dtype).contiguous()


def linear(x: Tensor, data: Tensor, scales: Tensor, bias: Tensor | None) -> Tensor:
    y = widened(x) @ e2m1.scaled_weight(data, scales.float(), BLOCK).t()
    return rounded(y if bias is None else y + bias, x.dtype)
