"""Merges LoRA into quantized layers by decoding them, since a small update would round back to the same codes."""

import inspect
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.nn import Module

from torch_blockops._compat import has_any_hooks
from torch_blockops.interop.peft import _compat
from torch_blockops.interop.peft.layers import activation_dtype, plain_linear
from torch_blockops.nn.quantized_linear import QuantizedLinear
from torch_blockops.quantization._compat import placement_hook
from torch_blockops.quantization.siblings import joined_groups

# The attribute in which a merged wrapper keeps its quantized layer, outside the state dict.
_SET_ASIDE = "_blockops_quantized_layer"


def merge_model(stock: Callable[..., Any], tuner: Any, *args: Any, **kwargs: Any) -> Any:
    options = inspect.signature(stock).bind(tuner, *args, **kwargs).arguments
    with _decoded_bases(tuner.model, _wrappers_to_merge(tuner.model, options.get("adapter_names"))):
        return stock(tuner, *args, **kwargs)


def unload_model(stock: Callable[..., Any], tuner: Any, *args: Any, **kwargs: Any) -> Any:
    options, model = inspect.signature(stock).bind(tuner, *args, **kwargs).arguments, tuner.model
    wrappers = _wrappers_to_merge(model, options.get("adapter_names")) if options.get("merge", True) else {}
    merged = {*wrappers, *(name for name, module in model.named_modules() if _SET_ASIDE in vars(module))}
    siblings = {name: _decoded(name, layer, activation_dtype(model)) for name, layer in _siblings_of(merged, model)}
    with _decoded_bases(model, wrappers):
        result = stock(tuner, *args, **kwargs)
    for name, linear in siblings.items():
        model.set_submodule(name, linear)
    return result


def merge_layer(stock: Callable[..., None], wrapper: Any, *args: Any, **kwargs: Any) -> None:
    options = inspect.signature(stock).bind(wrapper, *args, **kwargs).arguments
    if _needs_decoding(wrapper, options.get("adapter_names")):
        # The layer does not know in which dtype its model computes.
        raise ValueError("blockops: a quantized layer is merged only by its model's merge_and_unload or merge_adapter")
    stock(wrapper, *args, **kwargs)


def unmerge_layer(stock: Callable[..., None], wrapper: Any) -> None:
    stock(wrapper)
    _put_back(wrapper)


def unmerge_decoded(model: Module) -> None:
    """PEFT unmerges only after it has added an adapter, which would have been fitted to a weight that then goes."""
    if wrappers := [each for each in model.modules() if _SET_ASIDE in vars(each)]:
        warnings.warn("blockops: the model is unmerged before it gets another adapter", stacklevel=2)
    wrapper: Any
    for wrapper in wrappers:
        wrapper.unmerge()


def _needs_decoding(wrapper: Any, adapter_names: list[str] | None) -> bool:
    if type(wrapper) is not _compat.LoraLinear or not isinstance(wrapper.base_layer, QuantizedLinear):
        return False
    return any(name in wrapper.lora_A for name in (wrapper.active_adapters if adapter_names is None else adapter_names))


def _wrappers_to_merge(model: Module, adapter_names: list[str] | None) -> dict[str, Any]:
    return {name: module for name, module in model.named_modules() if _needs_decoding(module, adapter_names)}


def _siblings_of(merged: set[str], model: Module) -> Iterator[tuple[str, QuantizedLinear]]:
    """Servers join these with the merged layers, so they must have one format, and later share a new global scale."""
    layers = {
        name.removesuffix(".base_layer"): module
        for name, module in model.named_modules()
        if isinstance(module, QuantizedLinear)
    }
    for group in joined_groups(merged | layers.keys()):
        if not merged.isdisjoint(group):
            yield from ((name, layers[name]) for name in group if name not in merged)


@contextmanager
def _decoded_bases(model: Module, wrappers: dict[str, Any]) -> Iterator[None]:
    dtype = activation_dtype(model)
    # All are made before any is put in, so running out of memory leaves the model as it was.
    decoded = {wrapper: _decoded(name, wrapper.base_layer, dtype) for name, wrapper in wrappers.items()}
    for wrapper, linear in decoded.items():
        vars(wrapper)[_SET_ASIDE], wrapper.base_layer = wrapper.base_layer, linear
    try:
        yield
    finally:
        for wrapper in decoded:
            _put_back(wrapper)


def _decoded(name: str, layer: QuantizedLinear, dtype: torch.dtype) -> torch.nn.Linear:
    hook = placement_hook(layer)
    if has_any_hooks(layer) or ("forward" in vars(layer) and (hook is None or hook.offload)):
        raise ValueError(f"blockops: {name} has hooks or a forward of its own, which merging would lose")
    linear = plain_linear(layer, layer._decoded_weight(dtype))
    if hook is not None:
        from accelerate.hooks import add_hook_to_module  # type: ignore[import-untyped]

        add_hook_to_module(linear, hook)
    return linear


def _put_back(wrapper: Any) -> None:
    """A wrapper with nothing merged gets its quantized layer again, so unmerging is exact."""
    if _SET_ASIDE in vars(wrapper) and not wrapper.merged:
        layer, linear = vars(wrapper).pop(_SET_ASIDE), wrapper.base_layer
        layer.bias = linear.bias
        wrapper.base_layer = layer.to(linear.weight.device).train(linear.training)
