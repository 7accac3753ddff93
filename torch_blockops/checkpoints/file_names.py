"""What a model's tensors are called in its files, which for some families keep the layout of older releases."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from torch_blockops.checkpoints._compat import as_saved
from torch_blockops.nn.quantized_linear import QuantizedLinear


def _has_matrix(module: torch.nn.Module) -> bool:
    return type(module) is torch.nn.Linear or isinstance(module, QuantizedLinear | torch.nn.Embedding)


def _markers(model: Any) -> dict[str, Tensor]:
    """Meta tensors for the model's parameters, and for the weights that its quantized linear layers had."""
    shapes = {key: tuple(parameter.shape) for key, parameter in model.named_parameters(remove_duplicate=False)}
    for name, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, QuantizedLinear):
            shapes[f"{name}.weight"] = module.out_features, module.in_features
    return {key: torch.empty(shape, device="meta") for key, shape in shapes.items()}


def saved_shapes(model: Any) -> dict[str, tuple[int, ...]]:
    """The names and shapes in the files of the model, if it were saved without being quantized."""
    return {key: tuple(marker.shape) for key, marker in as_saved(model, _markers(model)).items()}


def layers_stored_whole(model: Any) -> dict[str, str]:
    """Map each linear layer and embedding to its name in the files, unless they hold it split, joined or permuted."""
    markers = _markers(model)
    keys = {id(marker): key for key, marker in as_saved(model, dict(markers)).items()}
    return {
        name: key.removesuffix(".weight")
        for name, module in model.named_modules(remove_duplicate=False)
        if _has_matrix(module)
        if (key := keys.get(id(markers.get(f"{name}.weight")), "")).endswith(".weight")
    }


def keys_not_as_in_model(model: Any) -> tuple[list[str], list[str]]:
    """Return the tensors in the files that are only renamed on loading, and those that are rearranged."""
    markers = _markers(model)
    own, saved = {id(marker) for marker in markers.values()}, as_saved(model, dict(markers))
    renamed = [key for key, marker in saved.items() if id(marker) in own and key not in markers]
    return renamed, [key for key, marker in saved.items() if id(marker) not in own]


def stored_names(model: Any, keys: Collection[str]) -> dict[str, str]:
    """Map each linear layer and embedding to the name that its tensors have among `keys`, if they are there."""
    held, saved, names = {key.rpartition(".")[0] for key in keys}, layers_stored_whole(model), {}
    for name, module in model.named_modules():
        # Files may also have today's names, and lack or add the base model's prefix.
        prefix = f"{model.base_model_prefix}."
        candidates = name, saved.get(name), name.removeprefix(prefix), prefix + name
        if _has_matrix(module) and (stored := next((each for each in candidates if each in held), None)):
            names[name] = stored
    return names
