"""The ops in plain PyTorch, sharing no code with the package. They check outputs, and Inductor compiles them."""

import torch
import torch.nn.functional as F
from torch import Tensor

EPS = 1e-5
ROPE_BASE = 500000.0


def rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    wide = x.float()
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + EPS) * weight.float()).to(x.dtype)


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    h = x + residual
    return rms_norm(h, weight), h


def eager_rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    return F.rms_norm(x, weight.shape, weight, EPS)


def eager_add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    h = x + residual
    return eager_rms_norm(h, weight), h


def swiglu(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, -1)
    return F.silu(gate) * up


def cos_sin(positions: Tensor, inv_freq: Tensor) -> tuple[Tensor, Tensor]:
    angles = positions[:, None] * inv_freq
    return angles.cos(), angles.sin()


def rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> tuple[Tensor, Tensor]:
    cos, sin = cos[:, None], sin[:, None]

    def rotate(x: Tensor) -> Tensor:
        u, v = (x[..., ::2], x[..., 1::2]) if interleaved else x.chunk(2, -1)
        pair = (u * cos - v * sin).to(x.dtype), (u * sin + v * cos).to(x.dtype)
        return torch.stack(pair, -1).flatten(-2) if interleaved else torch.cat(pair, -1)

    return rotate(q), rotate(k)


def nvfp4_global_scale(x: Tensor) -> Tensor:
    return x.abs().amax().float() / 2688


def quantize_nvfp4(x: Tensor, global_scale: Tensor, swizzled: bool) -> tuple[Tensor, Tensor]:
    blocks = x.float().unflatten(-1, (-1, 16))
    scales = (blocks.abs().amax(-1) / 6 / global_scale).clamp(2**-6, 448).to(torch.float8_e4m3fn)
    scaled = blocks * (1 / global_scale / scales.float())[..., None]
    size = scaled.abs()
    codes = scaled.signbit().to(torch.uint8) << 3
    for passed in (size > 0.25, size >= 0.75, size > 1.25, size >= 1.75, size > 2.5, size >= 3.5, size > 5):
        codes = codes + passed
    codes = codes.flatten(-2)
    return codes[:, ::2] | (codes[:, 1::2] << 4), _swizzle(scales) if swizzled else scales


def dequantize_nvfp4(data: Tensor, scales: Tensor, global_scale: Tensor, swizzled: bool) -> Tensor:
    rows, columns = data.shape[0], data.shape[1] // 8
    if swizzled:
        scales = _unswizzle(scales, rows, columns)
    shifts = torch.arange(0, 8, 4, dtype=torch.uint8, device=data.device)
    codes = (data[..., None] >> shifts).view(rows, columns, 16)
    level = (codes & 7).float()
    size = torch.where(level < 5, level / 2, torch.where(level < 7, level - 2, 6.0))
    values = torch.where((codes & 8) != 0, -size, size)
    return (values * (scales.float() * global_scale)[..., None]).flatten(-2).bfloat16()


def _swizzle(scales: Tensor) -> Tensor:
    rows, columns = scales.shape
    padded = F.pad(scales.view(torch.uint8), (0, -columns % 4, 0, -rows % 128))
    tiles = padded.view(-1, 4, 32, padded.shape[1] // 4, 4)
    return tiles.transpose(1, 3).reshape(padded.shape).view(scales.dtype)


def _unswizzle(scales: Tensor, rows: int, columns: int) -> Tensor:
    tiles = scales.reshape(-(-rows // 128), -(-columns // 4), 32, 4, 4)
    return tiles.transpose(1, 3).flatten(3).flatten(0, 2)[:rows, :columns]
