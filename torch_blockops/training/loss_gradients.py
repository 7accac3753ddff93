"""When the gradients of `linear_cross_entropy` are computed.

A sum or a mean gives each token a known share of the loss. Its gradients are then computed in the forward pass, while
each chunk's logits exist, and the backward pass only scales them. Otherwise that pass computes the logits again.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_blockops.training import loss_chunks


class Settings(NamedTuple):
    ignore_index: int
    logit_scale: float
    softcap: float | None
    chunk_size: int


def _run(*args: Any) -> tuple[Tensor, ...]:
    return (loss_chunks.run_as_op if torch.compiler.is_compiling() else loss_chunks.run)(*args)


class Loss(torch.autograd.Function):
    """The losses' sum over `divisor`, or without one each token's loss. `decode` stands for a quantized `weight`."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        labels: Tensor,
        divisor: Tensor | None,
        decode: Callable[[], Tensor] | None,
        wanted: list[bool],
        settings: Settings,
    ) -> Tensor:
        # The gradients would underflow in fp16, without the loss scale that only the backward pass knows.
        ctx.is_early = divisor is not None and any(wanted) and x.dtype is not torch.float16
        ctx.decode, ctx.wanted, ctx.settings = decode, wanted, settings
        shares = divisor.reciprocal().expand(labels.shape) if divisor is not None and ctx.is_early else None
        now = wanted if ctx.is_early else [False] * 3
        losses, *grads = _run(x, weight if decode is None else decode(), bias, labels, shares, now, *settings)
        if ctx.is_early and torch.compiler.is_compiling():
            ctx.save_for_backward(*grads)
        else:
            ctx.save_for_backward(x, weight, bias, labels, divisor)
            ctx.grads = grads if ctx.is_early else None
        return losses if divisor is None else losses.sum() / divisor

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if not torch.compiler.is_compiling() and torch.is_grad_enabled():
            raise RuntimeError("blockops.linear_cross_entropy has no second derivative, so create_graph must be False")
        # With a dimension, the factor is not rounded to the gradient's dtype.
        if ctx.is_early and torch.compiler.is_compiling():
            grads = [(each * grad[None]).to(each.dtype) for each in ctx.saved_tensors]
        elif ctx.grads is not None:
            # The weight's gradient is too large to copy, so it is given away. Under `retain_graph` it is made again.
            grads, ctx.grads = ctx.grads, None
            # To wait for the factor, which is usually 1, takes less time than a pass over that gradient.
            if not ctx.wanted[1] or loss_chunks.is_capturing(grad) or grad != 1:
                grads = [each.mul_(grad[None]) for each in grads]
        else:
            x, weight, bias, labels, divisor = ctx.saved_tensors
            shares = grad if divisor is None else (grad / divisor).expand(labels.shape)
            weight = weight if ctx.decode is None else ctx.decode()
            grads = list(_run(x, weight, bias, labels, shares, ctx.wanted, *ctx.settings)[1:])
        return *[each if is_wanted else None for each, is_wanted in zip(grads, ctx.wanted, strict=True)], *[None] * 5
