"""The one writer of `quantization_config`, for `quantize`, `load`, `save_pretrained` and the command."""

import copy
import re
from collections.abc import Collection, Iterable
from typing import Any

import torch

from torch_blockops.checkpoints import split_experts
from torch_blockops.checkpoints.file_names import layers_stored_whole, saved_shapes
from torch_blockops.quantization.formats import FP8, Format

# These list layers, describe tensors that `load` drops, or were options of another reader.
_NOT_CARRIED = {
    "dequantize",
    "global_compression_ratio",
    "ignored_layers",
    "kv_cache_quant_algo",
    "kv_cache_scheme",
    "modules_to_convert",
}


def quantization_config(
    model: Any,
    format: Format,
    quantized: dict[str, str],
    shapes: dict[str, tuple[int, ...]],
    earlier: Any = None,
) -> dict[str, Any]:
    """Describe a checkpoint of `model`.

    Args:
        quantized: each quantized layer's name in the model, with its name in the files.
        shapes: the tensors in the files, as they are before quantizing.
        earlier: the description that the model came with, whose other settings are kept.
    """
    # `transformers` goes by the model's names, and servers by those in the files.
    left = _modules_left(model, quantized)
    stored, modules = set(quantized.values()), dict(model.named_modules())
    matrices = {key.removesuffix(".weight") for key in shapes if len(shapes[key]) == 2 and key.endswith(".weight")}
    in_files, experts = _with_experts_together(sorted(matrices - stored - modules.keys()), stored)
    settings = format.settings()
    if format is FP8:
        settings["modules_to_not_convert"] = list(dict.fromkeys([*left, *in_files, *experts]))
    else:
        if experts:
            settings["config_groups"]["group_1"] = _group_for_plain_experts()
        experts += split_experts.modules_in(model)
        patterns = [rf"re:{re.escape(name)}\..*" for name in experts]
        settings["ignore"] = list(dict.fromkeys([*left, *in_files, *experts, *patterns]))
    if isinstance(earlier, dict) and earlier.get("quant_method") == settings["quant_method"]:
        settings |= {key: value for key, value in earlier.items() if key not in settings and key not in _NOT_CARRIED}
    return settings


def config_of_layers(model: Any, format: Format, earlier: Any = None) -> dict[str, Any]:
    """Describe what `save_pretrained` writes of a model that holds quantized layers."""
    saved = layers_stored_whole(model)
    modules = model.named_modules(remove_duplicate=False)
    quantized = {name: saved.get(name, name) for name, module in modules if isinstance(module, format.layer)}
    return quantization_config(model, format, quantized, saved_shapes(model), earlier)


def record_in_config(model: Any, format: Format, earlier: Any = None) -> None:
    # Other models may have been built from the same object.
    copies: dict[int, Any] = {}
    for module in model.modules():
        if "config" in vars(module):
            module.config = copy.deepcopy(module.config, copies)
    model.config.quantization_config = config_of_layers(model, format, earlier)


def _modules_left(model: torch.nn.Module, quantized: Collection[str]) -> list[str]:
    # To a reader, a name covers all that lies under it.
    covering = _with_ancestors(quantized)

    def is_convertible(module: torch.nn.Module) -> bool:
        # Readers quantize a mixture's router and experts too, though neither is a `Linear`.
        has_matrix = any(parameter.ndim > 1 for parameter in module.parameters(recurse=False))
        return isinstance(module, torch.nn.Linear) or (has_matrix and not isinstance(module, torch.nn.Embedding))

    modules = model.named_modules(remove_duplicate=False)
    return [name for name, module in modules if name and name not in covering and is_convertible(module)]


def _with_ancestors(names: Iterable[str]) -> set[str]:
    return {name.rsplit(".", depth)[0] for name in names for depth in range(name.count(".") + 1)}


def _with_experts_together(names: list[str], quantized: Collection[str]) -> tuple[list[str], list[str]]:
    """Return the names that are not of experts, and the modules that hold those that are, which may be thousands."""
    covering, others, owners = _with_ancestors(quantized), [], []
    for name in names:
        if (match := re.match(r"(.*experts)\.\d+\.", name)) and match[1] not in covering:
            owners.append(match[1])
        else:
            others.append(name)
    return others, list(dict.fromkeys(owners))


def _group_for_plain_experts() -> dict[str, Any]:
    """A group whose target matches no name, and which so quantizes nothing.

    `transformers` stacks the experts by the first group with "experts" in a pattern, and does not look at `ignore`.
    Under a packed format it finds none of them. Under FP8, it takes those that have no scale as they are.
    """
    weights = {"num_bits": 8, "type": "float", "strategy": "channel", "symmetric": True, "dynamic": False}
    return {"targets": ["re:(?!)experts"], "weights": weights, "input_activations": None, "format": "float-quantized"}
