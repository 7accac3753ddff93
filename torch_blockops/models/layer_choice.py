from collections import Counter
from collections.abc import Collection
from typing import Any

import torch


def chosen_layers(model: Any, skip: list[str]) -> dict[str, torch.nn.Linear]:
    """The layers to quantize, by name. Only the structure is read, so the model may be on the meta device."""

    def names(part: str, name: str) -> bool:
        return f".{part}." in f".{name}."

    modules = dict(model.named_modules(remove_duplicate=False))
    for part in skip:
        if not any(names(part, name) for name in modules if name):
            raise ValueError(f"blockops.quantize: skip holds {part!r}, which names no module of the model")
    decoder = set((model.get_decoder() if hasattr(model, "get_decoder") else model).modules())
    parts = *skip, "lm_head", *(getattr(model, "_keep_in_fp32_modules", None) or ())
    left = {module for name, module in modules.items() if any(names(part, name) for part in parts)}
    # Its fast path reads its layers' weights.
    left.update(*(each.children() for each in model.modules() if isinstance(each, torch.nn.TransformerEncoderLayer)))
    if hasattr(model, "get_output_embeddings"):
        left.add(model.get_output_embeddings())
    allowed = decoder - left
    owners = Counter(parameter for module in model.modules() for parameter in module.parameters(recurse=False))
    return {
        name: module
        for name, module in modules.items()
        # A subclass may have another `forward`, or an owner that reads its weight.
        if name and type(module) is torch.nn.Linear and module in allowed and owners[module.weight] == 1
    }


def layers_left(model: torch.nn.Module, quantized: Collection[str]) -> list[str]:
    """Name the modules that a reader of the checkpoint must be told are not quantized."""

    def is_left(name: str, module: torch.nn.Module) -> bool:
        # Readers quantize a mixture's router and experts too, though neither is a `Linear`.
        has_matrix = any(parameter.ndim > 1 for parameter in module.parameters(recurse=False))
        if not isinstance(module, torch.nn.Linear) and (not has_matrix or isinstance(module, torch.nn.Embedding)):
            return False
        # To a reader, a name covers all that lies under it.
        return not any(f"{each}.".startswith(f"{name}.") for each in quantized)

    return [name for name, module in model.named_modules() if name and is_left(name, module)]
