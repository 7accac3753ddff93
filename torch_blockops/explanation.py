import inspect
from collections.abc import Callable
from typing import Any

import torch

from torch_blockops.models.survey import summary, survey


def explain(model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> dict[str, int]:
    """Say what `patch` does with a model or, given inputs, what the `"blockops"` backend does with that call.

    Without inputs, each key says what replaces the modules of one class, or why they are left, and its value counts
    them. The model need not be patched, and does not change.

    With inputs, it counts each of our ops that `model(*args, **kwargs)` runs under the backend. That includes the ops
    that the model calls by itself, and not the backward pass. The model is traced and run once, without Inductor.
    """
    if isinstance(model, torch.nn.Module) and not (args or kwargs) and inspect.signature(model.forward).parameters:
        return summary(survey(model))
    from torch_blockops.compiler.census import count_ops

    return count_ops(model, args, kwargs)
