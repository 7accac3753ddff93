"""Sends stock experts with 16-bit weights to `experts_mlp`, in the calls that its kernels take."""

import sys
from typing import Any

import torch
from torch import Tensor

from torch_blockops import _compat
from torch_blockops.functional.experts import experts_mlp
from torch_blockops.models.originals import is_library_code
from torch_blockops.models.recognition.expert_gates import activation_of, learn_activation
from torch_blockops.models.recognition.memory import Memory
from torch_blockops.nn.expert_form import ExpertForm
from torch_blockops.nn.experts import biases_of, suits_kernels
from torch_blockops.quantization.experts import has_known_form, is_stacked_experts
from torch_blockops.tracing.graph import Untraceable
from torch_blockops.tracing.tracer import Facts, stock_class

# The implementations that `transformers` chooses by itself. Any other is the user's choice, and stays.
_DEFAULTS = "auto", "grouped_mm", "batched_mm"


def _recognize(module: Any, facts: Facts, _: None) -> bool:
    """The interface for experts fixes what its implementations compute, but for the activation."""
    forward = facts.bind(stock_class(module), "forward")
    interface = sys.modules.get("transformers.integrations.moe")
    if interface is None or forward.__globals__ is not vars(interface) or not is_library_code(forward):
        raise Untraceable("its forward is not that of the interface for experts")
    functions = interface.ALL_EXPERTS_FUNCTIONS
    for name in (each for each in _DEFAULTS if each in functions):
        facts.add(f"{facts.constant(functions)}[{name!r}] is {facts.constant(functions[name])}")
        if not is_library_code(functions[name]):
            raise Untraceable(f"the implementation {name!r} has been replaced")
    return True


_INTERFACES = Memory(_recognize)


def obstacle(module: Any) -> str:
    """Why a module that holds stacks of matrices is left, or nothing. It traces what `fused` then recalls."""
    if not is_stacked_experts(module) or not has_known_form(module):
        return "it holds a stack of matrices, and is not just an MLP for each expert"
    form = ExpertForm.of(module)
    if form.is_transposed or form.is_interleaved:
        return "its experts' matrices are transposed or interleaved"
    return _INTERFACES.learn(module).reason or learn_activation(module)


def _is_plain(tensor: Any) -> bool:
    """A step of `generate` is first run on fake tensors."""
    return type(tensor) in (Tensor, torch.nn.Parameter) or isinstance(tensor, _compat.FakeTensor)


def fused(module: Any, x: Any, indices: Any, weights: Any) -> Tensor | None:
    """None if the stock code must take the call, or is the better at it."""
    if not all(_is_plain(each) for each in (x, indices, weights)):
        return None
    if not suits_kernels(x, *module.down_proj.shape[1:]):
        return None
    if getattr(module.config, "_experts_implementation", None) not in _DEFAULTS or module.is_transposed:
        return None
    activation = activation_of(module) if _INTERFACES.recall(module, stock_class(module)) else None
    if activation is None:
        return None
    joined, down, biases = module.gate_up_proj, module.down_proj, biases_of(module, ExpertForm.of(module))
    if not all(_is_plain(each) and each.dtype is x.dtype for each in (joined, down)):
        return None
    if torch.is_grad_enabled() and any(each.requires_grad for each in (x, weights, joined, down, *biases)):
        return None
    # Autocast to another dtype would copy all the weights.
    if torch.is_autocast_enabled(x.device.type) and torch.get_autocast_dtype(x.device.type) is not x.dtype:
        return None
    if not (joined.is_contiguous() and down.is_contiguous()):
        return None
    return experts_mlp(x, indices, weights, [*joined.chunk(2, 1), down], biases=biases, **activation)
