"""Fits a mixture's experts one after another, each on the tokens that the quantized model routes to it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torch_blockops.calibration.fit import Fit
from torch_blockops.nn._compat import apply_gate
from torch_blockops.nn.expert_form import ExpertForm
from torch_blockops.nn.quantized_linear import QuantizedLinear
from torch_blockops.quantization.experts import stacked_weights
from torch_blockops.quantization.layer_quantizer import LayerQuantizer, linear_of

_TOKENS = 4096


@dataclass(frozen=True)
class Routed:
    """The tokens that reach a module of experts: their inputs in both models, and their routing, `[tokens, k]`."""

    original: Tensor
    quantized: Tensor
    index: Tensor
    weights: Tensor


def fit_experts(
    name: str,
    experts: Any,
    routed: Routed | str,
    quantizer: LayerQuantizer,
    keep: Callable[[str, QuantizedLinear], None],
) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Return the decoded parameters, and the matrices that were rounded plainly, each with the reason.

    `routed` may itself be such a reason.
    """
    form, stacks, plain = ExpertForm.of(experts), stacked_weights(experts), dict[str, str]()
    decoded = {key: torch.empty_like(experts.get_parameter(key)) for key in form.parameters}
    first = next(iter(form.parameters))
    for index in range(len(stacks["down_proj"])):
        for key, projections in form.parameters.items():
            layers = {f"{name}.{index}.{each}": linear_of(stacks[each][index]) for each in projections}
            fit = Fit(layers, quantizer)
            if isinstance(routed, Routed):
                for picks in (routed.index == index).nonzero().split(_TOKENS):
                    tokens, ranks = picks.unbind(1)
                    inputs = [routed.original[tokens], routed.quantized[tokens]]
                    if key != first:
                        weights = experts.get_parameter(first), decoded[first]
                        inputs = [_hidden(experts, index, *pair) for pair in zip(inputs, weights, strict=True)]
                    # An expert's error reaches the model times the token's routing weight.
                    fit.add(*(each * routed.weights[tokens, ranks, None].float() for each in inputs))
            if reason := routed if isinstance(routed, str) else fit.obstacle():
                plain |= dict.fromkeys(layers, reason)
            solved = {each: quantizer.quantized(each, layers[each]) for each in layers} if reason else fit.solved()
            for (each, layer), view in zip(
                solved.items(), form.matrices(key, decoded[key][index]).values(), strict=True
            ):
                view.copy_(layer._decoded_weight(view.dtype))
                keep(each, layer)
    return decoded, plain


def _hidden(experts: Any, index: int, x: Tensor, stacked: Tensor) -> Tensor:
    """The input of an expert's down projection."""
    form = ExpertForm.of(experts)
    y = x.to(stacked.dtype) @ (stacked[index] if form.is_transposed else stacked[index].t())
    if getattr(experts, "has_bias", False):
        y += experts.get_parameter(f"{next(iter(form.parameters))}_bias")[index]
    return apply_gate(experts, y) if form.has_gate else experts.act_fn(y)
