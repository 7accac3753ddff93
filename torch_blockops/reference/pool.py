"""Global pools over `[N, C, *spatial]`."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from torch_blockops.reference.precision import gradient_dtype, rounded, widened


def pooled_shape(shape: Sequence[int]) -> tuple[int, ...]:
    return *shape[:2], *[1] * (len(shape) - 2)


def _spatial(x: Tensor) -> tuple[int, ...]:
    return tuple(range(2, x.ndim))


def average(x: Tensor) -> Tensor:
    if x.numel() == 0:
        return x.new_zeros(pooled_shape(x.shape))
    return rounded(widened(x).mean(_spatial(x), keepdim=True), x.dtype)


def maximum(x: Tensor) -> Tensor:
    if x.numel() == 0:
        return x.new_full(pooled_shape(x.shape), -math.inf)
    return x.contiguous().amax(_spatial(x), keepdim=True)


def lp(x: Tensor, p: int) -> Tensor:
    if x.numel() == 0:
        return x.new_zeros(pooled_shape(x.shape))
    return rounded(_norm(widened(x), p), x.dtype)


def _norm(x: Tensor, p: int) -> Tensor:
    """Taken in units of the largest magnitude, so that no power overflows."""
    largest = x.detach().abs().amax(_spatial(x), keepdim=True)
    unit = torch.where(largest.isfinite() & (largest > 0), largest, 1)
    return torch.linalg.vector_norm(x / unit, p, _spatial(x), keepdim=True) * unit


def average_backward(grad_y: Tensor, shape: Sequence[int]) -> Tensor:
    return (grad_y.to(gradient_dtype(grad_y)) / math.prod(shape[2:])).to(grad_y.dtype).expand(shape)


def maximum_backward(grad_y: Tensor, x: Tensor, y: Tensor) -> Tensor:
    ties = x == y
    return ties * (grad_y.to(gradient_dtype(x)) / ties.sum(_spatial(x), keepdim=True)).to(x.dtype)


def lp_backward(grad_y: Tensor, x: Tensor, p: int) -> Tensor:
    grad, x = grad_y.to(gradient_dtype(x)), x.to(gradient_dtype(x))
    if p == 1 or x.numel() == 0:
        return grad * x.sign()
    # Found again, since the power would multiply the output's rounding error. A CPU's fp32 norm drifts when long.
    norm = _norm(x.double() if x.is_cpu else x, p).to(x.dtype)
    ratio = x / norm.masked_fill(norm == 0, math.inf)
    return grad * (ratio if p == 2 else ratio * ratio.abs() ** (p - 2))
