import warnings
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn import Module

from torch_blockops._compat import has_any_hooks, members
from torch_blockops.calibration.batches import Batch, checked_batches
from torch_blockops.calibration.calibrate import calibrate
from torch_blockops.calibration.fit import HEADROOM
from torch_blockops.checkpoints.description import record_in_config
from torch_blockops.models.originals import has_original_forward
from torch_blockops.nn.expert_form import ExpertForm
from torch_blockops.nn.quantized_linear import QuantizedLinear
from torch_blockops.nn.stacked_linear import StackedLinear
from torch_blockops.ops import checks
from torch_blockops.quantization import _compat, report
from torch_blockops.quantization.activations import check_activations, set_activations
from torch_blockops.quantization.earlier_states import decode_for_plain_layers, restore_plain_experts
from torch_blockops.quantization.experts import expert_matrices, quantized_experts
from torch_blockops.quantization.formats import Format, format_named, head_format_named, module_formats
from torch_blockops.quantization.head import is_tied, untie
from torch_blockops.quantization.layer_choice import Choice, choose_layers
from torch_blockops.quantization.layer_quantizer import LayerQuantizer, check_weight, linear_of
from torch_blockops.tracing.tracer import stock_class
from torch_blockops.training.fp8 import ending_fp8_training

Model = TypeVar("Model", bound=torch.nn.Module)
_LayerOf = Callable[[str, torch.nn.Linear], QuantizedLinear]


def quantize(
    model: Model,
    format: str,
    *,
    skip: Iterable[str] = (),
    scale_rule: str | None = None,
    head: str | None = None,
    calibration: Iterable[Tensor | Mapping[str, Any]] | None = None,
    activations: str | None = None,
) -> Model:
    """Replace the linear layers and experts of a model's decoder by quantized ones, freeze it, and return it.

    It leaves the head, routers, adapters, tied layers, what `transformers` keeps in fp32, and layers whose weight other
    code reads. It logs the share of the weights' bytes that it quantized, and warns if that is under half.

    Args:
        format: `"fp8"`, `"nvfp4"` or `"mxfp4"`, for `nn.FP8Linear`, `nn.NVFP4Linear` or `nn.MXFP4Linear`. Layers whose
            `in_features` is not a multiple of 16 for NVFP4, or of 32 for MXFP4, are left with a warning.
        skip: more to leave, each by a part of its dotted name, such as `"down_proj"`, `"layers.0"` or `"experts"`.
        scale_rule: that of `quantize_nvfp4` (`"mse"` by default) or `quantize_mxfp4` (`"even"`). FP8 has only `"max"`.
        head: a format for the head. An embedding that was tied to it keeps its values.
        calibration: batches of token ids, or of the model's keywords. The weights are then fitted so that the model's
            outputs on these change least, which takes the place of a `scale_rule`.
        activations: `"fp8"` has 4-bit layers and experts round their input to FP8 where that is faster, which is for
            many rows on Hopper, and FP8 layers always. The head is not affected, and neither is a saved file.
    """
    checks.module("quantize", model)
    check_activations("quantize", activations)
    skip = [skip] if isinstance(skip, str) else list(skip)
    kind, present = format_named(format, scale_rule), module_formats(model)
    if calibration is not None and scale_rule is not None:
        raise checks.bad_value("quantize", "scale_rule", scale_rule, "None, since calibration chooses the scales")
    batches = None if calibration is None else checked_batches(model, calibration)
    with ending_fp8_training(model):
        choice = choose_layers(model, kind, skip, head_format_named(head))
        if not choice.formats and not present:
            which = f"whose in_features is a multiple of {kind.width_multiple}" if choice.unfit else "in it to quantize"
            message = f"blockops.quantize: {type(model).__name__} has no torch.nn.Linear {which}"
            raise ValueError(". ".join([message, *report.reason_lines(choice.reasons)]))
        if not choice.formats and kind not in present.values():
            raise ValueError(
                f"blockops.quantize: the model is in a format other than {format}, and no layer of it is left"
            )
        weights = _checked_weights(choice)
        # Warnings may be errors, and all layers are made before any is put in, so an error leaves the model as it was.
        _report(model, kind, choice)
        quantizer = LayerQuantizer(kind, scale_rule, choice, weights.__getitem__, 1 if batches is None else HEADROOM)
        layer_of = quantizer.quantized if batches is None else _calibrated(model, choice, batches, quantizer)
        _put_in(model, choice, _made(choice, layer_of))
    if activations is not None:
        set_activations("quantize", model, activations, kind.layer, skip)
    if choice.reasons and not present:
        model.register_load_state_dict_pre_hook(decode_for_plain_layers)
    if choice.experts:
        model.register_load_state_dict_pre_hook(restore_plain_experts)
    return model.requires_grad_(False)


