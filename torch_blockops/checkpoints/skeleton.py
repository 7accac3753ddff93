"""A checkpoint's model without weights, which tells what its tensors are."""

from pathlib import Path
from typing import Any

import torch

from torch_blockops.checkpoints._compat import forget_implementations
from torch_blockops.checkpoints.files import first_line, read_json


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
        # `Shards` has followed it, and a later save writes the usual names.
        vars(config).pop("transformers_weights", None)
        forget_implementations(config)
        named: Any = getattr(transformers, (config.architectures or ["AutoModelForCausalLM"])[0], None)
        if not (isinstance(named, type) and issubclass(named, transformers.PreTrainedModel)):
            named = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
        elif type(config) is not getattr(named, "config_class", None):
            named = getattr(transformers, _counterpart(named.__name__, family))
        with torch.device("meta"):
            return named(config)
    # A bad setting can raise anything in a model's constructor.
    except Exception as error:
        raise ValueError(f"{path} describes no model that can be built: {first_line(error)}") from error


def _counterpart(architecture: str, family: Any) -> str:
    """The family's class for the same task. Where the two settings disagree, `transformers` goes by the family."""
    from transformers.models.auto import modeling_auto

    tasks = [each for name, each in vars(modeling_auto).items() if name.endswith("_MAPPING_NAMES")]
    classes = (task.get(family) for task in tasks if architecture in task.values())
    return next((each for each in classes if isinstance(each, str)), architecture)
