from typing import overload

import torch
from torch import Tensor

from torch_blockops.functional.norm import fused_add_rms_norm, rms_norm
from torch_blockops.ops import checks


class RMSNorm(torch.nn.RMSNorm):
    """`torch.nn.RMSNorm` on our kernels, with the same arguments and state dict.

    `norm(x)` returns the norm of `x`. `norm(x, residual=r)` returns `(y, h)`, where `h = x + r` and `y` is the
    norm of `h`. The residual has x's dtype or fp32, and `y` has x's. It is a keyword because PyTorch's
    `SequenceParallel` silently drops every positional argument after the first.
    """

    @overload
    def forward(self, x: Tensor, *, residual: None = None) -> Tensor: ...
    @overload
    def forward(self, x: Tensor, *, residual: Tensor) -> tuple[Tensor, Tensor]: ...
    def forward(self, x: Tensor, *, residual: Tensor | None = None) -> Tensor | tuple[Tensor, Tensor]:
        if x.is_nested:
            h = x if residual is None else x + residual
            return super().forward(h) if residual is None else (super().forward(h).to(x.dtype), h)
        shape, weight, eps = self.normalized_shape, self.weight, self.eps
        if x.shape[-len(shape) :] != shape:
            raise checks.bad_shape("nn.RMSNorm", "x", x, f"[..., {', '.join(map(str, shape))}]")
        if eps is None:
            eps = torch.finfo(torch.float64 if x.dtype is torch.float64 else torch.float32).eps
        if len(shape) == 1:
            return rms_norm(x, weight, eps) if residual is None else fused_add_rms_norm(x, residual, weight, eps)

        rows, flat_weight = x.flatten(-len(shape)), None if weight is None else weight.flatten()
        if residual is None:
            return rms_norm(rows, flat_weight, eps).view(x.shape)
        checks.same_shape_and_device("nn.RMSNorm", "residual", residual, "x", x)
        y, h = fused_add_rms_norm(rows, residual.flatten(-len(shape)), flat_weight, eps)
        return y.view(x.shape), h.view(x.shape)
