from collections.abc import Callable

import torch
from torch import Tensor


def clamped_swiglu(gate: Tensor, up: Tensor, alpha: float, limit: float) -> Tensor:
    gate = gate.clamp(max=limit)
    return gate * torch.sigmoid(gate * alpha) * (up.clamp(-limit, limit) + 1)


def mixed(x: Tensor, indices: Tensor, weights: Tensor, count: int, mlp: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """The weighted sum of each token's experts, in the dtype to which their outputs and `weights` promote.

    `mlp` takes rows [picks, 1, H] in the order of their experts, and those experts, with `count` for one out of range.
    """
    is_absent = (indices < 0) | (indices >= count)
    owners, order = indices.long().masked_fill(is_absent, count).flatten().sort(stable=True)
    rows = x.unsqueeze(0).flatten(0, -2)[order // max(indices.shape[-1], 1)]
    outputs = mlp(rows[:, None], owners)[order.argsort(), 0].unflatten(0, indices.shape)
    return (outputs.masked_fill(is_absent[..., None], 0) * weights.masked_fill(is_absent, 0)[..., None]).sum(-2)


def biased(y: Tensor, bias: Tensor | None, owners: Tensor) -> Tensor:
    return y if bias is None else y + bias[owners.clamp(max=len(bias) - 1), None].to(y.dtype)
