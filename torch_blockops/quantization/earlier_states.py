"""State dicts of release 0.1.0, which quantized layers that are now left, and left the experts.

Pickled models name this module.
"""

from typing import Any

import torch

from torch_blockops.nn.experts import QuantizedExperts
from torch_blockops.quantization.experts import plain_experts
from torch_blockops.quantization.formats import FP8, NVFP4


def decode_for_plain_layers(model: torch.nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """A hook before `load_state_dict`, which would refuse those layers' tensors or take FP8 codes for weights."""
    for name, linear in model.named_modules(prefix=prefix.removesuffix("."), remove_duplicate=False):
        for format in (FP8, NVFP4) if type(linear) is torch.nn.Linear else ():
            if all(f"{name}.{each}" in state for each in format.layer._weight_buffers):
                layer = format.layer(linear.in_features, linear.out_features, False, "meta", None)
                layer.load_state_dict(
                    {each: state.pop(f"{name}.{each}") for each in layer._weight_buffers}, assign=True
                )
                state[f"{name}.weight"] = layer._decoded_weight(linear.weight.dtype)


def restore_plain_experts(model: torch.nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """A hook before `load_state_dict`. Where a quantized model's state has plain experts, the model gets those back."""
    if not any(key.endswith((".weight_scale", ".weight_scale_inv")) for key in state):
        return
    for name, experts in list(model.named_modules()):
        if isinstance(experts, QuantizedExperts) and (given := state.get(f"{prefix}{name}.down_proj")) is not None:
            model.set_submodule(name, plain_experts(experts, getattr(model, "dtype", given.dtype)))
