import logging
import warnings
from collections.abc import Iterable
from typing import TypeVar

import torch

from torch_blockops._compat import has_any_hooks, members
from torch_blockops.checkpoints.description import record_in_config
from torch_blockops.models.originals import has_original_forward
from torch_blockops.nn.quantized_linear import QuantizedLinear
from torch_blockops.ops import checks
from torch_blockops.quantization import _compat, report
from torch_blockops.quantization.earlier_states import decode_for_plain_layers
from torch_blockops.quantization.formats import Format, format_named, formats_in
from torch_blockops.quantization.layer_choice import Choice, choose_layers
from torch_blockops.quantization.layer_quantizer import LayerQuantizer, check_weight

Model = TypeVar("Model", bound=torch.nn.Module)

_log = logging.getLogger("torch_blockops.quantization")


def quantize(model: Model, format: str, *, skip: Iterable[str] = (), scale_rule: str | None = None) -> Model:
    """Replace the linear layers of a model's decoder by quantized ones, freeze its parameters, and return the model.

    It leaves the head, routers, adapters, tied layers, what `transformers` keeps in fp32, and layers whose weight other
    code reads. It logs the share of the weights' bytes that it quantized, and warns if that is under half.

    Args:
        format: `"fp8"` for `nn.FP8Linear`, or `"nvfp4"` for `nn.NVFP4Linear`. NVFP4 leaves, with a warning, the layers
            whose `in_features` is not a multiple of 16.
        skip: more layers to leave, each by a part of its dotted name, such as `"down_proj"` or `"layers.0"`.
        scale_rule: for NVFP4, `"mse"` (the default) or `"max"`, as in `quantize_nvfp4`. FP8 has only `"max"`.
    """
    checks.module("quantize", model)
    kind, present = format_named(format, scale_rule), formats_in(model)
    if hasattr(model, "save_pretrained") and hasattr(model, "config") and present not in ([], [kind]):
        raise ValueError(f"blockops.quantize: the model is in a format other than {format}, and a checkpoint has one")
    choice = choose_layers(model, kind, [skip] if isinstance(skip, str) else list(skip))
    if not choice.layers and not present:
        which = f"whose in_features is a multiple of {kind.width_multiple}" if choice.unfit else "in it to quantize"
        message = f"blockops.quantize: {type(model).__name__} has no torch.nn.Linear {which}"
        raise ValueError(". ".join([message, *report.reason_lines(choice.reasons)]))
    for name, layer in choice.layers.items():
        _check_unchanged(name, layer)
        check_weight(f"{name}.weight", layer.weight.detach())
    # Warnings may be errors, and all layers are made before any is put in, so an error leaves the model as it was.
    _report(model, kind, choice)
    quantizer = LayerQuantizer(kind, scale_rule, choice.joined, lambda name: choice.layers[name].weight.detach())
    quantized = {}
    for name, layer in choice.layers.items():
        if layer not in quantized:
            quantized[layer] = _with_additions_of(layer, quantizer.quantized(name, layer))
    for name, layer in choice.layers.items():
        model.set_submodule(name, quantized[layer])
    if choice.reasons and not present:
        model.register_load_state_dict_pre_hook(decode_for_plain_layers)
    for inner in _compat.outermost_pretrained_models(model):
        is_new = not set(quantized.values()).isdisjoint(inner.modules())
        if formats_in(inner) == [kind] and (is_new or not hasattr(inner.config, "quantization_config")):
            record_in_config(inner, kind)
    return model.requires_grad_(False)


def _check_unchanged(name: str, layer: torch.nn.Linear) -> None:
    forward = vars(layer).get("forward")
    is_stock = forward is None or forward == type(layer).forward.__get__(layer) or _compat.placement_hook(layer)
    added = [each for held in members(layer) for each in held if each not in ("weight", "bias")]
    for what, has_it in (
        ("hooks", has_any_hooks(layer)),
        ("a forward of its own", not is_stock),
        ("a class whose forward has been replaced", not has_original_forward(torch.nn.Linear)),
        (f"the added {', '.join(added)}", added),
    ):
        if has_it:
            raise ValueError(f"blockops.quantize: {name} has {what}, which would be lost; skip it, or change it later")


def _with_additions_of(linear: torch.nn.Linear, layer: QuantizedLinear) -> QuantizedLinear:
    """Carry over the attributes that a program has set, and the hook that moves inputs to the layer's device."""
    for name, value in vars(linear).items():
        if name not in _compat.PLACEMENT_ATTRIBUTES and not hasattr(layer, name):
            setattr(layer, name, value)
    if hook := _compat.placement_hook(linear):
        from accelerate.hooks import add_hook_to_module  # type: ignore[import-untyped]

        add_hook_to_module(layer, hook)
    return layer


def _report(model: torch.nn.Module, format: Format, choice: Choice) -> None:
    sizes: dict[torch.Tensor, int] = {each: each.numel() * each.itemsize for each in model.parameters()}
    # A layer that is quantized already counts at the size that it would have among the others.
    itemsize = max(sizes, key=sizes.__getitem__).itemsize if sizes else 1
    earlier = [each for each in model.modules() if isinstance(each, QuantizedLinear)]
    before = sum(layer.in_features * layer.out_features * itemsize for layer in earlier)
    now = sum(sizes[layer.weight] for layer in set(choice.layers.values()))
    share = (before + now) / max(before + sum(sizes.values()), 1)
    for line in (report.share_line(share), *report.reason_lines(choice.reasons)):
        _log.info(line)
    if choice.unfit:
        warnings.warn(
            f"blockops.quantize: these layers stay unquantized, since their in_features is not a multiple of "
            f"{format.width_multiple}: {', '.join(choice.unfit)}",
            stacklevel=3,
        )
    if warning := report.small_share_warning(share):
        warnings.warn(f"blockops.quantize: {warning}", stacklevel=3)
