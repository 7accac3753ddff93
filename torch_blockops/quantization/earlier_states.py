"""State dicts of release 0.1.0, which quantized layers that are now left. Pickled models name this module."""

from typing import Any

import torch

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
