"""The fused steps of a patched `forward`. Each runs the stock modules if they are not, or no longer, what it needs."""

from typing import Any

import torch
from torch import Tensor

from torch_blockops.functional.norm import fused_add_rms_norm, rms_norm
from torch_blockops.models.originals import is_watched
from torch_blockops.models.recognition.gates import ACTIVATIONS, FORMULAS, OPS
from torch_blockops.models.recognition.norms import Norm, known_norm


def _are_alike(first: Any, second: Any) -> bool:
    are_tensors = isinstance(first, Tensor) and isinstance(second, Tensor)
    return are_tensors and first.dtype is second.dtype and first.shape == second.shape and first.is_floating_point()


def normalized(norm: Norm, module: Any, x: Any) -> Tensor | None:
    """None if only the stock code can take this input."""
    weight, eps = norm.parts(module)
    if not isinstance(x, Tensor) or x.is_nested or not x.is_floating_point() or x.ndim == 0:
        return None
    # The stock result of a transposed input is transposed too, and its caller may count on that for a view.
    if x.stride(-1) != 1:
        return None
    if weight is not None:
        if weight.shape[0] != x.shape[-1] or (weight.dtype is not x.dtype and norm.mixing == "other"):
            return None
        if weight.dtype is not x.dtype and norm.mixing == "promotes":
            x = x.to(torch.promote_types(weight.dtype, x.dtype))
    return rms_norm(x, weight, eps, weight_offset=norm.weight_offset)


def gated(activation: Any, gate: Tensor, up: Tensor) -> Tensor:
    """`activation` is a module, or the name of an op."""
    if isinstance(activation, str):
        op, activation = activation, FORMULAS[activation]
    else:
        op = "" if is_watched(activation) else ACTIVATIONS.recall(activation, type(activation)) or ""
    return OPS[op](gate, up) if op and _are_alike(gate, up) else activation(gate) * up


def add_norm(module: Any, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
    norm = None if is_watched(module) else known_norm(module)
    if norm is not None and _are_alike(x, residual):
        weight, eps = norm.parts(module)
        if weight is None or (weight.dtype is x.dtype and weight.shape[0] == x.shape[-1]):
            return fused_add_rms_norm(x, residual, weight, eps, weight_offset=norm.weight_offset)
    total = residual + x
    return module(total), total
