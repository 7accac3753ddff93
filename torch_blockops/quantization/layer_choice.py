"""Which layers to quantize. No weight's values are read, so the model may be on the meta device."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import Linear, Module

from torch_blockops.checkpoints.file_names import layers_stored_whole
from torch_blockops.quantization import _compat
from torch_blockops.quantization.formats import Format
from torch_blockops.quantization.siblings import joined_groups
from torch_blockops.quantization.trial import try_layers
from torch_blockops.quantization.weight_reads import read_by_additions, read_by_class


@dataclass(frozen=True)
class Choice:
    # A layer with several names is here under each.
    layers: dict[str, Linear]
    # Those that would be chosen, if their width fitted the format.
    unfit: dict[str, Linear]
    # For each other `Linear` that was neither skipped nor outside the decoder, why it stays.
    reasons: dict[str, str]
    # The groups of `layers` that share a global scale.
    joined: list[list[str]]


def choose_layers(model: Any, format: Format, skip: list[str]) -> Choice:
    candidates = _candidates(model, skip)
    reasons: dict[Module, str] = {}
    for reason, rule in _RULES.items():
        reasons = dict.fromkeys(rule(model), reason) | reasons
    sharing_inputs, tried = [], set()
    for inner in _compat.outermost_pretrained_models(model):
        if probed := set(inner.modules()).intersection(candidates.values()).difference(reasons):
            findings = try_layers(inner, probed)
            reasons |= dict.fromkeys(findings.read, _READ) | dict.fromkeys(findings.routers, _ROUTES)
            sharing_inputs += [layers for _, layers in findings.inputs.values() if len(layers) > 1]
            tried |= findings.called() if findings.every_step_ran else set()
    reasons = dict.fromkeys(_read_by_owners(model, tried), _READ) | reasons
    wanted = {name: layer for name, layer in candidates.items() if layer not in reasons}
    fitting = {name: layer for name, layer in wanted.items() if layer.in_features % format.width_multiple == 0}
    names = {layer: name for name, layer in reversed(fitting.items())}
    return Choice(
        layers=fitting,
        unfit={name: layer for name, layer in wanted.items() if name not in fitting},
        reasons={name: reasons[layer] for name, layer in candidates.items() if layer in reasons},
        joined=joined_groups(fitting, ([names[each] for each in group if each in names] for group in sharing_inputs)),
    )


def read_in_inference(model: Any, layers: set[Module]) -> set[Module]:
    """Those of `layers` without whose weights a `transformers` model cannot predict or generate."""
    # The trial takes seconds, and most models name no such weight.
    if not (named := layers.intersection(_read_by_owners(model, set()))):
        return set()
    findings = try_layers(model, named, trains=False)
    return findings.read | (named - findings.called() if findings.every_step_ran else named)


def _candidates(model: Any, skip: list[str]) -> dict[str, Linear]:
    def names(part: str, name: str) -> bool:
        return f".{part}." in f".{name}."

    modules = dict(model.named_modules(remove_duplicate=False))
    for part in skip:
        if not any(names(part, name) for name in modules if name):
            raise ValueError(f"blockops.quantize: skip holds {part!r}, which names no module of the model")
    allowed = set((model.get_decoder() if hasattr(model, "get_decoder") else model).modules())
    allowed -= {module for name, module in modules.items() if any(names(part, name) for part in (*skip, "lm_head"))}
    for each in (model, *_compat.outermost_pretrained_models(model)):
        if hasattr(each, "get_output_embeddings"):
            allowed.discard(each.get_output_embeddings())
    # A subclass may have another `forward`.
    return {name: module for name, module in modules.items() if name and type(module) is Linear and module in allowed}


def _adapters(model: Module) -> Iterator[Module]:
    for name, module in model.named_modules():
        if re.search(r"(^|[._])lora([._]|$)", name, re.IGNORECASE):
            yield module
        if _compat.is_adapter_wrapper(module):
            # Of PEFT's wrappers, only plain LoRA never computes with the weight of the layer that it wraps.
            is_plain = type(module).__module__ == "peft.tuners.lora.layer" and type(module).__name__ == "Linear"
            is_plain = is_plain and not getattr(module, "lora_variant", None) and not module.merged
            yield from (each for each in module.modules() if not (is_plain and each is module.base_layer))


def _routers(model: Module) -> Iterator[Module]:
    """A router's small errors pick other experts, and servers take routers and the gates beside them as floats."""
    for module in model.modules():
        children = dict(module.named_children())
        counts = {count for name, child in children.items() if (count := _count_of_experts(name, child))}
        yield from (each for name, child in children.items() if name.endswith("router") for each in child.modules())
        if type(module).__name__.endswith("Router"):
            yield from module.modules()
        elif counts:
            yield from (each for each in children.values() if getattr(each, "out_features", None) in (1, *counts))


def _count_of_experts(name: str, module: Module) -> int | None:
    if "experts" not in f"{name} {type(module).__name__}".lower():
        return None
    if isinstance(module, torch.nn.ModuleList | torch.nn.ModuleDict):
        return len(module)
    return next((len(parameter) for parameter in module.parameters() if parameter.ndim == 3), None)


def _kept_in_fp32(model: Module) -> Iterator[Module]:
    for owner in model.modules():
        if patterns := "|".join(each.replace("*", ".*") for each in _compat.fp32_patterns(owner)):
            yield from (module for name, module in owner.named_modules() if re.search(patterns, f"{name}.weight"))


def _tied(model: Module) -> Iterator[Module]:
    owners = Counter(parameter for module in model.modules() for parameter in module.parameters(recurse=False))
    return (each for each in model.modules() if any(owners[own] > 1 for own in each.parameters(recurse=False)))


def _read_by_owners(model: Module, tried: set[Module]) -> Iterator[Module]:
    for module in model.modules():
        # The code of `transformers` takes the same paths on a GPU as in the trial, and has some that settings turn off.
        is_stock = type(module).__module__.startswith("transformers.")
        # What PEFT's wrappers read depends on the method, which `_adapters` knows.
        by_class = () if _compat.is_adapter_wrapper(module) else read_by_class(module)
        yield from (layer for layer in map(_unwrapped, by_class) if not (is_stock and layer in tried))
        yield from map(_unwrapped, read_by_additions(module))


def _unwrapped(module: Any) -> Module:
    """A wrapper's `weight` is that of its layer."""
    return getattr(module, "base_layer", module) if _compat.is_adapter_wrapper(module) else module


def _rearranged_in_files(model: Module) -> Iterator[Module]:
    for inner in _compat.outermost_pretrained_models(model):
        whole = layers_stored_whole(inner)
        yield from (module for name, module in inner.named_modules() if name not in whole)


_READ, _ROUTES = "other code reads its weight", "it is a router or a gate"
_RULES = {
    "it belongs to an adapter": _adapters,
    _ROUTES: _routers,
    "transformers keeps it in fp32": _kept_in_fp32,
    "it shares a parameter with another module": _tied,
    "transformers rearranges its weight in files": _rearranged_in_files,
}
