"""Finds out how a `transformers` model uses its linear layers, by running a hollow copy with probes in their places."""

import copy
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from torch_blockops.nn.quantized_linear import QuantizedLinear
from torch_blockops.quantization import _compat
from torch_blockops.quantization.hollow import HollowMode, hollow

_TOKENS = 4


@dataclass
class Findings:
    # The layers whose `weight` other code reads.
    read: set[torch.nn.Module] = field(default_factory=set)
    # The layers of whose outputs the largest are picked.
    routers: set[torch.nn.Module] = field(default_factory=set)
    # By the identity of each input: that tensor, which keeps the identity its own, and the layers that took it.
    inputs: dict[int, tuple[Tensor, set[torch.nn.Module]]] = field(default_factory=dict)


def try_layers(model: Any, layers: Collection[torch.nn.Module]) -> Findings:
    """Run a prompt, a cached step and a training step as if `layers` were quantized. The model is not touched."""
    findings = Findings()
    with _undisturbed():
        for step in (_predict, _generate, _train):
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
    return findings


def _predict(model: Any, ids: Tensor) -> None:
    model(input_ids=ids, **{"decoder_input_ids": ids} if model.config.is_encoder_decoder else {})


def _generate(model: Any, ids: Tensor) -> None:
    if model.can_generate():
        model.generation_config = type(model.generation_config)(decoder_start_token_id=0)
        model.generate(input_ids=ids, max_new_tokens=2)


def _train(model: Any, ids: Tensor) -> None:
    _predict(model.train(), ids)


def _error_of(step: Any, model: Any, layers: Collection[torch.nn.Module], findings: Findings) -> Exception | None:
    mode = _Following(findings)
    try:
        stand_in = _hollow_copy(model, layers, mode, {}).eval()
        with mode:
            step(stand_in, torch.arange(_TOKENS)[None] + 3)
    # A model's own code can raise anything.
    except Exception as error:
        return error
    return None


class _Following(HollowMode):
    """Follows each probe's output for as long as it keeps its width, to see whether it reaches a top-k."""

    def __init__(self, findings: Findings) -> None:
        super().__init__()
        self.findings = findings
        self.sources: dict[int, tuple[Tensor, torch.nn.Module]] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_dispatch__(func, types, args, kwargs)
        followed = next((self.sources[id(each)] for each in args if id(each) in self.sources), None)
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
        self.bias = None if layer.bias is None else _hollow_parameter(layer.bias)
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


def _hollow_like(tensor: Tensor) -> Tensor:
    return hollow(tensor.shape, torch.float32 if tensor.is_floating_point() else tensor.dtype)


def _hollow_parameter(tensor: Tensor) -> torch.nn.Parameter:
    return torch.nn.Parameter(_hollow_like(tensor), requires_grad=False)


def _hollow_copy(module: Any, layers: Collection[torch.nn.Module], mode: _Following, copies: dict[int, Any]) -> Any:
    if module in layers or isinstance(module, QuantizedLinear):
        return _Probe(module, mode)
    result = _compat.bare_copy(module)
    makers = _hollow_parameter, _hollow_like, lambda child: _hollow_copy(child, layers, mode, copies)
    for own, theirs, make in zip(_compat.members(result), _compat.members(module), makers, strict=True):
        own.update({name: None if each is None else make(each) for name, each in theirs.items()})
    for name, value in vars(module).items():
        # What a model keeps between calls must not reach the original.
        if isinstance(value, Tensor):
            vars(result)[name] = _hollow_like(value)
        elif type(value) in (list, dict, set) and vars(result).get(name) is value:
            vars(result)[name] = value.copy()
    if hasattr(vars(module).get("config"), "model_type"):
        result.config = copy.deepcopy(module.config, copies)
        _compat.use_plain_implementations(result.config)
    return result


@contextmanager
def _undisturbed() -> Iterator[None]:
    """The trial leaves the random state alone, prints nothing, and is the same in whatever modes it is started."""
    from transformers.utils import logging

    verbosity = logging.get_verbosity()
    logging.set_verbosity(logging.CRITICAL)
    try:
        with (
            warnings.catch_warnings(),
            torch.random.fork_rng(devices=[]),
            torch.inference_mode(False),
            torch.no_grad(),
            torch.autocast("cpu", enabled=False),
            torch.device("cpu"),
            torch.compiler.set_stance("force_eager"),
        ):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.set_verbosity(verbosity)