def _checked_weights(choice: Choice) -> dict[str, Tensor]:
    """Each layer's weight and each expert's matrix, by name."""
    weights = {}
    for name, layer in (choice.layers | choice.head).items():
        _check_unchanged(name, layer, ("weight", "bias"))
        weights[name] = layer.weight.detach()
        check_weight(f"{name}.weight", weights[name])
    for name, experts in choice.experts.items():
        _check_unchanged(name, experts, [each for held in members(experts) for each in held])
        for parameter in ExpertForm.of(experts).parameters:
            check_weight(f"{name}.{parameter}", experts.get_parameter(parameter).detach())
        weights |= expert_matrices(name, experts)
    return weights


def _calibrated(model: Module, choice: Choice, batches: list[Batch], quantizer: LayerQuantizer) -> _LayerOf:
    layers: dict[str, QuantizedLinear] = {}
    if choice.formats:
        plain = calibrate(
            model, choice.modules, batches, quantizer, layers.__setitem__, next(model.parameters()).device
        )
        for warning in report.plain_rounding_warnings(plain):
            warnings.warn(f"blockops.quantize: {warning}", stacklevel=3)
    return lambda name, linear: layers[name].train(linear.training)


def _made(choice: Choice, layer_of: _LayerOf) -> dict[Module, Module]:
    """The module that takes the place of each chosen one."""
    made: dict[Module, Module] = {}
    for name, layer in (choice.layers | choice.head).items():
        if layer not in made:
            made[layer] = layer_of(name, layer)
    for name, experts in choice.experts.items():
        if experts not in made:
            made[experts] = quantized_experts(name, experts, lambda name, each: layer_of(name, linear_of(each)))
    return made


def _put_in(model: Module, choice: Choice, made: dict[Module, Module]) -> None:
    for name, head in choice.head.items():
        if is_tied(model, head):
            untie(model, name)
    for plain, quantized in made.items():
        _take_additions(quantized, plain)
    for name, plain in choice.modules.items():
        model.set_submodule(name, made[plain])
    for inner in _compat.outermost_pretrained_models(model):
        is_new = not set(made.values()).isdisjoint(inner.modules())
        if module_formats(inner) and (is_new or not hasattr(inner.config, "quantization_config")):
            record_in_config(inner)


def _check_unchanged(name: str, layer: Module, own: Collection[str]) -> None:
    forward = vars(layer).get("forward")
    is_stock = forward is None or forward == type(layer).forward.__get__(layer) or _compat.placement_hook(layer)
    added = [each for held in members(layer) for each in held if each not in own]
    for what, has_it in (
        ("hooks", has_any_hooks(layer)),
        ("a forward of its own", not is_stock),
        ("a class whose forward has been replaced", not has_original_forward(stock_class(layer))),
        (f"the added {', '.join(added)}", added),
    ):
        if has_it:
            raise ValueError(f"blockops.quantize: {name} has {what}, which would be lost; skip it, or change it later")


def _take_additions(layer: Module, plain: Module) -> None:
    """Carry over the attributes that a program has set, and the hook that moves inputs to the layer's device."""
    for name, value in vars(plain).items():
        if name not in _compat.PLACEMENT_ATTRIBUTES and not hasattr(layer, name):
            setattr(layer, name, value)
    if hook := _compat.placement_hook(plain):
        from accelerate.hooks import add_hook_to_module  # type: ignore[import-untyped]

        add_hook_to_module(layer, hook)


def _report(model: torch.nn.Module, format: Format, choice: Choice) -> None:
    sizes: dict[torch.Tensor, int] = {each: each.numel() * each.itemsize for each in model.parameters()}
    # A layer that is quantized already counts at the size that it would have among the others.
    itemsize = max(sizes, key=sizes.__getitem__).itemsize if sizes else 1
    earlier = [each for each in model.modules() if isinstance(each, QuantizedLinear | StackedLinear)]
    before = sum(getattr(each, "count", 1) * each.in_features * each.out_features * itemsize for each in earlier)
    heads = [head for head in choice.head.values() if not is_tied(model, head)]
    chosen = {*choice.layers.values(), *choice.experts.values(), *heads}
    now = sum(sizes[each] for module in chosen for name, each in module.named_parameters() if "bias" not in name)
    share = (before + now) / max(before + sum(sizes.values()), 1)
    report.log_choice(share, choice.reasons)
    for warning in (report.unfit_warning(format.width_multiple, choice.unfit), report.small_share_warning(share)):
        if warning:
            warnings.warn(f"blockops.quantize: {warning}", stacklevel=3)
