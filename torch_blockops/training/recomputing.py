"""A product that saves the two factors of a gated input, which the activation saves anyway, in that input's place."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Linear, Module, Parameter

from torch_blockops import _compat
from torch_blockops.models.originals import has_original_forward, is_watched
from torch_blockops.nn.fp4_linear import product_dtype

# An attribute of the modules that recompute, and one of a tensor that can be recomputed.
RECOMPUTES, _RECIPE = "_blockops_recomputes", "_blockops_recipe"


class Recipe(NamedTuple):
    op: Callable[[Tensor, Tensor], Tensor]
    gate: Tensor
    up: Tensor


def recipe_of(x: Tensor) -> Recipe | None:
    recipe, version = vars(x).get(_RECIPE, (None, None))
    return recipe if recipe is not None and version == _compat.version_of(x) else None


def is_plain_linear(layer: Module) -> bool:
    is_stock = type(layer) is Linear and not is_watched(layer) and has_original_forward(Linear)
    return is_stock and type(layer.weight) is Parameter


def takes_functions(x: Any) -> bool:
    """Whether an `autograd.Function` of ours may stand in for a product of x, in x's dtype."""
    if type(x) is not Tensor or x.is_nested or x.ndim < 2 or x.numel() == 0 or product_dtype(x) is not x.dtype:
        return False
    return not (_compat.may_have_tangents() or _compat.in_transform() or torch.jit.is_tracing())


def multiplies(weight: Tensor, x: Tensor) -> bool:
    return weight.dtype is x.dtype or torch.is_autocast_enabled("cuda" if x.is_cuda else "cpu")


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, recipe: Recipe) -> Tensor:
        ctx.op = recipe.op
        ctx.save_for_backward(weight, recipe.gate, recipe.up)
        return F.linear(x, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        weight, gate, up = ctx.saved_tensors
        grad_weight = grad.T @ ctx.op(gate, up).flatten(0, -2)
        return grad @ weight, grad_weight, None


def project(layer: Any, x: Tensor, recipe: Recipe) -> Any:
    # Checkpointing keeps nothing anyway, and its two passes must save alike even if a hook sees only one.
    if _compat.is_checkpointed() or not takes_functions(x) or is_watched(layer):
        return layer(x)
    if is_plain_linear(layer) and layer.bias is None and layer.weight.requires_grad and multiplies(layer.weight, x):
        return _Product.apply(x.flatten(0, -2), layer.weight.to(x.dtype), recipe).unflatten(0, x.shape[:-1])
    # An adapter looks for it.
    vars(x)[_RECIPE] = recipe, _compat.version_of(x)
    try:
        return layer(x)
    finally:
        del vars(x)[_RECIPE]
