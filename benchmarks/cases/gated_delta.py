"""`decode_gated_delta` at Qwen3.5-9B's sizes, beside the same step in PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.cases import inputs as make
from benchmarks.cases.case import Case, Tensors
from benchmarks.contender import Contender, ours

_KEY_HEADS, _HEADS, _TAPS = 16, 32, 4


def _inputs(batch: int) -> Tensors:
    size = make.HEAD_DIM
    channels = (2 * _KEY_HEADS + _HEADS) * size
    by_sequence = [
        (batch, channels),
        (batch, _HEADS * size),
        (batch, _HEADS),
        (batch, _HEADS),
        (batch, channels, _TAPS),
    ]
    shapes = *by_sequence, (batch, _HEADS, size, size), (channels, _TAPS), (_HEADS,), (_HEADS,), (size,)
    dtypes = (torch.float32 if len(shape) == 4 else torch.bfloat16 for shape in shapes)
    return tuple(
        torch.randn(shape, dtype=dtype, device=make.DEVICE) for shape, dtype in zip(shapes, dtypes, strict=True)
    )


def _step(qkv: Tensor, z: Tensor, a: Tensor, b: Tensor, history: Tensor, state: Tensor, *weights: Tensor) -> Tensors:
    taps, a_log, dt_bias, norm_weight = (each.float() for each in weights)
    history, size = torch.cat((history[..., 1:], qkv[..., None]), -1), state.shape[-1]
    q, k, v = F.silu((history * taps).sum(-1)).unflatten(1, (-1, size)).split([_KEY_HEADS, _KEY_HEADS, _HEADS], 1)
    q, k = (F.rms_norm(each, (size,), eps=1e-6 / size).repeat_interleave(2, 1)[..., None] for each in (q, k))
    q, k = q / size, k / size**0.5
    state = state * (-a_log.exp() * F.softplus(a + dt_bias)).exp()[..., None, None]
    state = state + k * ((v - (state * k).sum(2)) * b.float().sigmoid()[..., None])[:, :, None]
    y = F.rms_norm((state * q).sum(2), (size,), norm_weight, 1e-6).flatten(1) * F.silu(z.float())
    return y.to(z.dtype), history, state


CASES = [
    Case(
        _inputs,
        _step,
        [ours("decode_gated_delta", lambda op, *inputs: (op(*inputs), *inputs[4:6]))],
        [Contender("eager", _step), Contender("Inductor", _step, compiled=True)],
        only_at=(1, 16),
        is_fixed=True,
    )
]
