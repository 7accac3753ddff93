import copy
import warnings
from collections.abc import Iterable
from typing import Any

import torch

from torch_blockops.models.layer_choice import chosen_layers, layers_left
from torch_blockops.models.patch import Model
from torch_blockops.models.recipes import Fp8Recipe, Recipe, check_weight, recipe_for
from torch_blockops.nn.quantized_linear import QuantizedLinear
from torch_blockops.ops import checks
from torch_blockops.reference.fp8 import BLOCK

PARTIAL_BLOCKS = (
    "this model has FP8 layers whose sizes are not multiples of 128, which from_pretrained decodes wrongly or not at "
    "all; open its checkpoint with torch_blockops.load"
)


def quantize(model: Model, format: str, *, skip: Iterable[str] = (), scale_rule: str | None = None) -> Model:
    """Replace the linear layers of a model's decoder by quantized ones, freeze its parameters, and return the model.

    Args:
        format: `"fp8"` for `nn.FP8Linear`, or `"nvfp4"` for `nn.NVFP4Linear`. NVFP4 leaves, with a warning, the layers
            whose `in_features` is not a multiple of 16.
        skip: layers to leave, each by a part of its dotted name, such as `"down_proj"` or `"layers.0"`. The head, and
            any layer that shares its weight with another module, are always left.
        scale_rule: for NVFP4, `"mse"` (the default) or `"max"`, as in `quantize_nvfp4`. FP8 has only `"max"`.
    """
    checks.module("quantize", model)
    kind = recipe_for(format, scale_rule)
    present = [module for module in model.modules() if isinstance(module, QuantizedLinear)]
    if _is_saveable(model) and not all(isinstance(layer, kind.layer) for layer in present):
        raise ValueError(f"blockops.quantize: the model is in a format other than {format}, and a checkpoint has one")
    wanted = chosen_layers(model, [skip] if isinstance(skip, str) else list(skip))
    chosen = {name: layer for name, layer in wanted.items() if layer.in_features % kind.width_multiple == 0}
    if not chosen and not present:
        which = f"whose in_features is a multiple of {kind.width_multiple}" if wanted else "in it to quantize"
        raise ValueError(f"blockops.quantize: {type(model).__name__} has no torch.nn.Linear {which}")
    for name, layer in chosen.items():
        check_weight(f"{name}.weight", layer.weight.detach())
        if layer._forward_hooks or layer._forward_pre_hooks:
            raise ValueError(f"blockops.quantize: {name} has hooks, which would be lost; skip it, or add them later")
    if unfit := [name for name in wanted if name not in chosen]:
        warnings.warn(
            f"blockops.quantize: these layers stay unquantized, since their in_features is not a multiple of "
            f"{kind.width_multiple}: {', '.join(unfit)}",
            stacklevel=2,
        )
    recipe = kind(chosen, lambda name: chosen[name].weight.detach(), scale_rule)
    # All are made before any is put in, so that an error leaves the model as it was.
    quantized = {}
    for name, layer in chosen.items():
        if layer not in quantized:
            quantized[layer] = recipe.quantized(name, layer)
    for name, layer in chosen.items():
        model.set_submodule(name, quantized[layer])
    if _is_saveable(model):
        record_in_config(model, kind)
    return model.requires_grad_(False)


def _is_saveable(model: Any) -> bool:
    return hasattr(model, "save_pretrained") and hasattr(model, "config")


def record_in_config(model: Any, kind: type[Recipe]) -> None:
    """Without this, `from_pretrained` would read the codes that `save_pretrained` wrote as weights."""
    # Other models may have been built from the same object.
    copies: dict[int, Any] = {}
    for module in model.modules():
        if "config" in vars(module):
            module.config = copy.deepcopy(module.config, copies)
    quantized = {name: module for name, module in model.named_modules() if isinstance(module, kind.layer)}
    if has_partial_blocks(kind, quantized.values()):
        model.register_state_dict_pre_hook(_warn_of_partial_blocks)
    model.config.quantization_config = kind.config(layers_left(model, quantized))


def has_partial_blocks(kind: type[Recipe], layers: Iterable[QuantizedLinear | torch.nn.Linear]) -> bool:
    sizes = (size for layer in layers for size in (layer.in_features, layer.out_features))
    return kind is Fp8Recipe and any(size > BLOCK and size % BLOCK for size in sizes)


def _warn_of_partial_blocks(*_: Any) -> None:
    """Pickled models name this hook, so it must not move."""
    warnings.warn(f"blockops: {PARTIAL_BLOCKS}", stacklevel=2)
