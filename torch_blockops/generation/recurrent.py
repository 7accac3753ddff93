"""Layers with a recurrent state, such as Qwen3.5's linear attention. Their states stay in a stock cache."""

import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor
from transformers import cache_utils

from torch_blockops.generation.workspace import Workspace
from torch_blockops.tracing.graph import leaves, mapped


def is_recurrent(layer: Any) -> bool:
    return type(layer) is getattr(cache_utils, "LinearAttentionLayer", None) and not getattr(
        layer, "record_past", False
    )


def copy_of_layer(layer: Any, convert: Callable[[Tensor], Tensor]) -> Any:
    twin = copy.copy(layer)
    vars(twin).update(mapped(vars(layer), lambda each: convert(each) if isinstance(each, Tensor) else each))
    return twin


def cache_with(source: Any, layers: dict[int, Any]) -> Any:
    """It has only these layers, so that reading any other raises."""
    twin = copy.copy(source)
    twin.layers = [layers.get(index) for index in range(len(source.layers))]
    return twin


def tensors(layer: Any) -> Iterator[Tensor]:
    return (each for each in leaves(vars(layer)) if isinstance(each, Tensor))


def counters(layer: Any) -> list[Tensor]:
    """Some releases of `transformers` count a layer's tokens in a tensor."""
    return [each for each in tensors(layer) if not each.is_floating_point()]


class RecurrentStates:
    """Copies of the prefill's states, at fixed addresses."""

    def __init__(self, source: Any, indices: Mapping[int, bool], workspace: Workspace) -> None:
        """`indices` says of each layer whether its step is one op of ours, which leaves the counters alone."""
        self._uncounted = [source.layers[index] for index, is_fused in indices.items() if is_fused]
        held: list[Tensor] = []

        def hold(tensor: Tensor) -> Tensor:
            held.append(workspace.tensor(("recurrent", len(held)), tensor.shape, tensor.dtype).copy_(tensor))
            return held[-1]

        self._pairs = [(source.layers[index], copy_of_layer(source.layers[index], hold)) for index in indices]
        self.cache = cache_with(source, {index: twin for index, (_, twin) in zip(indices, self._pairs, strict=True)})

    def hand_back(self, count: int) -> None:
        for layer, twin in self._pairs:
            for given, held in zip(tensors(layer), tensors(twin), strict=True):
                given.copy_(held)
        for layer in self._uncounted:
            for counter in counters(layer):
                counter.add_(count)
