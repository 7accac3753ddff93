"""Lp normalization and its bit-faithful form."""

import torch
from torch import Tensor

from torch_blockops.reference.precision import gradient_dtype, rounded, widened

_ACCUMULATORS = 256


def _divided(x: Tensor, divisor: Tensor) -> Tensor:
    """Zero where the divisor is, with a finite gradient there."""
    return x / divisor.masked_fill(divisor == 0, torch.inf)


def lp_normalize(x: Tensor, p: int, dim: int, eps: float) -> Tensor:
    wide = widened(x)
    return rounded(_divided(wide, torch.linalg.vector_norm(wide, p, dim, keepdim=True).clamp_min(eps)), x.dtype)


def lp_normalize_backward(grad_y: Tensor, x: Tensor, p: int, dim: int, eps: float) -> Tensor:
    """Return the gradient of `x`, not yet rounded to its dtype."""
    grad, x = grad_y.to(gradient_dtype(x)), x.to(gradient_dtype(x))
    norm = torch.linalg.vector_norm(x.double(), p, dim, keepdim=True).to(x.dtype)
    divisor = norm.clamp_min(eps)
    y = _divided(x, divisor)
    along_y = (grad * y).sum(dim, keepdim=True).masked_fill(norm < eps, 0)
    return _divided(grad - (y if p == 2 else x.sign()) * along_y, divisor)


def l2_normalize_faithful(x: Tensor, dim: int) -> Tensor:
    if x.dtype is torch.float64:
        return (x / x.square().sum(dim, keepdim=True).sqrt()).contiguous()
    rows = x.movedim(dim, -1).float()
    sums = rows.new_zeros((*rows.shape[:-1], _ACCUMULATORS))
    for values in rows.split(_ACCUMULATORS, -1):
        own = sums[..., : values.shape[-1]]
        own.copy_(_add_square(own, values))
    while sums.shape[-1] > 1:
        sums = torch.add(*sums.chunk(2, -1))
    # A vector library's fp32 root may be a unit off. Rounding an fp64 root again is exact.
    norm = sums.to(x.dtype).double().sqrt().float().to(x.dtype)
    return _with_gpu_nans((rows / norm.float()).to(x.dtype).movedim(-1, dim).contiguous())


def _add_square(total: Tensor, value: Tensor) -> Tensor:
    """An fp32 FMA. An inexact fp64 sum is moved to its odd neighbour, so that rounding it again does no harm."""
    a, b = total.double(), value.double().square()
    nearest = a + b
    error = torch.minimum(a, b) - (nearest - torch.maximum(a, b))
    bits = nearest.view(torch.int64)
    odd = (bits - (error < 0).long()) | (error.abs() > 0).long()
    return odd.view(torch.float64).float()


def _with_gpu_nans(y: Tensor) -> Tensor:
    """A GPU's arithmetic gives one NaN, with every bit but the sign set."""
    integers = torch.int32 if y.dtype is torch.float32 else torch.int16
    y.view(integers).masked_fill_(y.isnan(), torch.iinfo(integers).max)
    return y
