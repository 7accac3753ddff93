"""The norms and SwiGLU for layers that train in FP8. Each returns an `Fp8Input`, and never stores its own result.

Codes carry no gradient, so a link to the producer's formula goes with them. `transposed_too` says whether a layer's
weight will need the transposed form. Defaults that are floats are spelled out, as in `FP8TrainingLinear`.
"""

from typing import Any

import torch
from torch import Tensor

from torch_blockops.functional import fp8
from torch_blockops.nn.fp8_training_linear import Fp8Input, as_rows, refuse_second_derivative
from torch_blockops.ops.norm import norm_gradients


def _without_values(like: Tensor) -> Tensor:
    return like.new_empty_strided(like.shape, [0] * like.ndim)


class _SwigluLink(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return _without_values(gate)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        refuse_second_derivative()
        return torch.ops.blockops._swiglu_backward.default(grad, *ctx.saved_tensors)


class _NormLink(torch.autograd.Function):
    """If it `passes_on` h, the norm's backward kernel adds the gradient from h's other readers, which saves a pass."""

    @staticmethod
    def forward(ctx: Any, h: Tensor, weight: Tensor | None, eps: float, offset: float, passes_on: bool) -> Any:
        ctx.save_for_backward(h, weight)
        ctx.eps, ctx.offset = eps, offset
        return (_without_values(h), h.detach()) if passes_on else _without_values(h)

    @staticmethod
    def backward(ctx: Any, grad: Tensor, grad_h: Tensor | None = None) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        h, weight = ctx.saved_tensors
        return *norm_gradients(grad, h, weight, grad_h, ctx.eps, ctx.offset, ctx.needs_input_grad[1]), None, None, None


def _input(link: Tensor, forms: Any) -> Fp8Input:
    return Fp8Input(link, (*forms, None, None)[:4])


def swiglu(gate: Tensor, up: Tensor, transposed_too: bool) -> Fp8Input:
    op = fp8.swiglu_fp8_dual if transposed_too else fp8.swiglu_fp8
    forms = op(as_rows(gate), as_rows(up), scale_layout="column", amax_eps=0.0)
    return _input(_SwigluLink.apply(gate, up), forms)


def rms_norm(x: Tensor, weight: Tensor | None, eps: float, offset: float, transposed_too: bool) -> Fp8Input:
    op = fp8.rms_norm_fp8_dual if transposed_too else fp8.rms_norm_fp8
    forms = op(as_rows(x), weight, eps, weight_offset=offset, scale_layout="column", amax_eps=0.0)
    return _input(_NormLink.apply(x, weight, eps, offset, False), forms)


def add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor | None, eps: float, offset: float, transposed_too: bool
) -> tuple[Fp8Input, Tensor]:
    op = fp8.fused_add_rms_norm_fp8_dual if transposed_too else fp8.fused_add_rms_norm_fp8
    *forms, h = op(
        as_rows(x), as_rows(residual), weight, eps, weight_offset=offset, scale_layout="column", amax_eps=0.0
    )
    link, h = _NormLink.apply(h.view(x.shape), weight, eps, offset, True)
    return _input(link, forms), h
