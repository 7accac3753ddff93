"""Finds out, from one whole run on a few tokens, in which order a model's layers work and what they add to."""

from collections import Counter
from collections.abc import Callable, Collection
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from torch_blockops import _compat
from torch_blockops.calibration.batches import Batch
from torch_blockops.calibration.stages import (
    Holding,
    Progress,
    Stage,
    copied,
    find_blocks,
    first_argument,
    forward_replaced,
    progress_after,
)


@dataclass
class Step:
    """Layers that take the same input."""

    layers: list[Module]
    # The module to whose input the output of the step's one layer is added, if there is one.
    residual: Module | None = None


@dataclass
class Survey:
    model: Module
    device: torch.device
    batch: Batch
    # The blocks that ran, and what the batch was before and after each.
    blocks: list[Module] = field(default_factory=list)
    progress: list[Progress] = field(default_factory=lambda: [Progress()])
    # For each stage, of which there is one more than there are blocks.
    steps: list[list[Step]] = field(default_factory=lambda: [[]])
    # The layers that are in no step, each with the reason.
    left: dict[Module, str] = field(default_factory=dict)

    def stage(self, index: int) -> Stage:
        block = self.blocks[index] if index < len(self.blocks) else None
        return Stage(self.model, self.device, self.blocks[:index], block)

    def check(self, index: int) -> None:
        """Raise unless the block gives on its own what it gave in the whole run."""
        message = (
            f"blockops.quantize: {type(self.model).__name__} cannot be calibrated, since block {index} does not give "
            "the same output when it runs without the others"
        )
        try:
            actual = self.stage(index).advance(self.batch, self.progress[index]).output
        except torch.OutOfMemoryError:
            raise
        # A model's own code can raise anything.
        except Exception as error:
            raise ValueError(f"{message} ({type(error).__name__}: {error})") from error
        came, needed = (
            _first_tensor(each).float().nan_to_num(0, 0, 0) for each in (actual, self.progress[index + 1].output)
        )
        # Stock kernels need not give the same bits twice.
        if (came - needed).norm() > 0.01 * needed.norm():
            raise ValueError(message)


def survey(model: Module, layers: Collection[Module], batch: Batch, device: torch.device, holding: Holding) -> Survey:
    result = Survey(model, device, batch.shortened())
    watcher = _Watcher(result)
    with ExitStack() as stack:
        for block in dict.fromkeys(find_blocks(model, layers)):
            stack.enter_context(forward_replaced(block, partial(watcher.run_block, block, block.forward, holding)))
            for child in block.children():
                stack.enter_context(child.register_forward_pre_hook(watcher.enter_child, with_kwargs=True))
        for layer in layers:
            stack.enter_context(layer.register_forward_hook(watcher.leave_layer, with_kwargs=True))
        result.batch.run(model, device)
    if len(set(result.blocks)) < len(result.blocks):
        raise ValueError(f"blockops.quantize: {type(model).__name__} cannot be calibrated, since it repeats a block")
    for layer in layers:
        if watcher.calls[layer] != 1:
            result.left[layer] = "it runs more than once" if watcher.calls[layer] else NOT_EVERY_TOKEN
    for steps in result.steps:
        for step in steps:
            step.layers = [layer for layer in step.layers if layer not in result.left]
        steps[:] = [step for step in steps if step.layers]
    return result


NOT_EVERY_TOKEN = "it does not take every token"


def takes_every_token(x: Any, batch: Batch) -> bool:
    return isinstance(x, Tensor) and x.shape[:-1].numel() == batch.is_token.numel()


class _Watcher:
    def __init__(self, result: Survey) -> None:
        self.result, self.calls = result, Counter[Module]()
        self._last_input: Tensor | None = None
        # The inputs of the present block's children so far.
        self._inputs: dict[Module, Tensor] = {}
        # What a later one would be if a step's output were added to one of those.
        self._sums: list[tuple[Step, Module, Tensor]] = []

    def run_block(
        self, block: Module, forward: Callable[..., Any], holding: Holding, /, *args: Any, **kwargs: Any
    ) -> Any:
        with holding(block):
            output = forward(*args, **kwargs)
        self._find_among_sums(_first_tensor(output))
        self._inputs, self._sums, self._last_input = {}, [], None
        self.result.blocks.append(block)
        self.result.progress.append(progress_after(copied(output), kwargs))
        self.result.steps.append([])
        return output

    def enter_child(self, child: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if isinstance(x := first_argument(args, kwargs), Tensor):
            self._find_among_sums(x)
            self._inputs.setdefault(child, x.clone())

    def leave_layer(self, layer: Module, args: tuple[Any, ...], kwargs: dict[str, Any], y: Tensor) -> None:
        self.calls[layer] += 1
        steps, x = self.result.steps[-1], first_argument(args, kwargs)
        if not takes_every_token(x, self.result.batch):
            self.result.left[layer] = NOT_EVERY_TOKEN
        elif x is self._last_input and isinstance(layer, torch.nn.Linear):
            steps[-1].layers.append(layer)
            steps[-1].residual = None
        else:
            steps.append(Step([layer]))
            if isinstance(layer, torch.nn.Linear):
                self._last_input = x
                alike = {child: each for child, each in self._inputs.items() if child is not layer}
                self._sums += [
                    (steps[-1], child, total)
                    for child, each in alike.items()
                    if (each.shape, each.device) == (y.shape, y.device) and not torch.equal(total := each + y, each)
                ]
            else:
                self._last_input = None

    def _find_among_sums(self, x: Tensor) -> None:
        for step, child, total in self._sums:
            if len(step.layers) == 1 and x.device == total.device and torch.equal(x, total):
                step.residual = child


def _first_tensor(output: Any) -> Tensor:
    return next(each for each in _compat.tree_leaves(output) if isinstance(each, Tensor))
