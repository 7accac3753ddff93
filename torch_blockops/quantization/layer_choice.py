"""Which layers to quantize. No weight's values are read, so the model may be on the meta device."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import Linear, Module

from torch_blockops.checkpoints.expert_names import expert_names
from torch_blockops.checkpoints.file_names import layers_stored_whole
from torch_blockops.nn.expert_form import ExpertForm
from torch_blockops.nn.experts import QuantizedExperts
from torch_blockops.nn.quantized_linear import QuantizedLinear
from torch_blockops.quantization import _compat
from torch_blockops.quantization.experts import expert_matrices, has_known_form, is_stacked_experts, stacked_weights
from torch_blockops.quantization.formats import Format
from torch_blockops.quantization.head import head_refusal, head_to_quantize
from torch_blockops.quantization.siblings import joined_groups
from torch_blockops.quantization.trial import try_layers
from torch_blockops.quantization.weight_reads import read_by_additions, read_by_class


@dataclass(frozen=True)
class Choice:
    # A layer with several names is here under each.
    layers: dict[str, Linear]
    # The stock modules of stacked experts.
    experts: dict[str, Module]
    # Empty, unless it was asked for.
    head: dict[str, Linear]
    # That of each module in those three.
    formats: dict[str, Format]
    # Those that would be chosen, with the width that does not fit the format.
    unfit: dict[str, int]
    # For each other `Linear` or module of experts that was neither skipped nor outside the decoder, why it stays.
    reasons: dict[str, str]
    # The groups of `layers`, and of the experts' matrices, that share a global scale.
    joined: list[list[str]]

    @property
    def modules(self) -> dict[str, Module]:
        return {**self.layers, **self.experts, **self.head}


def choose_layers(model: Any, format: Format, skip: list[str], head_format: Format | None = None) -> Choice:
    # A subclass may have another `forward`.
    candidates = {
        name: each
        for name, each in in_decoder("quantize", model, skip).items()
        if type(each) is Linear or is_stacked_experts(each)
    }
    head = head_to_quantize(model, head_format, skip) if head_format else {}
    reasons: dict[Module, str] = {}
    for reason, rule in _RULES.items():
        # A tied head is untied.
        reasons = {each: reason for each in rule(model) if rule is not _tied or each not in head.values()} | reasons
    sharing_inputs, tried = [], set()
    for inner in _compat.outermost_pretrained_models(model):
        if probed := set(inner.modules()).intersection((candidates | head).values()).difference(reasons):
            findings = try_layers(inner, probed)
            routers = findings.routers.difference(head.values())
            reasons |= dict.fromkeys(findings.read, _READ) | dict.fromkeys(routers, _ROUTES)
            sharing_inputs += [layers for _, layers in findings.inputs.values() if len(layers) > 1]
            tried |= findings.called() if findings.every_step_ran else set()
    reasons = dict.fromkeys(_read_by_owners(model, tried), _READ) | reasons
    for name, layer in head.items():
        if layer in reasons:
            raise head_refusal(name, reasons[layer])
    wanted = {name: module for name, module in candidates.items() if module not in reasons}
    unfit = {name: width for name, each in wanted.items() for width in _widths(each) if width % format.width_multiple}
    fitting = {name: module for name, module in wanted.items() if name not in unfit}
    layers = {name: module for name, module in fitting.items() if isinstance(module, Linear)}
    experts = {name: module for name, module in fitting.items() if name not in layers}
    names = {layer: name for name, layer in reversed(layers.items())}
    matrices = [matrix for item in experts.items() for matrix, _ in expert_matrices(*item)]
    return Choice(
        layers=layers,
        experts=experts,
        head=head,
        formats=dict.fromkeys(fitting, format) | dict.fromkeys(head, head_format or format),
        unfit=unfit,
        reasons={name: reasons[module] for name, module in candidates.items() if module in reasons},
        joined=joined_groups(
            [*layers, *matrices], ([names[each] for each in group if each in names] for group in sharing_inputs)
        ),
    )


def _widths(module: Module) -> list[int]:
    return (
        [module.in_features] if isinstance(module, Linear) else [w.shape[-1] for w in stacked_weights(module).values()]
    )


def read_in_inference(model: Any, layers: set[Module]) -> set[Module]:
    """Those of `layers` without whose weights a `transformers` model cannot predict or generate."""
    # The trial takes seconds, and most models name no such weight.
    if not (named := layers.intersection(_read_by_owners(model, set()))):
        return set()
    findings = try_layers(model, named, trains=False)
    return findings.read | (named - findings.called() if findings.every_step_ran else named)


def layers_for_training(model: Any, skip: list[str]) -> tuple[list[Module], dict[str, str]]:
    """Those that can train in FP8, and why each other candidate cannot. Other code may read their weights."""
    while isinstance(model, torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel):
        model = model.module
    reasons: dict[Module, str] = {}
    for reason, rule in _RULES.items():
        if rule in (_adapters, _routers, _kept_in_fp32):
            reasons = dict.fromkeys(rule(model), reason) | reasons
    candidates = in_decoder("fp8_training", model, skip)
    kinds = Linear, QuantizedLinear
    candidates = {
        name: each for name, each in candidates.items() if isinstance(each, kinds) or is_stacked_experts(each)
    }
    for module in candidates.values():
        if not isinstance(module, kinds):
            reasons.setdefault(module, "it is a stack of experts")
        elif type(module) is not Linear:
            reasons.setdefault(module, f"its class is {type(module).__name__}")
        elif "forward" in vars(module) and not _compat.placement_hook(module):
            reasons.setdefault(module, "it has a forward of its own")
        elif module.in_features % 16 or module.out_features % 16:
            reasons.setdefault(module, "one of its sizes is not a multiple of 16")
    layers = [module for module in candidates.values() if module not in reasons]
    return layers, {name: reasons[module] for name, module in candidates.items() if module in reasons}


def in_decoder(caller: str, model: Any, skip: list[str]) -> dict[str, Module]:
    """Its modules, but for the head and those that are skipped."""

    def names(part: str, name: str) -> bool:
        return f".{part}." in f".{name}."

    modules = dict(model.named_modules(remove_duplicate=False))
    # A module of experts is quantized whole, so the name of a projection in it stands for all of it.
    named = modules | {f"{name}.{inner}": each for name, each in modules.items() for inner in _projections_in(each)}
    for part in skip:
        if not any(names(part, name) for name in named if name):
            raise ValueError(f"blockops.{caller}: skip holds {part!r}, which names no module of the model")
    allowed = set((model.get_decoder() if hasattr(model, "get_decoder") else model).modules())
    allowed -= {module for name, module in named.items() if any(names(part, name) for part in (*skip, "lm_head"))}
    for each in (model, *_compat.outermost_pretrained_models(model)):
        if hasattr(each, "get_output_embeddings"):
            allowed.discard(each.get_output_embeddings())
    return {name: module for name, module in modules.items() if name and module in allowed}


def _projections_in(module: Module) -> list[str]:
    if isinstance(module, QuantizedExperts):
        module = module.weightless
    if not is_stacked_experts(module):
        return []
    form = ExpertForm.of(module)
    return [*form.parameters, *form.projections]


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
    if isinstance(module, QuantizedExperts):
        return module.num_experts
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
        known = [name for name, each in inner.named_modules() if is_stacked_experts(each) and has_known_form(each)]
        whole = {*layers_stored_whole(inner), *expert_names(inner, known)}
        yield from (module for name, module in inner.named_modules() if name not in whole)


def _unknown_experts(model: Module) -> Iterator[Module]:
    return (module for module in model.modules() if is_stacked_experts(module) and not has_known_form(module))


_READ, _ROUTES = "other code reads its weight", "it is a router or a gate"
_RULES = {
    "it belongs to an adapter": _adapters,
    _ROUTES: _routers,
    "transformers keeps it in fp32": _kept_in_fp32,
    "it shares a parameter with another module": _tied,
    "its experts are more than an MLP each": _unknown_experts,
    "transformers rearranges its weight in files": _rearranged_in_files,
}
