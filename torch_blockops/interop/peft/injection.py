"""Adds adapters to a model with quantized layers.

While PEFT chooses and wraps layers, a `torch.nn.Linear` without memory stands in for each quantized one. So it chooses
just as on the 16-bit model, and makes its ordinary wrappers. The quantized layers then take their places in those.
"""

import copy
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import Module

from torch_blockops._compat import members
from torch_blockops.interop.peft import _compat
from torch_blockops.interop.peft.layers import activation_dtype, device_of, plain_linear
from torch_blockops.interop.peft.merging import unmerge_decoded
from torch_blockops.nn.experts import QuantizedExperts
from torch_blockops.nn.quantized_linear import QuantizedLinear
from torch_blockops.quantization._compat import is_adapter_wrapper, is_sharded, placement_hook
from torch_blockops.quantization.report import listed

# The others read or change the layer's weight.
_PLAIN_INITIALIZATIONS = True, False, "gaussian", "orthogonal", "eva", "nora"
# The attribute of a stand-in that holds its layer.
_STANDS_FOR = "_blockops_stands_for"


@dataclass(frozen=True)
class _Held:
    """Keeps a module from becoming a child of its stand-in."""

    module: Module

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Held":
        """`layer_replication` copies layers and then shares their parameters, which the codes are not."""
        return _Held(copy.copy(self.module))


def inject(stock: Callable[..., Any], tuner: Any, model: Module, adapter_name: str, *args: Any, **kwargs: Any) -> Any:
    unmerge_decoded(model)
    modules = dict(model.named_modules(remove_duplicate=False))
    layers = {name: module for name, module in modules.items() if name and isinstance(module, QuantizedLinear)}
    experts = {name: module for name, module in modules.items() if name and isinstance(module, QuantizedExperts)}
    if not layers and not experts:
        return stock(tuner, model, adapter_name, *args, **kwargs)
    if any(map(is_sharded, modules.values())):
        raise ValueError("blockops: a quantized model that is split across processes takes no adapter")
    config, dtype = tuner.peft_config[adapter_name], activation_dtype(model)
    if not config.inference_mode and any(getattr(placement_hook(each), "offload", False) for each in layers.values()):
        raise ValueError("blockops: some quantized layers are offloaded, and an adapter on those could not be trained")
    if "trl" in sys.modules and not config.inference_mode:
        _warn_of_an_fp8_head(model)
    custom = _compat.custom_classes(config)
    layers = {name: layer for name, layer in layers.items() if not isinstance(layer, custom)}
    stand_ins: dict[Module, Module] = {layer: _stand_in(layer, dtype) for layer in layers.values()}
    stand_ins |= {each: _childless(each) for each in experts.values()}
    with _undone_on_error(model):
        for name, layer in (layers | experts).items():
            model.set_submodule(name, stand_ins[layer])
        if method := _unsupported_method(config):
            names = [name.replace(".base_layer", "") for name in layers]
            if targets := _compat.targets_among(names, tuner, config, model):
                raise _refusal(method, targets)
        result = stock(tuner, model, adapter_name, *args, **kwargs)
        _check_wrappers(model, set(modules.values()))
        _leave_experts(config, experts, model)
        for name, module in list(model.named_modules(remove_duplicate=False)):
            if _STANDS_FOR in vars(module):
                model.set_submodule(name, vars(module)[_STANDS_FOR].module)
    return result


def place_adapter(stock: Callable[..., None], wrapper: Any, adapter_name: str, device: Any = None) -> None:
    """PEFT would take the adapter's device and dtype from a `weight`, which is missing or holds FP8 codes."""
    layer = wrapper.get_base_layer()
    if not isinstance(layer, QuantizedLinear):
        return stock(wrapper, adapter_name, device)
    for factors in (wrapper.lora_A, wrapper.lora_B):
        if adapter_name in factors and not factors[adapter_name].weight.is_meta:
            factors[adapter_name].to(device_of(layer) if device is None else device)


