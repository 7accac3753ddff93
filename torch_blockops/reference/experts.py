from collections.abc import Callable

import torch
from torch import Tensor

from torch_blockops.reference.precision import gradient_dtype


def clamped_swiglu(gate: Tensor, up: Tensor, alpha: float, limit: float) -> Tensor:
    gate = gate.clamp(max=limit)
    return gate * torch.sigmoid(gate * alpha) * (up.clamp(-limit, limit) + 1)


def mixed(x: Tensor, indices: Tensor, weights: Tensor, count: int, mlp: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """The weighted sum of each token's experts, in the dtype to which their outputs and `weights` promote.

    `mlp` takes rows [picks, 1, H] in the order of their experts, and those experts, with `count` for one out of range.
    """
    is_absent = (indices < 0) | (indices >= count)
    owners, order = indices.long().masked_fill(is_absent, count).flatten().sort(stable=True)
    # With a place for each pick, x's gradient is a plain sum. That of a repeated index is added up in any order.
    tokens, top_k = x.unsqueeze(0).flatten(0, -2), max(indices.shape[-1], 1)
    rows = tokens[:, None].expand(-1, top_k, -1)[order // top_k, order % top_k]
    outputs = mlp(rows[:, None], owners)[order.argsort(), 0].unflatten(0, indices.shape)
    return (outputs.masked_fill(is_absent[..., None], 0) * weights.masked_fill(is_absent, 0)[..., None]).sum(-2)


def biased(y: Tensor, bias: Tensor | None, owners: Tensor) -> Tensor:
    if bias is None:
        return y
    if bias.requires_grad:
        # Its gradient is added up pick by pick in its own dtype: 16 bits stall, and on the CPU fp32 takes any order.
        bias = bias.to(gradient_dtype(bias) if bias.is_cuda else torch.float64)
    return y + bias[owners.clamp(max=len(bias) - 1), None].to(y.dtype)
