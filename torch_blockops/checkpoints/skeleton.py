"""A checkpoint's model without weights, which tells what its tensors are."""

from pathlib import Path
from typing import Any

import torch

from torch_blockops.checkpoints.folder import first_line, read_json
from torch_blockops.checkpoints.shards import Shards


def build_skeleton(folder: Path) -> Any:
    """Return the unquantized model on the meta device. Its class is always one of `transformers`' own."""
    import transformers

    path = folder / "config.json"
    settings = read_json(path)
    if (family := settings.get("model_type")) not in list(transformers.CONFIG_MAPPING):
        raise ValueError(f"{path} has model_type {family!r}, which transformers does not know; remote code is not run")
    try:
        config = transformers.CONFIG_MAPPING[family].from_pretrained(folder)
        for each in (config, config.get_text_config()):
            vars(each).pop("quantization_config", None)
        # A configuration can name a kernel on the Hub here, which is remote code.
        config._attn_implementation = config._experts_implementation = None
        named = getattr(transformers, (config.architectures or ["AutoModelForCausalLM"])[0], None)
        if not (isinstance(named, type) and issubclass(named, transformers.PreTrainedModel)):
            named = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
        with torch.device("meta"):
            return named(config)
    # A bad setting can raise anything in a model's constructor.
    except Exception as error:
        raise ValueError(f"{path} describes no model that can be built: {first_line(error)}") from error


def stored_names(model: Any, shards: Shards) -> dict[str, str]:
    """Map the name of each linear layer to the one that its tensors have in the files, if they are there."""
    from transformers.core_model_loading import revert_weight_conversion

    layers = {name: module for name, module in model.named_modules() if type(module) is torch.nn.Linear}
    # Files keep the names of older releases for some families, and may lack the base model's prefix.
    markers = {name: torch.empty_like(layer.weight) for name, layer in layers.items()}
    saved = revert_weight_conversion(model, {f"{name}.weight": marker for name, marker in markers.items()})
    older = {id(marker): key.removesuffix(".weight") for key, marker in saved.items()}
    held = {key.rpartition(".")[0] for key in shards.shapes}
    names = {}
    for name, marker in markers.items():
        candidates = name, older.get(id(marker)), name.removeprefix(f"{model.base_model_prefix}.")
        if stored := next((each for each in candidates if each in held), None):
            names[name] = stored
    return names
