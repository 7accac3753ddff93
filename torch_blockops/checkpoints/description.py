"""The one writer of `quantization_config`, for `quantize`, `load`, `save_pretrained` and the command."""

import copy
import re
from collections import Counter
from collections.abc import Collection, Iterable
from typing import Any

import torch

from torch_blockops.checkpoints import split_experts
from torch_blockops.checkpoints.file_names import layers_stored_whole, saved_shapes
from torch_blockops.checkpoints.writing import Writing
from torch_blockops.quantization.formats import CHANNEL_FP8, FP8, MXFP4, NVFP4, Format, module_formats
from torch_blockops.reference.fp8 import BLOCK

# What compressed-tensors calls each format, and the settings of its weights.
_SCHEMES: dict[Format, tuple[str, dict[str, Any]]] = {
    NVFP4: ("nvfp4-pack-quantized", {"num_bits": 4, "strategy": "tensor_group", "group_size": NVFP4.width_multiple}),
    MXFP4: (
        "mxfp4-pack-quantized",
        {"num_bits": 4, "strategy": "group", "group_size": MXFP4.width_multiple, "scale_dtype": "torch.uint8"},
    ),
    FP8: ("float-quantized", {"num_bits": 8, "strategy": "block", "block_structure": [BLOCK, BLOCK]}),
    CHANNEL_FP8: ("float-quantized", {"num_bits": 8, "strategy": "channel"}),
}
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
    writing: Writing, stored: dict[str, str], shapes: dict[str, tuple[int, ...]], earlier: Any = None
) -> dict[str, Any]:
    """Describe a checkpoint.

    Args:
        stored: each quantized layer's name in the model, with its name in the files.
        shapes: the tensors in the files as they are before quantizing, without the weights of quantized experts.
        earlier: the description that the model came with, whose other settings are kept.
    """
    model = writing.model
    # `transformers` goes by the model's names, and servers by those in the files.
    left, modules = _modules_left(model, writing.formats), dict(model.named_modules())
    matrices = {key.removesuffix(".weight") for key in shapes if len(shapes[key]) == 2 and key.endswith(".weight")}
    in_files, experts = _with_experts_together(sorted(matrices - {*stored.values(), *modules}), stored.values())
    settings: dict[str, Any] = {"quant_method": writing.method}
    if writing.method == "compressed-tensors":
        groups = _groups(writing, stored)
        settings["format"] = groups[0]["format"] if len(groups) == 1 else "mixed-precision"
        groups += [_group_for_plain_experts()] if experts and not writing.experts else []
        settings["quantization_status"] = "compressed"
        settings["config_groups"] = {f"group_{index}": group for index, group in enumerate(groups)}
        experts += [name for name in split_experts.modules_in(model) if name not in writing.experts]
        patterns = [rf"re:{re.escape(name)}\..*" for name in experts]
        settings["ignore"] = list(dict.fromkeys([*left, *in_files, *experts, *patterns]))
    else:
        if writing.method == "fp8":
            settings |= {"activation_scheme": "dynamic", "weight_block_size": [BLOCK, BLOCK]}
        settings["modules_to_not_convert"] = list(dict.fromkeys([*left, *in_files, *experts]))
    if isinstance(earlier, dict) and earlier.get("quant_method") == writing.method:
        settings |= {key: value for key, value in earlier.items() if key not in settings and key not in _NOT_CARRIED}
    return settings


def config_of_layers(writing: Writing, earlier: Any = None) -> dict[str, Any]:
    """Describe what `save_pretrained` writes of a model that holds quantized layers."""
    saved = layers_stored_whole(writing.model)
    stored = {name: saved.get(name, name) for name in writing.formats if name not in writing.experts}
    return quantization_config(writing, stored, saved_shapes(writing.model), earlier)


def record_in_config(model: Any, earlier: Any = None) -> None:
    own_config(model)
    model.config.quantization_config = config_of_layers(Writing(model, module_formats(model)), earlier)


def own_config(model: Any) -> None:
    """Other models may have been built from the same object."""
    copies: dict[int, Any] = {}
    for module in model.modules():
        if "config" in vars(module):
            module.config = copy.deepcopy(module.config, copies)


def _groups(writing: Writing, stored: dict[str, str]) -> list[dict[str, Any]]:
    """The commonest format is that of every `Linear`. The others name their layers, which takes precedence."""
    groups: list[dict[str, Any]] = []
    for format, _ in Counter(writing.formats.values()).most_common():
        names = [name for name, each in writing.formats.items() if each is format]
        targets = [each for name in names if name in stored for each in (name, stored[name])]
        owners = [each for name in names if name in writing.experts for each in (name, writing.names[name].owners[0])]
        targets += [rf"re:{re.escape(owner)}\..*" for owner in owners]
        kind, weights = _SCHEMES[format]
        groups.append(
            {
                "targets": list(dict.fromkeys(targets)) if groups else ["Linear"],
                "weights": copy.deepcopy(weights) | {"type": "float", "symmetric": True, "dynamic": False},
                "input_activations": None,
                "format": kind,
            }
        )
    return groups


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
