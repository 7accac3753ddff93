from collections.abc import Callable
from typing import Any


def explain(model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> dict[str, int]:
    """Return how many of each of our ops `model(*args, **kwargs)` runs under `backend="blockops"`, by the op's name.

    That includes the ops which the model calls by itself, and leaves out the backward pass. The model is traced and
    run once, without Inductor.
    """
    from torch_blockops.compiler.census import count_ops

    return count_ops(model, args, kwargs)
