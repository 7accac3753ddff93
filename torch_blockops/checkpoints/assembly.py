"""Has `transformers` make a model of a checkpoint's tensors, and refuses those that do not make the whole of one."""

import re
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from torch_blockops.checkpoints import split_experts
from torch_blockops.checkpoints._compat import as_loaded
from torch_blockops.checkpoints.files import first_line, read_json
from torch_blockops.checkpoints.layouts import CALIBRATION_SUFFIXES
from torch_blockops.checkpoints.shards import Shards
from torch_blockops.checkpoints.source import Source
from torch_blockops.quantization.hollow import HollowMode, hollow


def unquantized_keys(skeleton: Any, shards: Shards, taken: Collection[str]) -> list[str]:
    """The tensors that go to `transformers`, where our layers have `taken` theirs."""
    own, keys = skeleton.state_dict(), []
    for key in shards.shapes:
        suffix = key.rpartition(".")[2]
        if key in taken or (taken and suffix in CALIBRATION_SUFFIXES and key not in own):
            continue
        # `transformers` would cast the codes and take them for weights.
        is_weight = suffix in ("weight", "weight_packed") or ("experts" in key and len(shards.shapes[key]) > 2)
        if not taken and is_weight and shards.holds_codes(key):
            raise ValueError(f"{shards.describe(key)} is quantized, but config.json has no quantization_config")
        keys.append(key)
    return keys


def assembled(
    skeleton: Any, source: Source, state: dict[str, Tensor], dtype: torch.dtype, **keywords: Any
) -> tuple[Any, list[str]]:
    """Return the model, and the tensors for which it has no place.

    `transformers` renames and ties the tensors, and computes the buffers that no file holds.
    """
    folder = source.folder
    try:
        if split_experts.modules_in(skeleton):
            split_experts.stack(state)
        model, report = type(skeleton).from_pretrained(
            None,
            config=skeleton.config,
            state_dict=state,
            dtype=dtype,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
            # Later releases turn on the Hub's kernels by default.
            use_kernels=False,
            **keywords,
        )
    # As when one of the experts that are joined into a tensor is missing.
    except (RuntimeError, KeyError) as error:
        raise ValueError(f"transformers cannot assemble the tensors in {folder}: {first_line(error)}") from error
    if report["missing_keys"]:
        raise ValueError(f"{folder} has no tensor {min(report['missing_keys'])}")
    if report["mismatched_keys"]:
        key, came, needed = min(report["mismatched_keys"])
        raise ValueError(f"{key} in {folder} has shape {list(came)}, but must have {list(needed)}")
    if model.can_generate():
        model.generation_config = _generation_config(source)
    return model, sorted(report["unexpected_keys"])


def check_whole(skeleton: Any, source: Source, shards: Shards) -> list[str]:
    """Raise, from the headers alone, unless an unquantized checkpoint is the model that its configuration describes.

    Return the other tensors in it, such as those of a head for another task.
    """
    state = {key: hollow(shards.shapes[key], torch.float32) for key in unquantized_keys(skeleton, shards, ())}
    with torch.device("cpu"), HollowMode():
        _, unused = assembled(skeleton, source, state, torch.float32)
    if contradiction := contradiction_in(skeleton, source, unused):
        raise ValueError(contradiction)
    return unused


def contradiction_in(skeleton: Any, source: Source, unused: Collection[str]) -> str | None:
    """Of the tensors that the model has no place for, some show that it is not the model that was saved."""
    modules = dict(skeleton.named_modules())
    for key in unused:
        owner, _, suffix = key.rpartition(".")
        if type(modules.get(owner)) is torch.nn.Linear and suffix not in ("bias", *CALIBRATION_SUFFIXES):
            return f"{source.folder} has {key}, which is no part of a linear layer that is not quantized"
    # Blocks that predict further tokens are numbered after the model's own.
    if not any(re.search("nextn|mtp", name) for name in vars(skeleton.config.get_text_config())):
        for block in _blocks_beyond(skeleton, unused).values():
            count = len(modules[block.rpartition(".")[0]])
            return f"{source.folder} has {block}, but its config.json describes only {count} of those"
    return None


def _blocks_beyond(skeleton: Any, keys: Collection[str]) -> dict[str, str]:
    """The keys that lie in blocks after the model's last, each with its block's name."""
    modules = dict(skeleton.named_modules())
    return {
        key: block[0]
        for key in keys
        if (block := re.match(r"(.*?)\.\d+(?=\.)", key)) and block[0] not in modules
        if isinstance(modules.get(block[1]), torch.nn.ModuleList)
    }


def leave_out_further_blocks(skeleton: Any, shards: Shards) -> list[str]:
    """Return the model's names for the tensors in blocks after its last, which `shards` then no longer holds."""
    names = as_loaded(skeleton, shards.shapes)
    beyond = _blocks_beyond(skeleton, names.values())
    shards.disregard([key for key, name in names.items() if name in beyond])
    return list(beyond)


def adapter_warnings(source: Source) -> list[str]:
    if not source.file("adapter_config.json").exists():
        return []
    return [f"{source.folder} also holds an adapter, which from_pretrained applies and load does not; merge it first"]


def _generation_config(source: Source) -> Any:
    from transformers import GenerationConfig

    path, parse = source.file("generation_config.json"), GenerationConfig.from_dict
    if not path.exists() and not path.is_symlink():
        # Older checkpoints keep these settings among the model's, where its configuration class drops them.
        path, parse = source.folder / "config.json", GenerationConfig.from_model_config
    settings = read_json(path)
    try:
        return parse(settings)
    except (AttributeError, TypeError, ValueError) as error:
        raise ValueError(f"{path} has a bad setting: {error}") from error
