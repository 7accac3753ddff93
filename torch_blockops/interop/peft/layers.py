"""What PEFT reads from a linear layer's weight, for a layer that has none."""

import torch
from torch import Tensor

from torch_blockops._compat import members
from torch_blockops.nn.quantized_linear import QuantizedLinear


def activation_dtype(model: torch.nn.Module) -> torch.dtype:
    """That of the first parameter that is no adapter's, as in `transformers`. Adapters are often wider."""
    own = (each for name, each in model.named_parameters() if each.is_floating_point() and "lora_" not in name)
    return next((each.dtype for each in own), torch.get_default_dtype())


def device_of(layer: QuantizedLinear) -> torch.device:
    return next(layer.buffers()).device


def plain_linear(layer: QuantizedLinear, weight: Tensor) -> torch.nn.Linear:
    """A layer with this weight, frozen, and `layer`'s own bias."""
    linear = torch.nn.Linear(layer.in_features, layer.out_features, bias=False, device="meta")
    # Under `low_cpu_mem_usage`, PEFT sends every parameter that is assigned to the meta device.
    members(linear)[0].update(weight=torch.nn.Parameter(weight, requires_grad=False), bias=layer.bias)
    return linear.train(layer.training)
