"""The quantized modules that `load` will make, known from the headers. Each is read once its place is known."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch.nn import Module

from torch_blockops.checkpoints.assembly import unquantized_keys
from torch_blockops.checkpoints.inventory import take_inventory
from torch_blockops.checkpoints.layouts import FileLayout
from torch_blockops.checkpoints.part import WHOLE, Part
from torch_blockops.checkpoints.shards import Shards
from torch_blockops.checkpoints.stored_layers import read_layer
from torch_blockops.checkpoints.stored_weights import checked_weight, replaced_keys, replaced_share, stored_weights
from torch_blockops.nn.expert_form import ExpertForm
from torch_blockops.nn.quantized_linear import QuantizedLinear
from torch_blockops.quantization import report
from torch_blockops.quantization.experts import quantized_experts
from torch_blockops.quantization.formats import Format
from torch_blockops.quantization.layer_choice import choose_layers
from torch_blockops.quantization.layer_quantizer import LayerQuantizer


@dataclass(frozen=True)
class Pending:
    format: Format
    # For each weight of the stock module, the key under which `transformers` expects it.
    keys: dict[str, str]
    # Makes a part of the module on a device, without its biases.
    read: Callable[[Part, torch.device], Any]


@dataclass(frozen=True)
class Contents:
    pending: dict[str, Pending]
    # The tensors that go to `transformers` as they are.
    plain_keys: list[str]
    warnings: list[str]


def stored_contents(skeleton: Any, shards: Shards, layouts: list[FileLayout]) -> Contents:
    inventory, pending = take_inventory(skeleton, shards, layouts), {}
    for name, (stored, layout) in inventory.layers.items():
        read = partial(read_layer, shards, layout, stored, name, skeleton.get_submodule(name).weight.shape)
        pending[name] = Pending(layout.format, {"weight": f"{stored}.weight"}, read)
    for each in inventory.experts:
        _, layout = next(iter(each.parts.values()))
        pending[each.name] = Pending(layout.format, _expert_keys(each.name, each.plain), partial(each.read, shards))
    return Contents(pending, unquantized_keys(skeleton, shards, inventory.keys()), [])


def rounded_contents(skeleton: Any, shards: Shards, format: Format) -> Contents:
    """Those of the checkpoint that the command would make of this one, which is not quantized."""
    choice = choose_layers(skeleton, format, [])
    if not choice.formats:
        message = f"{shards.folder} has no torch.nn.Linear that {format.name} fits"
        raise ValueError(". ".join([message, *report.reason_lines(choice.reasons)]))
    weights = stored_weights(skeleton, shards, choice)
    weight_of = partial(checked_weight, shards, weights)

    @cache
    def quantizer(device: torch.device) -> LayerQuantizer:
        return LayerQuantizer(format, None, choice, lambda name: weight_of(name, device))

    def layer(name: str, part: Part, device: torch.device) -> QuantizedLinear:
        # A GPU checks the values far faster than the host does.
        checker = device if device.type == "cuda" else torch.device("cpu")
        weight = weight_of(name, checker)
        part.check(name, format, weight.shape)
        result = quantizer(checker).in_slabs(name, weight, device)
        part.cut(result, format)
        return (
            result if part == WHOLE else result._apply(lambda view: view.clone(memory_format=torch.contiguous_format))
        )

    def experts(name: str, part: Part, device: torch.device) -> Module:
        plain = choice.experts[name]
        with shards.kept_open():
            return quantized_experts(name, plain, lambda matrix, _: layer(matrix, WHOLE, device), part.of)

    pending = {name: Pending(format, {"weight": weights[name].key}, partial(layer, name)) for name in choice.layers}
    for name, plain in choice.experts.items():
        pending[name] = Pending(format, _expert_keys(name, plain), partial(experts, name))
    replaced, share = replaced_keys(weights), replaced_share(shards, weights)
    report.log_choice(share, choice.reasons)
    warnings = report.unfit_warning(format.width_multiple, choice.unfit), report.small_share_warning(share)
    plain_keys = [key for key in unquantized_keys(skeleton, shards, ()) if key not in replaced]
    return Contents(pending, plain_keys, list(filter(None, warnings)))


def _expert_keys(name: str, plain: Module) -> dict[str, str]:
    return {parameter: f"{name}.{parameter}" for parameter in ExpertForm.of(plain).parameters}
