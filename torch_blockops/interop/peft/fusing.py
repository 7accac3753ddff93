"""Plain LoRA, with both of its sums made by the products themselves.

PEFT writes the update, scales it and adds it, each in a pass over the output, and autograd then adds two gradients of
the input. This serves quantized layers, and the linear layers of a patched model.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Linear, Module, Parameter

from torch_blockops import _compat
from torch_blockops.models.originals import has_original_forward, is_watched
from torch_blockops.models.patched import IN_PATCHED_MODEL
from torch_blockops.nn.fp4_linear import product_dtype
from torch_blockops.nn.quantized_linear import QuantizedLinear


class _Fork(torch.autograd.Function):
    """x for the base layer, whose gradient nobody else holds, and x times A."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, a: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, a)
        return x.view_as(x), F.linear(x, a)

    @staticmethod
    def backward(ctx: Any, grad_x: Tensor, grad_low: Tensor) -> tuple[Tensor, Tensor | None]:
        x, a = ctx.saved_tensors
        add = torch.addmm if torch.is_grad_enabled() else Tensor.addmm_
        return add(grad_x, grad_low, a), None if x is None else grad_low.T @ x


def forward(stock: Callable[..., Tensor], wrapper: Any, *args: Any, **kwargs: Any) -> Tensor:
    is_plain_call = not torch.compiler.is_compiling() and len(args) == 1 and not kwargs
    adapter = _plain_adapter(wrapper, args[0]) if is_plain_call else None
    if adapter is None:
        return stock(wrapper, *args, **kwargs)
    (x,), dropout = args, wrapper.lora_dropout[adapter]
    a, b = (factors[adapter].weight.to(x.dtype) for factors in (wrapper.lora_A, wrapper.lora_B))
    rows = x.flatten(0, -2)
    if type(dropout) is torch.nn.Identity and not is_watched(dropout) and rows.requires_grad:
        rows, low = _Fork.apply(rows, a)
    else:
        low = F.linear(dropout(x), a).flatten(0, -2)
    y = wrapper.base_layer(rows)
    add = Tensor.addmm_ if y._base is None else torch.addmm
    return add(y, low, b.T, alpha=wrapper.scaling[adapter]).unflatten(0, x.shape[:-1])


def _has_autocast(x: Tensor) -> bool:
    return torch.is_autocast_enabled("cuda" if x.is_cuda else "cpu")


def _is_plain(layer: Module) -> bool:
    return type(layer) is Linear and type(layer.weight) is Parameter and not is_watched(layer)


def _plain_adapter(wrapper: Any, x: Any) -> str | None:
    """The one adapter that the call adds, if nothing could tell our arithmetic from PEFT's but its roundings."""
    base = wrapper.base_layer
    if isinstance(base, QuantizedLinear):
        is_ours = type(base).__module__.startswith("torch_blockops.nn.") and not is_watched(base)
    else:
        is_ours = IN_PATCHED_MODEL in vars(base) and _is_plain(base)
    if not is_ours or type(x) is not Tensor or x.is_nested or x.ndim < 2 or x.numel() == 0:
        return None
    if product_dtype(x) is not x.dtype:
        return None
    if _compat.is_watched(by_profiler_too=False) or _compat.in_transform() or not has_original_forward(Linear):
        return None
    active = [each for each in wrapper.active_adapters if each in wrapper.lora_A]
    if wrapper.disable_adapters or wrapper.merged or len(active) != 1 or active[0] in wrapper.lora_variant:
        return None
    factors, is_cast = (wrapper.lora_A[active[0]], wrapper.lora_B[active[0]]), _has_autocast(x)
    fits = all(_is_plain(each) and each.bias is None and (is_cast or each.weight.dtype is x.dtype) for each in factors)
    return active[0] if fits and isinstance(wrapper.scaling[active[0]], float | int) else None