def _warn_of_an_fp8_head(model: Module) -> None:
    """A 4-bit head has no `weight`, so there TRL raises."""
    head = getattr(model, "lm_head", None)
    if isinstance(head, QuantizedLinear) and hasattr(head, "weight"):
        warnings.warn(
            "blockops: lm_head is in FP8, and TRL's chunked loss would take its codes for weights; "
            "quantize the model without head=",
            stacklevel=2,
        )


def _stand_in(layer: QuantizedLinear, dtype: torch.dtype) -> torch.nn.Linear:
    zero = torch.zeros((), dtype=dtype, device=device_of(layer))
    linear = plain_linear(layer, zero.expand(layer.out_features, layer.in_features))
    vars(linear)[_STANDS_FOR] = _Held(layer)
    return linear


def _childless(experts: QuantizedExperts) -> Module:
    """Targets such as `up_proj` would match the children, which the stock module does not have."""
    stand_in = Module()
    vars(stand_in)[_STANDS_FOR] = _Held(experts)
    return stand_in


def _leave_experts(config: Any, experts: dict[str, QuantizedExperts], model: Module) -> None:
    """PEFT turns some targets into the experts' parameters, which are gone. A new adapter does without those."""

    def matches(target: str, names: Iterable[str]) -> list[str]:
        return [name for name in names if f".{name}".endswith(f".{target}")]

    gone = [f"{name}.{parameter}" for name, each in experts.items() for parameter in each.form.parameters]
    targets = getattr(config, "target_parameters", None) or ()
    if not (missed := sorted({name for target in targets for name in matches(target, gone)})):
        return
    held = [name.replace(".base_layer", "") for name, _ in model.named_parameters()]
    kept = [target for target in targets if matches(target, held) or not matches(target, gone)]
    # An adapter for inference has been trained, and would lose a part.
    if config.inference_mode and len(kept) < len(targets):
        raise _refusal("this adapter", missed)
    warnings.warn(f"blockops: these experts are quantized, and get no adapter: {listed(missed)}", stacklevel=2)
    config.target_parameters = kept or None


@contextmanager
def _undone_on_error(model: Module) -> Iterator[None]:
    children = [(table, dict(table)) for module in model.modules() for table in members(module)[2:]]
    learning = [(parameter, parameter.requires_grad) for parameter in model.parameters()]
    try:
        yield
    except BaseException:
        for table, before in children:
            table.clear()
            table.update(before)
        for parameter, learns in learning:
            parameter.requires_grad_(learns)
        raise


def _unsupported_method(config: Any) -> str | None:
    if config.peft_type != "LORA":
        return type(config).__name__
    if variants := _compat.lora_variants(config):
        return f"LoRA with {variants[0]}"
    if config.init_lora_weights not in _PLAIN_INITIALIZATIONS:
        return f"LoRA with init_lora_weights={config.init_lora_weights!r}"
    return None


def _check_wrappers(model: Module, earlier: set[Module]) -> None:
    """PEFT has further ways to reach a layer than its targets, such as `modules_to_save`."""
    for name, wrapper in model.named_modules():
        if not is_adapter_wrapper(wrapper) or not any(_STANDS_FOR in vars(each) for each in wrapper.modules()):
            continue
        if type(wrapper) is _compat.LoraLinear:
            if wrapper.lora_variant:
                raise _refusal("a variant of LoRA", [name])
        elif wrapper not in earlier:
            options = {"ModulesToSaveWrapper": "modules_to_save", "ParamWrapper": "target_parameters"}
            raise _refusal(options.get(type(wrapper).__name__, type(wrapper).__name__), [name])


def _refusal(method: str, names: list[str]) -> ValueError:
    return ValueError(
        f"blockops: {method} needs the weight of {listed(names)}, which is quantized; "
        "use plain LoRA there, or leave those layers unquantized"
    )
