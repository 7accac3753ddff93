"""Takes the batches through the original model and the quantized one side by side, and fits each layer on the way."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn import Linear, Module

from torch_blockops.calibration.batches import Batch, joined_batches
from torch_blockops.calibration.experts import Routed, fit_experts
from torch_blockops.calibration.fit import Fit
from torch_blockops.calibration.placement import blocks_on_demand, working_device
from torch_blockops.calibration.stages import Holding, Progress, Stage, parameters_replaced
from torch_blockops.calibration.survey import NOT_EVERY_TOKEN, Step, survey, takes_every_token
from torch_blockops.nn.quantized_linear import QuantizedLinear
from torch_blockops.quantization.layer_quantizer import LayerQuantizer

# A run costs the host a fixed time, which a GPU hides only behind this many tokens.
_GPU_POSITIONS = 8192


def calibrate(
    model: Module,
    modules: Mapping[str, Module],
    batches: list[Batch],
    quantizer: LayerQuantizer,
    keep: Callable[[str, QuantizedLinear], None],
    device: torch.device,
    holding: Holding | None = None,
) -> dict[str, str]:
    """Give `keep` the quantized form of each layer, and of each matrix of experts. The model is left as it was.

    Return those that had to be rounded plainly, each with the reason.
    """
    names = {module: name for name, module in reversed(list(modules.items()))}
    if holding is not None or (working := working_device(model, batches)) is None:
        return _calibrate(model, names, batches, quantizer, keep, device, holding or nullcontext)
    with blocks_on_demand(model, names, working) as holding:
        return _calibrate(
            model, names, batches, quantizer, lambda name, layer: keep(name, layer.to(device)), working, holding
        )


def _calibrate(
    model: Module,
    names: dict[Module, str],
    batches: list[Batch],
    quantizer: LayerQuantizer,
    keep: Callable[[str, QuantizedLinear], None],
    device: torch.device,
    holding: Holding,
) -> dict[str, str]:
    if device.type != "cpu":
        batches = joined_batches(batches, _GPU_POSITIONS)
    with _evaluating(model, device):
        found = survey(model, names, batches[0], device, holding)
        run = _Run(names, batches, quantizer, keep)
        # What follows the last of the layers need not run.
        count = max((index + 1 for index, steps in enumerate(found.steps) if steps), default=0)
        stage_of = {module: index for index, block in enumerate(found.blocks) for module in block.modules()}
        for module, reason in found.left.items():
            if module not in stage_of:
                run.round_plainly(module, reason)
        for index in _with_progress(range(max(count, len(found.blocks)))):
            stage = found.stage(index)
            with nullcontext() if stage.block is None else holding(stage.block):
                if stage.block is not None:
                    found.check(index)
                for module, reason in found.left.items():
                    if stage_of.get(module) == index:
                        run.round_plainly(module, reason)
                for step in found.steps[index]:
                    run.fit(stage, step)
                if index + 1 < count:
                    run.advance(stage)
                run.forget(stage)
    return run.plain


class _Run:
    def __init__(
        self,
        names: dict[Module, str],
        batches: list[Batch],
        quantizer: LayerQuantizer,
        keep: Callable[[str, QuantizedLinear], None],
    ) -> None:
        self._names, self._batches, self._quantizer, self._keep = names, batches, quantizer, keep
        self._original, self._quantized = [Progress()] * len(batches), [Progress()] * len(batches)
        # The decoded parameters that make the quantized model of the original.
        self._decoded: dict[Module, dict[str, Tensor]] = {}
        self.plain: dict[str, str] = {}

    def fit(self, stage: Stage, step: Step) -> None:
        if not isinstance(step.layers[0], Linear):
            return self._fit_experts(step.layers[0], self._routed(stage, step.layers[0]))
        layers: dict[str, Any] = {self._names[layer]: layer for layer in step.layers}
        fit = Fit(layers, self._quantizer)
        watched = [*filter(None, [step.residual]), step.layers[0]]
        for batch, original, quantized in self._arguments(stage, watched):
            if not (original and quantized and all(takes_every_token(each[0], batch) for each in original + quantized)):
                obstacle: str | None = NOT_EVERY_TOKEN
                break
            theirs, ours = ([batch.tokens_of(each[0]) for each in calls] for calls in (original, quantized))
            fit.add(theirs[-1], ours[-1], theirs[0].float() - ours[0] if step.residual else None)
        else:
            obstacle = fit.obstacle()
        if obstacle:
            for layer in step.layers:
                self.round_plainly(layer, obstacle)
        else:
            for name, layer in fit.solved().items():
                self._take(layers[name], layer)

    def round_plainly(self, module: Any, reason: str) -> None:
        if not isinstance(module, Linear):
            return self._fit_experts(module, reason)
        self.plain[name := self._names[module]] = reason
        self._take(module, self._quantizer.quantized(name, module))

    def advance(self, stage: Stage) -> None:
        for index, batch in enumerate(self._batches):
            self._original[index] = stage.advance(batch, self._original[index])
            with self._as_quantized():
                self._quantized[index] = stage.advance(batch, self._quantized[index])

    def forget(self, stage: Stage) -> None:
        for module in () if stage.block is None else stage.block.modules():
            self._decoded.pop(module, None)

    def _routed(self, stage: Stage, experts: Module) -> Routed | str:
        parts = []
        for batch, original, quantized in self._arguments(stage, [experts]):
            tensors = [original[0][0], *quantized[0]] if original and quantized else []
            if len(tensors) != 4 or not all(takes_every_token(each, batch) for each in tensors):
                return NOT_EVERY_TOKEN
            parts.append([batch.tokens_of(each) for each in tensors])
        return Routed(*map(torch.cat, zip(*parts, strict=True)))

    def _fit_experts(self, experts: Module, routed: Routed | str) -> None:
        self._decoded[experts], plain = fit_experts(self._names[experts], experts, routed, self._quantizer, self._keep)
        self.plain |= plain

    def _take(self, linear: Linear, layer: QuantizedLinear) -> None:
        self._decoded[linear] = {"weight": layer._decoded_weight(linear.weight.dtype)}
        self._keep(self._names[linear], layer)

    def _arguments(self, stage: Stage, modules: list[Module]) -> Iterator[tuple[Batch, Any, Any]]:
        for batch, original, quantized in zip(self._batches, self._original, self._quantized, strict=True):
            with self._as_quantized():
                ours = stage.arguments(batch, quantized, modules)
            yield batch, stage.arguments(batch, original, modules), ours

    def _as_quantized(self) -> Any:
        return parameters_replaced((module, *each) for module, own in self._decoded.items() for each in own.items())


@contextmanager
def _evaluating(model: Module, device: torch.device) -> Iterator[None]:
    with ExitStack() as stack:
        for module in model.modules():
            stack.callback(setattr, module, "training", module.training)
            module.training = False
        stack.enter_context(torch.no_grad())
        stack.enter_context(torch.autocast(device.type, enabled=False))
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        yield


def _with_progress(stages: range) -> Iterator[int]:
    """A bar with the time left, on a terminal. `tqdm` comes with `transformers`, which `quantize` does not need."""
    try:
        from tqdm import tqdm
    except ImportError:
        yield from stages
    else:
        with tqdm(stages, desc="Calibrating", unit="block", leave=False, disable=None) as bar:
            yield from bar
