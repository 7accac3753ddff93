import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch

from torch_blockops.nn.fp8_training_linear import FP8TrainingLinear
from torch_blockops.ops import checks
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
    layers, reasons = layers_for_training(model, [skip] if isinstance(skip, str) else list(skip))
    if not layers and not any(isinstance(each, FP8TrainingLinear) for each in model.modules()):
        message = f"blockops.fp8_training: {type(model).__name__} has no torch.nn.Linear in it that can run in FP8"
        raise ValueError(". ".join([message, *reason_lines(reasons)]))
    for line in reason_lines(reasons):
        _log.info(line)
    for layer in layers:
        layer.__class__ = FP8TrainingLinear
    return model


@contextmanager
def ending_fp8_training(model: torch.nn.Module) -> Iterator[None]:
    """Make the layers plain again, unless the block raises."""
    layers = [each for each in model.modules() if type(each) is FP8TrainingLinear]
    for layer in layers:
        layer.__class__ = torch.nn.Linear  # type: ignore[assignment]
    try:
        yield
    except BaseException:
        for layer in layers:
            layer.__class__ = FP8TrainingLinear
        raise
