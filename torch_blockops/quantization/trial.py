"""Finds out how a `transformers` model uses its linear layers, by running a hollow copy with probes in their places."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from torch_blockops.nn.experts import QuantizedExperts
from torch_blockops.nn.quantized_linear import QuantizedLinear
from torch_blockops.quantization.experts import is_stacked_experts
from torch_blockops.quantization.hollow import HollowMode, hollow, hollow_copy, hollow_parameter, undisturbed

_TOKENS = 4
_PRODUCTS = torch.ops.aten.mm.default, torch.ops.aten.addmm.default, torch.ops.aten.bmm.default


@dataclass
class Findings:
    # The layers whose `weight` other code reads.
    read: set[torch.nn.Module] = field(default_factory=set)
    # The layers of whose outputs the largest are picked.
    routers: set[torch.nn.Module] = field(default_factory=set)
    # By the identity of each input: that tensor, which keeps the identity its own, and the layers that took it.
    inputs: dict[int, tuple[Tensor, set[torch.nn.Module]]] = field(default_factory=dict)
    every_step_ran: bool = True

    def called(self) -> set[torch.nn.Module]:
        return {layer for _, layers in self.inputs.values() for layer in layers}


def try_layers(model: Any, layers: Collection[torch.nn.Module], trains: bool = True) -> Findings:
    """Run a prompt, a cached step and a training step as if `layers` were quantized. The model is not touched."""
    findings = Findings()
    with undisturbed():
        for step in (_predict, _generate, _train) if trains else (_predict, _generate):
            error = _error_of(step, model, layers, findings)
            if error and findings.read:
                # Those will not be quantized, and may be the cause.
                error = _error_of(step, model, set(layers) - findings.read, findings)
            # A model that needs other inputs than tokens fails without probes too, and the step then tells nothing.
            if error and not _error_of(step, model, (), Findings()):
                raise ValueError(
                    f"blockops.quantize: {type(model).__name__} would not run with its layers quantized "
                    f"({type(error).__name__}: {error}); skip the layer that this error comes from"
                ) from error
            findings.every_step_ran &= error is None
    return findings


def _predict(model: Any, ids: Tensor) -> None:
    inputs = {"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}
    model(input_ids=ids, use_cache=False, **inputs)


def _generate(model: Any, ids: Tensor) -> None:
    if model.can_generate():
        model.generation_config = type(model.generation_config)(decoder_start_token_id=0)
        model.generate(input_ids=ids, max_new_tokens=2)


def _train(model: Any, ids: Tensor) -> None:
    _predict(model.train(), ids)


def _error_of(step: Any, model: Any, layers: Collection[torch.nn.Module], findings: Findings) -> Exception | None:
    mode = _Following(findings)

    def probe(module: torch.nn.Module) -> torch.nn.Module | None:
        if isinstance(module, QuantizedExperts) or (module in layers and is_stacked_experts(module)):
            return _ExpertsProbe(module, findings)
        return _Probe(module, mode) if module in layers or isinstance(module, QuantizedLinear) else None

    try:
        stand_in = hollow_copy(model, probe).eval()
        with mode:
            step(stand_in, torch.arange(_TOKENS)[None] + 3)
    # A model's own code can raise anything.
    except Exception as error:
        return error
    return None


class _Following(HollowMode):
    """Follows each probe's output until a product or a change of width, to see whether it reaches a top-k."""

    def __init__(self, findings: Findings) -> None:
        super().__init__()
        self.findings = findings
        self.sources: dict[int, tuple[Tensor, torch.nn.Module]] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_dispatch__(func, types, args, kwargs)
        followed = next((self.sources[id(each)] for each in args if id(each) in self.sources), None)
        if func in _PRODUCTS:
            return result
        if followed and func is torch.ops.aten.topk.default:
            self.findings.routers.add(followed[1])
        elif followed and isinstance(result, Tensor) and result.shape[-1:] == followed[0].shape[-1:]:
            self.sources[id(result)] = result, followed[1]
        return result


class _Probe(torch.nn.Module):
    """Like a quantized layer, it is no `torch.nn.Linear` and its only parameter is its bias."""

    def __init__(self, layer: Any, mode: _Following) -> None:
        super().__init__()
        self.in_features, self.out_features = layer.in_features, layer.out_features
        self.bias = None if layer.bias is None else hollow_parameter(layer.bias)
        # In a tuple, the layer does not become a child.
        self._stands_for, self._mode = (layer,), mode

    @property
    def weight(self) -> Tensor:
        self._mode.findings.read.update(self._stands_for)
        return hollow((self.out_features, self.in_features), torch.float32)

    def forward(self, x: Tensor) -> Tensor:
        self._mode.findings.inputs.setdefault(id(x), (x, set()))[1].update(self._stands_for)
        y = x.new_full((*x.shape[:-1], self.out_features), 0.01)
        self._mode.sources[id(y)] = y, self._stands_for[0]
        return y


class _ExpertsProbe(torch.nn.Module):
    """Like quantized experts, it has the stock module's plain attributes but not its weights."""

    def __init__(self, experts: torch.nn.Module, findings: Findings) -> None:
        super().__init__()
        self._stands_for, self._findings = (experts,), findings

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._stands_for[0], name)
        if isinstance(value, torch.nn.Parameter):
            self._findings.read.update(self._stands_for)
            return hollow_parameter(value)
        if name not in vars(self._stands_for[0]):
            raise AttributeError(f"quantized experts have no attribute {name!r}")
        return value

    def forward(self, hidden_states: Tensor, top_k_index: Any = None, top_k_weights: Any = None) -> Tensor:
        return torch.full_like(hidden_states, 0.01)
