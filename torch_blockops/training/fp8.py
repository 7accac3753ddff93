import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch

from torch_blockops.nn.fp8_training_linear import FP8TrainingLinear
from torch_blockops.ops import checks
from torch_blockops.quantization._compat import placement_hook
from torch_blockops.quantization.layer_choice import layers_for_training
from torch_blockops.quantization.report import reason_lines

Model = TypeVar("Model", bound=torch.nn.Module)

_log = logging.getLogger("torch_blockops.fp8_training")


def fp8_training(model: Model, *, skip: Iterable[str] = ()) -> Model:
    """Run all three products of the linear layers in a model's decoder in blockwise FP8, and return the model.

    The layers keep their weights, so optimizers and the state dict do not change. They save only an FP8 copy of their
    input for the backward pass. It leaves the head, routers, adapters, experts, what `transformers` keeps in fp32, and
    layers with a size that is not a multiple of 16.

    Args:
        skip: more to leave, each by a part of its dotted name, such as `"down_proj"` or `"layers.0"`.
    """
    checks.module("fp8_training", model)
    with ending_fp8_training(model):
        layers, reasons = layers_for_training(model, [skip] if isinstance(skip, str) else list(skip))
        if not layers:
            message = f"blockops.fp8_training: {type(model).__name__} has no torch.nn.Linear in it that can run in FP8"
            raise ValueError(". ".join([message, *reason_lines(reasons)]))
    for line in reason_lines(reasons):
        _log.info(line)
    _set_class(layers, FP8TrainingLinear)
    FP8TrainingLinear.any_exists = True
    return model


def _set_class(layers: Iterable[Any], cls: type[torch.nn.Linear]) -> None:
    for layer in layers:
        # Accelerate's hook calls the `forward` that it found.
        if placement_hook(layer):
            layer._old_forward = cls.forward.__get__(layer)
        layer.__class__ = cls


@contextmanager
def ending_fp8_training(model: torch.nn.Module) -> Iterator[None]:
    """Make the layers plain again, unless the block raises."""
    layers = [each for each in model.modules() if type(each) is FP8TrainingLinear]
    _set_class(layers, torch.nn.Linear)
    try:
        yield
    except BaseException:
        _set_class(layers, FP8TrainingLinear)
        raise
