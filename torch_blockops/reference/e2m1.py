"""The 4-bit float: codes 0 to 7 mean 0, 0.5, 1, 1.5, 2, 3, 4 and 6, and bit 3 is the sign."""

import torch
from torch import Tensor

LARGEST = 6.0
_MIDPOINTS = (0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0)


def encode(values: Tensor) -> Tensor:
    """Round to the nearest code, ties to the even one, and saturate."""
    magnitudes = values.abs()
    codes = values.signbit().to(torch.uint8) << 3
    for code_below, midpoint in enumerate(_MIDPOINTS):
        codes += magnitudes >= midpoint if code_below % 2 else magnitudes > midpoint
    return codes


def decode(codes: Tensor) -> Tensor:
    steps = (codes & 7).float()
    magnitudes = torch.maximum(torch.maximum(steps * 0.5, steps - 2), steps * 2 - 8)
    return torch.where(codes >= 8, -magnitudes, magnitudes)


def pack(codes: Tensor) -> Tensor:
    return codes[..., 0::2] | (codes[..., 1::2] << 4)


def unpack(data: Tensor) -> Tensor:
    return torch.stack((data & 15, data >> 4), -1).flatten(-2)


def scaled_weight(data: Tensor, scales: Tensor, block: int) -> Tensor:
    """Each packed code times its block's scale, in fp64, so that neither TF32 nor autocast can coarsen a product."""
    byte_values = decode(unpack(torch.arange(256, device=data.device).to(torch.uint8).unsqueeze(-1))).double()
    weight = torch.nn.functional.embedding(data.int(), byte_values).view(*scales.shape, block)
    return weight.mul_(scales.double().unsqueeze(-1)).flatten(-2)
