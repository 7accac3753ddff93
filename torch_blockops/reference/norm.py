import torch
from torch import Tensor

from torch_blockops.reference.precision import gradient_dtype, rounded, widened


def add(x: Tensor, residual: Tensor) -> Tensor:
    return (x + residual).contiguous()


def rms_norm(h: Tensor, weight: Tensor | None, eps: float, weight_offset: float, dtype: torch.dtype) -> Tensor:
    rows = widened(h)
    y = rows * torch.rsqrt(rows.square().mean(-1, keepdim=True) + eps)
    if weight is not None:
        y = y * (weight.double() + weight_offset if weight_offset else weight.double())
    return rounded(y, dtype)


def rms_norm_backward(
    grad_y: Tensor,
    h: Tensor,
    weight: Tensor | None,
    grad_h: Tensor | None,
    eps: float,
    weight_offset: float,
    weight_needs_grad: bool,
) -> tuple[Tensor, Tensor | None]:
    """Return the gradients of `h` and `weight`, not yet rounded to their dtypes."""
    wide = gradient_dtype(h)
    rows, grad = h.to(wide), grad_y.to(wide)
    rstd = torch.rsqrt(rows.square().mean(-1, keepdim=True) + eps)
    normalized = rows * rstd
    grad_weight = None
    if weight is not None:
        if weight_needs_grad:
            grad_weight = (grad * normalized).sum_to_size(weight.shape)
        grad = grad * (weight.to(wide) + weight_offset)
    grad = (grad - normalized * (grad * normalized).mean(-1, keepdim=True)) * rstd
    return grad if grad_h is None else grad + grad_h, grad_weight
