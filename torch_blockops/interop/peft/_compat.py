"""The names of PEFT that are private, or that it does not document."""

import copy
import dataclasses
import functools
import pkgutil
from collections.abc import Callable, Iterable
from typing import Any

import torch

from torch_blockops._compat import MissingPrivateName
from torch_blockops.models.originals import has_original_forward


def _find(path: str) -> Any:
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        raise MissingPrivateName(f"blockops: this release of PEFT has no {path.replace(':', '.')}") from None


_TUNER, _LORA_LINEAR = "peft.tuners.tuners_utils:BaseTuner", "peft.tuners.lora.layer:Linear"
_METHODS = {
    "inject": (_TUNER, "inject_adapter"),
    "merge_model": (_TUNER, "merge_adapter"),
    "unload_model": (_TUNER, "_unload_and_optionally_merge"),
    "unload_mixed_model": ("peft.tuners.mixed.model:MixedModel", "_unload_and_optionally_merge"),
    "name_to_save": ("peft.utils:save_and_load", "get_embedding_layer_name"),
    "place_adapter": (_LORA_LINEAR, "_move_adapter_to_device_of_base_layer"),
    "merge_layer": (_LORA_LINEAR, "merge"),
    "unmerge_layer": (_LORA_LINEAR, "unmerge"),
    "forward": (_LORA_LINEAR, "forward"),
}
# All that its `forward` reads. A new name may be a new option, which `fusing.py` would ignore.
_KNOWN_NAMES = {
    *("_check_forward_args", "pop", "VARIANT_KWARG_KEYS", "disable_adapters", "merged", "unmerge", "base_layer"),
    *("_mixed_batch_forward", "dtype", "lora_A", "keys", "active_adapters", "lora_B", "lora_dropout", "scaling"),
    *("_cast_input_dtype", "weight", "lora_variant", "forward", "to"),
}

LoraLinear = _find(_LORA_LINEAR)
_with_all_linear_resolved = _find("peft.tuners.tuners_utils:_maybe_include_all_linear_layers")


def has_known_forward() -> bool:
    return has_original_forward(LoraLinear) and set(LoraLinear.forward.__code__.co_names) == _KNOWN_NAMES


def wrap_methods(**wrappers: Callable[..., Any]) -> None:
    """Each wrapper takes the stock method and then its arguments. If one method is missing, none is wrapped."""
    stock = {key: _find(".".join(_METHODS[key])) for key in wrappers}
    for key, wrapper in wrappers.items():
        owner, name = _METHODS[key]
        setattr(_find(owner), name, _as_method(wrapper, stock[key]))


def _as_method(wrapper: Callable[..., Any], stock: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(stock)
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        return wrapper(stock, self, *args, **kwargs)

    return method


def custom_classes(config: Any) -> tuple[type, ...]:
    """The layers for which the user has registered a wrapper."""
    return tuple(getattr(config, "_custom_modules", None) or ())


def lora_variants(config: Any) -> list[str]:
    """The options in use that change LoRA's formula. Older releases do not mark them."""
    marked = [each.name for each in dataclasses.fields(config) if each.metadata.get("is_lora_variant")]
    return [name for name in dict.fromkeys(["use_dora", "use_qalora", *marked]) if getattr(config, name, None)]


def targets_among(names: Iterable[str], tuner: Any, config: Any, model: torch.nn.Module) -> list[str]:
    """Those of the modules that the configuration selects."""
    config = tuner._prepare_adapter_config(copy.deepcopy(config), tuner.get_model_config(model))
    config = _with_all_linear_resolved(config, model)
    return [name for name in names if tuner._check_target_module_exists(config, name)]
