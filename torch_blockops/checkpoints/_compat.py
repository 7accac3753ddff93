"""The private names of transformers that reading and writing checkpoints needs."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from torch_blockops._compat import with_children


def as_saved(model: Any, state: dict[str, Tensor]) -> dict[str, Tensor]:
    """The tensors as `save_pretrained` would write them. One that is only renamed stays the same object.

    This has no fallback, since a guess at the names would write a file that others misread.
    """
    from transformers.core_model_loading import revert_weight_conversion

    return revert_weight_conversion(model, state)


def as_published(model: Any, state: dict[str, Tensor]) -> dict[str, Tensor]:
    """As `as_saved`, but in the family's own layout, and not in that of the files that this model came from."""
    twin = with_children(model, {})
    vars(twin).pop("_weight_conversions", None)
    return as_saved(twin, state)


def as_loaded(model: Any, keys: Iterable[str]) -> dict[str, str]:
    """What each of a file's tensors is called after the family's renaming, and before any are joined or split."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightRenaming, rename_source_key

    renamings = [each for each in get_model_conversion_mapping(model) if isinstance(each, WeightRenaming)]
    return {key: rename_source_key(key, renamings, [])[0] for key in keys}


def renamed(keys: Iterable[str], key_mapping: dict[str, str]) -> dict[str, str]:
    """What `from_pretrained` calls each of a file's tensors, given this mapping."""
    from transformers.core_model_loading import WeightRenaming, rename_source_key

    renamings = [WeightRenaming(source, target) for source, target in key_mapping.items()]
    return {key: rename_source_key(key, renamings, [])[0] for key in keys}


def hangs_if_mapped(folder: Path) -> bool:
    """Whether it lies on a file system on which `from_pretrained` maps no file unless it is told to."""
    from transformers.modeling_utils import _is_on_hf_mount

    return _is_on_hf_mount(folder)


def forget_tie(model: Any, key: str) -> None:
    getattr(model, "all_tied_weights_keys", {}).pop(key, None)


def disregarded_patterns(model: Any) -> list[str]:
    """Those of tensors that a file may hold for other programs, such as a head that predicts several tokens."""
    return list(getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ())


def saves_only_adapters(model: torch.nn.Module) -> bool:
    return getattr(model, "_hf_peft_config_loaded", False)


def forget_implementations(config: Any) -> None:
    """A configuration can name a kernel on the Hub in these, which is remote code."""
    is_eager = config.output_attentions or config._attn_implementation == "eager"
    config._attn_implementation, config._experts_implementation = "eager" if is_eager else None, None


def initialize(owner: Any, module: torch.nn.Module) -> None:
    """What `from_pretrained` does to each module of a model, loaded or not."""
    owner._init_weights(module)


def resolved_device_map(model: Any, device_map: Any, max_memory: dict[Any, Any] | None) -> dict[str, Any]:
    """The device of each module, from any `device_map` that `from_pretrained` takes."""
    from transformers.integrations.accelerate import _get_device_map, check_and_set_device_map

    return _get_device_map(model, check_and_set_device_map(device_map), max_memory, None)


def dispatch(model: Any, device_map: dict[str, Any], offload_folder: Any) -> None:
    """Add Accelerate's hooks as `from_pretrained` does, offloading buffers too."""
    from transformers.integrations.accelerate import accelerate_dispatch

    accelerate_dispatch(model, None, device_map, offload_folder, None, True)


def able_to_generate(model_class: Any) -> Any:
    """Older remote code expects `generate` from a base class that no longer has it."""
    from transformers.models.auto.auto_factory import add_generation_mixin_to_remote_model

    return add_generation_mixin_to_remote_model(model_class)


def offloaded_tensor(model: Any, key: str) -> Tensor:
    from transformers.integrations.accelerate import load_offloaded_parameter

    return load_offloaded_parameter(model, key)
