"""Plain LoRA, with both of its sums made by the products themselves.

PEFT writes the update, scales it and adds it, each in a pass over the output, and autograd then adds two gradients of
the input. This serves quantized layers, and the linear layers of a patched model.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_blockops import _compat
from torch_blockops.models.originals import is_watched
from torch_blockops.models.patched import IN_PATCHED_MODEL
from torch_blockops.nn.quantized_linear import QuantizedLinear
from torch_blockops.training.recomputing import Recipe, is_plain_linear, multiplies, recipe_of, takes_functions


class _Fork(torch.autograd.Function):
    """x for the base layer, whose gradient nobody else holds, and x times A."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, a: Tensor, recipe: Recipe | None) -> tuple[Tensor, Tensor]:
        ctx.op, *sources = recipe or (None, x)
        ctx.save_for_backward(a, *(sources if ctx.needs_input_grad[1] else ()))
        return x.view_as(x), F.linear(x, a)

    @staticmethod
    def backward(ctx: Any, grad_x: Tensor, grad_low: Tensor) -> tuple[Tensor, Tensor | None, None]:
        (a, *sources), grad_a = ctx.saved_tensors, None
        if sources:
            grad_a = grad_low.T @ (sources[0] if ctx.op is None else ctx.op(*sources).flatten(0, -2))
        add = torch.addmm if torch.is_grad_enabled() else Tensor.addmm_
        return add(grad_x, grad_low, a), grad_a, None


def forward(stock: Callable[..., Tensor], wrapper: Any, *args: Any, **kwargs: Any) -> Tensor:
    is_plain_call = not torch.compiler.is_compiling() and len(args) == 1 and not kwargs
    adapter = _plain_adapter(wrapper, args[0]) if is_plain_call else None
    if adapter is None:
        return stock(wrapper, *args, **kwargs)
    (x,), dropout = args, wrapper.lora_dropout[adapter]
    a, b = (factors[adapter].weight.to(x.dtype) for factors in (wrapper.lora_A, wrapper.lora_B))
    rows = x.flatten(0, -2)
    if type(dropout) is torch.nn.Identity and not is_watched(dropout) and rows.requires_grad:
        rows, low = _Fork.apply(rows, a, recipe_of(x))
    else:
        low = F.linear(dropout(x), a).flatten(0, -2)
    y = wrapper.base_layer(rows)
    # A mode, such as that of selective checkpointing, may hold on to y.
    add = Tensor.addmm_ if y._base is None and not _compat.has_dispatch_mode() else torch.addmm
    return add(y, low, b.T, alpha=wrapper.scaling[adapter]).unflatten(0, x.shape[:-1])


def _plain_adapter(wrapper: Any, x: Any) -> str | None:
    """The one adapter that the call adds, if nothing could tell our arithmetic from PEFT's but its roundings."""
    base = wrapper.base_layer
    if isinstance(base, QuantizedLinear):
        is_ours = type(base).__module__.startswith("torch_blockops.nn.") and not is_watched(base)
    else:
        is_ours = IN_PATCHED_MODEL in vars(base) and is_plain_linear(base)
    if not is_ours or not takes_functions(x):
        return None
    active = [each for each in wrapper.active_adapters if each in wrapper.lora_A]
    if wrapper.disable_adapters or wrapper.merged or len(active) != 1 or active[0] in wrapper.lora_variant:
        return None
    factors = wrapper.lora_A[active[0]], wrapper.lora_B[active[0]]
    fits = all(is_plain_linear(each) and each.bias is None and multiplies(each.weight, x) for each in factors)
    return active[0] if fits and isinstance(wrapper.scaling[active[0]], float | int) else None
