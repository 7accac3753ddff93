"""Keeps codes out of saved adapters. A 16-bit base would take FP8 ones for its weight, without their scales."""

import warnings
from collections.abc import Callable
from typing import Any

from torch_blockops.nn.quantized_linear import QuantizedLinear


def name_to_save(stock: Callable[..., str | None], model: Any, layer: Any, *args: Any, **kwargs: Any) -> str | None:
    """That of an embedding or a head which `save_embedding_layers` adds to the adapter."""
    if not isinstance(getattr(layer, "base_layer", layer), QuantizedLinear):
        return stock(model, layer, *args, **kwargs)
    warnings.warn("blockops: the head is quantized, so the adapter is saved without a copy of it", stacklevel=2)
    return None
