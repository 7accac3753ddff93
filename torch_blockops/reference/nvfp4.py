"""Each step is one fp32 operation. Divisors are tensors, since PyTorch may turn a scalar one into a reciprocal."""

import torch
from torch import Tensor

from torch_blockops.reference import blocks, e2m1, scale_layouts
from torch_blockops.reference.precision import rounded, widened

BLOCK = 16
_SMALLEST_SCALE, _LARGEST_SCALE, _NAN_SCALE_BYTE = 2.0**-6, 448.0, 0x7F
_SMALLEST_GLOBAL_SCALE = 2.0**-120
_SEARCH_STEPS = (0, -1, 1, 4, 5)


def global_scale(x: Tensor) -> Tensor:
    if x.numel() == 0:
        return x.new_ones((), dtype=torch.float32)
    largest = x.float().abs().nan_to_num(nan=0.0, posinf=0.0).amax()
    scale = largest / torch.full_like(largest, e2m1.LARGEST * _LARGEST_SCALE)
    return torch.where(largest == 0, 1.0, scale.clamp(min=_SMALLEST_GLOBAL_SCALE))


def multiplier(global_scale: Tensor, is_inverse: bool) -> Tensor:
    return torch.ones_like(global_scale) / global_scale if is_inverse else global_scale


def _codes(values: Tensor, scale_bytes: Tensor, inverse_g: Tensor) -> Tensor:
    return e2m1.encode(values * (inverse_g / scale_bytes.view(torch.float8_e4m3fn).float()))


def _least_error_scale(values: Tensor, scale_bytes: Tensor, inverse_g: Tensor) -> Tensor:
    """Errors are in units of the global scale, so that their squares stay in range, and are added pairwise."""
    magnitudes, candidates, errors = values.abs(), [], []
    for step in _SEARCH_STEPS:
        candidate = (scale_bytes.int() + step).clamp(0x08, 0x7E).to(torch.uint8)
        decoded = e2m1.decode(_codes(magnitudes, candidate, inverse_g)) * candidate.view(torch.float8_e4m3fn).float()
        error = (magnitudes * inverse_g - decoded).square()
        while error.shape[-1] > 1:
            error = error[..., 0::2] + error[..., 1::2]
        candidates.append(candidate)
        errors.append(error)
    return torch.cat(candidates, -1).gather(-1, torch.cat(errors, -1).argmin(-1, keepdim=True))


def quantize(x: Tensor, global_scale: Tensor, scale_layout: str, scale_rule: str) -> tuple[Tensor, Tensor]:
    values, g = blocks.split(x, BLOCK), global_scale.reshape(())
    largest, inverse_g = values.abs().amax(-1, keepdim=True), torch.ones_like(g) / g
    wanted = largest / torch.full_like(g, e2m1.LARGEST) / g
    scale_bytes = wanted.clamp(_SMALLEST_SCALE, _LARGEST_SCALE).to(torch.float8_e4m3fn).view(torch.uint8)
    if scale_rule == "mse":
        scale_bytes = _least_error_scale(values, scale_bytes, inverse_g)
    broken = ~largest.isfinite()
    data = e2m1.pack(_codes(values, scale_bytes, inverse_g).masked_fill(broken, 0).flatten(-2))
    scale_bytes = scale_bytes.masked_fill(broken, _NAN_SCALE_BYTE).squeeze(-1)
    return data, scale_layouts.to_layout(scale_bytes, scale_layout).view(torch.float8_e4m3fn)


def dequantize(data: Tensor, scales: Tensor, global_scale: Tensor, scale_layout: str, dtype: torch.dtype) -> Tensor:
    values = blocks.split(e2m1.decode(e2m1.unpack(data)), BLOCK)
    factors = scale_layouts.from_layout(scales.float(), values.shape[:-1], scale_layout) * global_scale.reshape(())
    return (values * factors.unsqueeze(-1)).flatten(-2).to(dtype).contiguous()


def linear(x: Tensor, data: Tensor, scales: Tensor, global_scale: Tensor, bias: Tensor | None) -> Tensor:
    y = widened(x) @ e2m1.scaled_weight(data, scales, BLOCK).t() * global_scale.reshape(())
    return rounded(y if bias is None else y + bias, x.dtype)
