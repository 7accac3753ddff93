"""Where a checkpoint that is not quantized holds the weight of each layer and expert that is to be."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from torch_blockops.checkpoints.expert_names import ExpertNames, expert_names
from torch_blockops.checkpoints.file_names import layers_stored_whole, stored_names
from torch_blockops.checkpoints.shards import Shards
from torch_blockops.nn.expert_form import ExpertForm
from torch_blockops.quantization.experts import expert_matrices
from torch_blockops.quantization.head import is_tied
from torch_blockops.quantization.layer_choice import Choice
from torch_blockops.quantization.layer_quantizer import check_weight


@dataclass(frozen=True)
class StoredWeight:
    # The tensor that holds it. For a tied head, that may be the embedding.
    key: str
    # The name in the model of the layer, or of the module of experts.
    module: str
    # What the quantized files call that. Each expert's matrices come under it.
    stored: str

    def read(self, shards: Shards, device: torch.device | str) -> Tensor:
        """The matrix, as [N, K]."""
        return shards.read(self.key, ..., device)


@dataclass(frozen=True)
class StackedWeight(StoredWeight):
    """One projection of one expert, within a tensor of them all."""

    # That of the file's tensor.
    form: ExpertForm
    parameter: str
    projection: str
    index: int

    def read(self, shards: Shards, device: torch.device | str) -> Tensor:
        stored = shards.read(self.key, self.index, device)
        return self.form.matrices(self.parameter, stored)[self.projection].contiguous()


def stored_weights(skeleton: Any, shards: Shards, choice: Choice) -> dict[str, StoredWeight]:
    """For each of `choice.layers` and `choice.head`, and for each of the `expert_matrices` of `choice.experts`."""
    found, weights = stored_names(skeleton, shards.shapes), {}
    for name, layer in (choice.layers | choice.head).items():
        stored = found.get(name, name)
        key = f"{stored}.weight"
        if name in choice.head and is_tied(skeleton, layer):
            embedding = next(
                each for each, module in skeleton.named_modules() if module is skeleton.get_input_embeddings()
            )
            _check(shards, shared := f"{found.get(embedding, embedding)}.weight", layer.weight.shape)
            if key not in shards:
                key, stored = shared, layers_stored_whole(skeleton).get(name, name)
        _check(shards, key, layer.weight.shape)
        weights[name] = StoredWeight(key, name, stored)
    owners = {key.rpartition(".")[0] for key in shards.shapes}
    for name, names in expert_names(skeleton, choice.experts).items():
        if apart := names.apart(owners):
            for matrix, weight in expert_matrices(name, choice.experts[name]):
                index, projection = matrix.split(".")[-2:]
                _check(shards, key := f"{apart[0]}.{index}.{apart[1][projection]}.weight", weight.shape)
                weights[matrix] = StoredWeight(key, name, key.removesuffix(".weight"))
        else:
            weights |= _stacked(shards, name, choice.experts[name], names)
    return weights


def checked_weight(
    shards: Shards, weights: dict[str, StoredWeight], name: str, device: torch.device | str = "cpu"
) -> Tensor:
    check_weight(shards.describe(weights[name].key), weight := weights[name].read(shards, device))
    return weight


def replaced_keys(weights: dict[str, StoredWeight]) -> set[str]:
    """The tensors that the quantized files no longer hold, which are all of those but a tied head's embedding."""
    return {
        each.key for each in weights.values() if isinstance(each, StackedWeight) or each.key == f"{each.stored}.weight"
    }


def replaced_share(shards: Shards, weights: dict[str, StoredWeight]) -> float:
    """The share of the files' bytes that those tensors hold."""
    return sum(map(shards.nbytes, replaced_keys(weights))) / sum(map(shards.nbytes, shards.shapes))


def _stacked(shards: Shards, name: str, experts: torch.nn.Module, names: ExpertNames) -> dict[str, StoredWeight]:
    weights: dict[str, StoredWeight] = {}
    for parameter, candidates in names.parameters.items():
        form, weight = ExpertForm.of(experts), experts.get_parameter(parameter).detach()
        key = next((each for each in candidates if each in shards), candidates[0])
        if names.may_be_transposed and shards.shapes.get(key) == weight.mT.shape != weight.shape:
            form, weight = replace(form, is_transposed=not form.is_transposed), weight.mT
        _check(shards, key, weight.shape)
        owner = key.removesuffix(f".{parameter}") if key.endswith(f".{parameter}") else names.owners[0]
        for projection in form.parameters[parameter]:
            for index in range(len(weight)):
                weights[f"{name}.{index}.{projection}"] = StackedWeight(
                    key, name, owner, form, parameter, projection, index
                )
    return weights


def _check(shards: Shards, key: str, shape: torch.Size) -> None:
    if key not in shards:
        raise ValueError(f"{shards.folder} has no tensor {key}")
    if shards.holds_codes(key):
        raise ValueError(f"{shards.describe(key)} is already quantized")
    if shards.shapes[key] != shape:
        raise ValueError(f"{shards.describe(key)} has shape {list(shards.shapes[key])}, but must have {list(shape)}")
