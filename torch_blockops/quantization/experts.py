"""Finds the modules of stacked experts in a model, and shows each of their matrices as a linear layer."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from torch_blockops._compat import bare_copy, members
from torch_blockops.nn.expert_form import ExpertForm
from torch_blockops.nn.experts import QuantizedExperts
from torch_blockops.nn.quantized_linear import QuantizedLinear
from torch_blockops.nn.stacked_linear import StackedLinear
from torch_blockops.quantization._compat import PLACEMENT_ATTRIBUTES
from torch_blockops.tracing.tracer import stock_class


def is_llama4_experts(module: Module) -> bool:
    return (type(module).__module__, type(module).__name__) == (
        "transformers.models.llama4.modeling_llama4",
        "Llama4TextExperts",
    )


def is_stacked_experts(module: Module) -> bool:
    """The flags are those of `transformers`' interface for experts, which also fixes what the module computes."""
    has_flags = all(flag in vars(module) for flag in ("has_gate", "has_bias", "is_transposed"))
    return has_flags or is_llama4_experts(module)


def has_known_form(experts: Module) -> bool:
    """Whether it is an MLP for each expert and no more. A subclass inherits the flags, but may compute otherwise."""
    weights, held = ExpertForm.of(experts).parameters, dict(experts.named_parameters())
    biases = [f"{name}_bias" for name in weights] if getattr(experts, "has_bias", False) else []
    return (
        stock_class(experts).__module__.startswith("transformers.")
        and held.keys() == {*weights, *biases}
        and not list(experts.buffers())
        and not getattr(experts, "has_post_expert_norm", False)
        and all(held[name].ndim == 3 for name in weights)
        # LongCat's router also picks experts that have no weights.
        and {len(each) for each in held.values()} == {getattr(experts, "num_experts", len(held["down_proj"]))}
        and not getattr(experts, "zero_expert_num", 0)
    )


def stacked_weights(experts: Module) -> dict[str, Tensor]:
    """Each projection's matrices, as a view of shape [experts, N, K]."""
    form = ExpertForm.of(experts)
    views = (form.matrices(name, experts.get_parameter(name).detach()) for name in form.parameters)
    return {projection: stack for each in views for projection, stack in each.items()}


def expert_matrices(name: str, experts: Module) -> Iterator[tuple[str, Tensor]]:
    """Each matrix, with the name that it would have as a linear layer, such as `experts.7.up_proj`."""
    for projection, stack in stacked_weights(experts).items():
        yield from ((f"{name}.{index}.{projection}", matrix) for index, matrix in enumerate(stack))


def quantized_experts(
    name: str, experts: Any, layer_of: Callable[[str, Tensor], QuantizedLinear], kept: Callable[[int], range] = range
) -> QuantizedExperts:
    """`layer_of` makes the layer for each of the `expert_matrices`. The biases are shared with `experts`.

    `kept` gives, for the number of experts, those that the result holds.
    """
    projections = {
        projection: StackedLinear(
            [layer_of(f"{name}.{index}.{projection}", stack[index]) for index in kept(len(stack))]
        )
        for projection, stack in stacked_weights(experts).items()
    }
    result = QuantizedExperts(_with_parameters(experts, lambda own: own.to("meta")), projections)
    take_biases(result, experts)
    return result.train(experts.training)


def take_biases(quantized: QuantizedExperts, experts: Module) -> None:
    for name, parameter in experts.named_parameters():
        if name.endswith("_bias"):
            quantized.register_parameter(name, parameter)


def plain_experts(quantized: QuantizedExperts, dtype: torch.dtype) -> Module:
    """The stock module again, on the same device, with weights that are still to be filled."""
    device = next(quantized.buffers()).device
    return _with_parameters(quantized.weightless, lambda own: torch.empty_like(own, dtype=dtype, device=device))


def _with_parameters(experts: Module, make: Callable[[Tensor], Tensor]) -> Module:
    twin = bare_copy(experts)
    for name in PLACEMENT_ATTRIBUTES:
        vars(twin).pop(name, None)
    parameters, _, children = members(twin)
    children.update(members(experts)[2])
    for name, own in members(experts)[0].items():
        parameters[name] = None if own is None else Parameter(make(own.detach()), requires_grad=False)
    return twin
