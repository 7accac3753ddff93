"""One token of a gated delta net, as Qwen3.5's linear attention computes it."""

import torch
import torch.nn.functional as F
from torch import Tensor

_L2_EPS = 1e-6


def step(
    qkv: Tensor,
    z: Tensor,
    a: Tensor,
    b: Tensor,
    conv_state: Tensor,
    state: Tensor,
    conv_weight: Tensor,
    a_log: Tensor,
    dt_bias: Tensor,
    norm_weight: Tensor,
    eps: float,
) -> Tensor:
    """Advance both states in place, and return the output in fp64."""
    batch, heads, key_dim, value_dim = state.shape
    key_heads = (qkv.shape[1] - z.shape[1]) // (2 * key_dim)
    window = torch.cat((conv_state[..., 1:], qkv[..., None]), -1)
    mixed = F.silu((_wide(window) * _wide(conv_weight)).sum(-1))
    q, k, v = mixed.split([key_heads * key_dim, key_heads * key_dim, heads * value_dim], -1)
    q, k = (
        _unit(each.reshape(batch, key_heads, key_dim, 1)).repeat_interleave(heads // key_heads, 1) for each in (q, k)
    )
    decay = (-_wide(a_log).exp() * F.softplus(_wide(a) + _wide(dt_bias))).exp()
    memory = _wide(state) * decay[..., None, None]
    delta = (v.reshape(batch, heads, value_dim) - (memory * k).sum(2)) * _wide(b).sigmoid()[..., None]
    memory = memory + k * delta[:, :, None]
    out = (memory * (q / key_dim**0.5)).sum(2)
    out = out * ((out * out).mean(-1, keepdim=True) + eps).rsqrt() * _wide(norm_weight)
    y = out.flatten(1) * F.silu(_wide(z))
    conv_state.copy_(window)
    state.copy_(memory)
    return y


def _wide(x: Tensor) -> Tensor:
    """Dense too, since ATen's bits follow the layout."""
    return x.double().contiguous()


def _unit(x: Tensor) -> Tensor:
    return x * ((x * x).sum(2, keepdim=True) + _L2_EPS).rsqrt()
