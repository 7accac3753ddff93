"""The head, which is quantized only on request. Its embedding, if they are tied, stays as it is."""

from typing import Any

import torch

from torch_blockops.checkpoints._compat import forget_tie
from torch_blockops.checkpoints.description import own_config
from torch_blockops.quantization._compat import outermost_pretrained_models
from torch_blockops.quantization.formats import Format


def head_to_quantize(model: Any, format: Format, skip: list[str]) -> dict[str, torch.nn.Linear]:
    """The head under its name, or nothing if it is in that format already."""
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else getattr(model, "lm_head", None)
    name = next((name for name, module in model.named_modules() if module is head), None)
    if name is None:
        raise ValueError(f"blockops.quantize: head is {format.name!r}, but {type(model).__name__} has no head")
    if any(f".{part}." in f".{name}." for part in skip):
        raise head_refusal(name, "skip names it")
    if type(head) is format.layer:
        return {}
    if type(head) is not torch.nn.Linear:
        raise head_refusal(name, f"it is a {type(head).__name__}, and not a torch.nn.Linear")
    if head.in_features % format.width_multiple:
        raise head_refusal(name, f"its width of {head.in_features} is not a multiple of {format.width_multiple}")
    if ties := _ties(model):
        # One setting governs all of a model's ties, and in encoder-decoders also a scaling of the logits.
        embedding = model.get_input_embeddings() if hasattr(model, "get_input_embeddings") else None
        is_simple = ties == [{head, embedding}] and not getattr(getattr(model, "config", None), "is_encoder_decoder", 0)
        if any(head in owners for owners in ties) and not is_simple:
            raise head_refusal(name, "untying it from the embedding would change other parts of the model")
    return {name: head}


def head_refusal(name: str, reason: str) -> ValueError:
    return ValueError(f"blockops.quantize: the head {name} cannot be quantized, since {reason}")


def is_tied(model: torch.nn.Module, head: torch.nn.Module) -> bool:
    return any(head in owners for owners in _ties(model))


def untie(model: torch.nn.Module, head: str) -> None:
    """Keep `transformers` from tying the head again. Each model gets a configuration of its own for that."""
    layer = model.get_submodule(head)
    for owner in outermost_pretrained_models(model):
        if own_name := next((each for each, module in owner.named_modules() if module is layer), None):
            own_config(owner)
            untie_settings(vars(owner.config))
            forget_tie(owner, f"{own_name}.weight")


def untie_settings(config: dict[str, Any]) -> None:
    """`config` holds a configuration's settings, as its attributes or as its file."""
    config["tie_word_embeddings"] = False
    text = config.get("text_config")
    if text is not None:
        (text if isinstance(text, dict) else vars(text))["tie_word_embeddings"] = False


def _ties(model: torch.nn.Module) -> list[set[torch.nn.Module]]:
    owners: dict[torch.Tensor, set[torch.nn.Module]] = {}
    for module in model.modules():
        for parameter in module.parameters(recurse=False):
            owners.setdefault(parameter, set()).add(module)
    return [each for each in owners.values() if len(each) > 1]
