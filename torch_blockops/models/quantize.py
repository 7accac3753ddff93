import copy
import warnings
from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch

from torch_blockops.models.patch import Model
from torch_blockops.nn.fp8_linear import FP8Linear
from torch_blockops.ops import checks
from torch_blockops.reference.fp8 import BLOCK


def quantize(model: Model, format: str, *, skip: Iterable[str] = ()) -> Model:
    """Replace the linear layers of a model's decoder by quantized ones, freeze its parameters, and return the model.

    Args:
        format: `"fp8"`, for `nn.FP8Linear`.
        skip: layers to leave, each by a part of its dotted name, such as `"down_proj"` or `"layers.0"`. The head, and
            any layer that shares its weight with another module, are always left.
    """
    checks.module("quantize", model)
    checks.option("quantize", "format", format, ("fp8",))
    chosen = _chosen_layers(model, [skip] if isinstance(skip, str) else list(skip))
    if not chosen and not any(isinstance(module, FP8Linear) for module in model.modules()):
        raise ValueError(f"blockops.quantize: {type(model).__name__} has no torch.nn.Linear in it to quantize")
    # All are made before any is put in, so that an error leaves the model as it was.
    quantized = {}
    for name, layer in chosen.items():
        if layer not in quantized:
            quantized[layer] = _quantized(name, layer)
    for name, layer in chosen.items():
        model.set_submodule(name, quantized[layer])
    _record_in_config(model)
    return model.requires_grad_(False)


def _quantized(name: str, layer: torch.nn.Linear) -> FP8Linear:
    if layer.weight.is_meta:
        raise ValueError(f"blockops.quantize: {name}.weight is on the meta device, but must be loaded")
    checks.dtype("quantize", f"{name}.weight", layer.weight.dtype, (torch.bfloat16, torch.float16, torch.float32))
    if layer._forward_hooks or layer._forward_pre_hooks:
        raise ValueError(f"blockops.quantize: {name} has hooks, which would be lost; skip it, or add them afterwards")
    quantized = FP8Linear.from_linear(layer)
    if not quantized.weight_scale_inv.isfinite().all():
        raise ValueError(f"blockops.quantize: {name}.weight holds NaN or infinity")
    return quantized


def _chosen_layers(model: Any, skip: list[str]) -> dict[str, torch.nn.Linear]:
    def names(part: str, name: str) -> bool:
        return f".{part}." in f".{name}."

    modules = dict(model.named_modules(remove_duplicate=False))
    for part in skip:
        if not any(names(part, name) for name in modules if name):
            raise ValueError(f"blockops.quantize: skip holds {part!r}, which names no module of the model")
    decoder = set((model.get_decoder() if hasattr(model, "get_decoder") else model).modules())
    parts = *skip, "lm_head", *(getattr(model, "_keep_in_fp32_modules", None) or ())
    left = {module for name, module in modules.items() if any(names(part, name) for part in parts)}
    # Its fast path reads its layers' weights.
    left.update(*(each.children() for each in model.modules() if isinstance(each, torch.nn.TransformerEncoderLayer)))
    if hasattr(model, "get_output_embeddings"):
        left.add(model.get_output_embeddings())
    allowed = decoder - left
    owners = Counter(parameter for module in model.modules() for parameter in module.parameters(recurse=False))
    return {
        name: module
        for name, module in modules.items()
        # A subclass may have another `forward`, or an owner that reads its weight.
        if name and type(module) is torch.nn.Linear and module in allowed and owners[module.weight] == 1
    }


def _record_in_config(model: Any) -> None:
    """Without this, `from_pretrained` would read the codes that `save_pretrained` wrote as weights."""
    if not hasattr(model, "save_pretrained") or not hasattr(model, "config"):
        return
    # Other models may have been built from the same object.
    copies: dict[int, Any] = {}
    for module in model.modules():
        if "config" in vars(module):
            module.config = copy.deepcopy(module.config, copies)
    shapes = [module.weight.shape for module in model.modules() if isinstance(module, FP8Linear)]
    if any(size > BLOCK and size % BLOCK for shape in shapes for size in shape):
        model.register_state_dict_pre_hook(_warn_of_partial_blocks)
    model.config.quantization_config = {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [BLOCK, BLOCK],
        "modules_to_not_convert": [name for name, each in model.named_modules() if isinstance(each, torch.nn.Linear)],
    }


def _warn_of_partial_blocks(*_: Any) -> None:
    warnings.warn(
        "blockops: this model has FP8 layers whose sizes are not multiples of 128, which from_pretrained decodes "
        "wrongly or not at all; to load them, quantize a fresh model and call load_state_dict",
        stacklevel=2,
    )
