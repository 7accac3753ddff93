"""The choice of FP8 activations, which is an attribute of the layers and no part of a checkpoint."""

from collections.abc import Iterable
from typing import Any

from torch.nn import Module

from torch_blockops.nn.experts import QuantizedExperts
from torch_blockops.nn.quantized_linear import QuantizedLinear
from torch_blockops.ops import checks
from torch_blockops.quantization.layer_choice import in_decoder


def check_activations(caller: str, activations: str | None) -> None:
    if activations not in (None, "fp8"):
        raise checks.bad_value(caller, "activations", repr(activations), "None or 'fp8'")


def set_activations(
    caller: str,
    model: Module,
    activations: str,
    kind: type[QuantizedLinear] = QuantizedLinear,
    skip: Iterable[str] = (),
) -> None:
    """For the layers and the experts of this kind in the decoder. The head's input stays as it is."""
    layer: Any
    for layer in in_decoder(caller, model, list(skip)).values():
        if issubclass(layer.down_proj.layer_class if isinstance(layer, QuantizedExperts) else type(layer), kind):
            layer.activations = activations
