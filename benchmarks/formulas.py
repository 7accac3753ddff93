"""The ops in plain PyTorch, sharing no code with the package. They check outputs, and Inductor compiles them."""

from functools import reduce

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.timing import Function

EPS = 1e-5
NORMALIZE_EPS = 1e-12
ROPE_BASE = 500000.0


def rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    wide = x.float()
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + EPS) * weight.float()).to(x.dtype)


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    h = x + residual
    return rms_norm(h, weight), h


def rms_norm_add(x: Tensor, residual: Tensor, weight: Tensor) -> Tensor:
    return rms_norm(x, weight) + residual


def eager_rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    return F.rms_norm(x, weight.shape, weight, EPS)


def eager_add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    h = x + residual
    return eager_rms_norm(h, weight), h


def swiglu(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, -1)
    return F.silu(gate) * up


def geglu(gate: Tensor, up: Tensor) -> Tensor:
    return F.gelu(gate, approximate="tanh") * up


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


def qk_norm_rope(
    q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, cos: Tensor, sin: Tensor, norm: Function = rms_norm
) -> tuple[Tensor, Tensor]:
    return rope(norm(q, q_weight), norm(k, k_weight), cos, sin, interleaved=False)


def l2_chain(x: Tensor) -> Tensor:
    """ReduceSumSquare, Sqrt and Div, each rounded to x's dtype."""
    return x / x.float().square().sum(-1, keepdim=True).to(x.dtype).sqrt()


def l2_chain_in_order(x: Tensor) -> Tensor:
    """The chain with its 256 accumulators. The square of a bf16 is exact in fp32, so a plain add rounds as an FMA."""
    squares = F.pad(x.float().square(), (0, -x.shape[-1] % 256))
    sums = reduce(torch.add, squares.split(256, -1))
    while sums.shape[-1] > 1:
        sums = torch.add(*sums.chunk(2, -1))
    return x / sums.to(x.dtype).sqrt()


def nvfp4_global_scale(x: Tensor) -> Tensor:
    return x.abs().amax().float() / 2688
