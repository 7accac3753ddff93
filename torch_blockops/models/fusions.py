"""The fused steps of a patched `forward`. Each runs the stock modules if they are not, or no longer, what it needs.

`readers` are the calls that alone take a step's result. Where they would all quantize it, the step does.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_blockops.functional.fp8 import fused_add_rms_norm_fp8, rms_norm_fp8, swiglu_fp8
from torch_blockops.functional.norm import fused_add_rms_norm, rms_norm
from torch_blockops.models.fp8_inputs import Reader, any_learns, are_wanted, learns, training_layers
from torch_blockops.models.originals import is_watched
from torch_blockops.models.recognition.gates import ACTIVATIONS, FORMULAS, OPS
from torch_blockops.models.recognition.norms import Norm, known_norm
from torch_blockops.nn.fp4_linear import Fp8Rows
from torch_blockops.training import fp8_producers, recomputing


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


def _fits(weight: Tensor | None, x: Tensor) -> bool:
    return weight is None or (weight.dtype is x.dtype and weight.shape[0] == x.shape[-1])


def norm_for(module: Any, x: Any, readers: Sequence[Reader]) -> Any:
    layers = training_layers(readers, x)
    if (layers or are_wanted(readers, x)) and not is_watched(module) and (norm := known_norm(module)):
        weight, eps = norm.parts(module)
        if _fits(weight, x) and layers:
            return fp8_producers.rms_norm(x, weight, eps, norm.weight_offset, any_learns(layers))
        if _fits(weight, x) and not learns(weight):
            return Fp8Rows(*rms_norm_fp8(x, weight, eps, weight_offset=norm.weight_offset, block="row"), x.dtype)
    return module(x)


def _gated_op(activation: Any, gate: Any, up: Any) -> str:
    """Empty if none stands for this activation of these factors."""
    if not isinstance(activation, str):
        activation = "" if is_watched(activation) else ACTIVATIONS.recall(activation, type(activation)) or ""
    return activation if _are_alike(gate, up) else ""


def gated(activation: Any, gate: Tensor, up: Tensor, readers: Sequence[Reader] = ()) -> Any:
    """`activation` is a module, or the name of an op."""
    op = _gated_op(activation, gate, up)
    if not op:
        return (FORMULAS[activation] if isinstance(activation, str) else activation)(gate) * up
    if not readers:
        return OPS[op](gate, up)
    if op == "swiglu" and (layers := training_layers(readers, gate, up)):
        return fp8_producers.swiglu(gate, up, any_learns(layers))
    if op == "swiglu" and are_wanted(readers, gate, up):
        return Fp8Rows(*swiglu_fp8(gate, up, block="row"), gate.dtype)
    return OPS[op](gate, up)


def project_gated(owner: Any, layer: Any, x: Any, activation: Any, gate: Tensor, up: Tensor) -> Any:
    """`layer(x)`, for an x that `gated` made of the last three."""
    if torch.compiler.is_compiling() or not vars(owner).get(recomputing.RECOMPUTES) or type(x) is not Tensor:
        return layer(x)
    op = _gated_op(activation, gate, up) if x.requires_grad else ""
    return recomputing.project(layer, x, recomputing.Recipe(OPS[op], gate, up)) if op else layer(x)


def add_norm(module: Any, x: Tensor, residual: Tensor, readers: Sequence[Reader] = ()) -> tuple[Any, Tensor]:
    norm = None if is_watched(module) else known_norm(module)
    if norm is not None and _are_alike(x, residual):
        weight, eps = norm.parts(module)
        if _fits(weight, x):
            offset = norm.weight_offset
            if readers and (layers := training_layers(readers, x, residual)):
                return fp8_producers.add_rms_norm(x, residual, weight, eps, offset, any_learns(layers))
            if not readers or not are_wanted(readers, x, residual, weight):
                return fused_add_rms_norm(x, residual, weight, eps, weight_offset=offset)
            data, scales, total = fused_add_rms_norm_fp8(x, residual, weight, eps, weight_offset=offset, block="row")
            return Fp8Rows(data, scales, x.dtype), total
    total = residual + x
    return norm_for(module, total, readers), total
