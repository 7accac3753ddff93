"""What a traced step is given for the cache, and for the inputs that it cannot know."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from torch_blockops.generation import launches
from torch_blockops.tracing.graph import Untraceable
from torch_blockops.tracing.symbols import StandIn

if TYPE_CHECKING:
    from torch_blockops.generation.step_tracer import StepTracer


class Unknown(StandIn):
    """An input of which the loop has no value for a step. It may only be passed along."""

    __slots__ = ("name_",)
    name_: str

    def __init__(self, name: str) -> None:
        self._fill(name)

    def __getattr__(self, name: str) -> Any:
        raise Untraceable(f"{self.name_} is given")


class OtherUse(Untraceable):
    """Of the cache. A layer with a recurrent state may then still be called whole."""


@dataclass(eq=False)
class Appended:
    """Stands for all the keys or all the values of a layer, whose number the trace does not know."""

    index: int
    new: Any

    def to(self, device: Any) -> "Appended":
        if self.new.to(device).node_ is not self.new.node_:
            raise Untraceable("it converts the cached keys or values")
        return self

    def __getattr__(self, name: str) -> Any:
        raise Untraceable("it works on the cached keys or values by itself")


class CacheStandIn(StandIn):
    __slots__ = ("tracer_",)
    tracer_: "StepTracer"

    def __init__(self, tracer: "StepTracer") -> None:
        self._fill(tracer)

    def update(self, k: Any, v: Any, layer_idx: int, *_: Any, **__: Any) -> tuple[Appended, Appended]:
        if layer_idx in self.tracer_.appended:
            raise Untraceable("two layers write to one layer of the cache")
        pair = self.tracer_.appended[layer_idx] = Appended(layer_idx, k), Appended(layer_idx, v)
        return pair

    def get_seq_length(self, layer_idx: int = 0) -> Any:
        tracer = self.tracer_
        return tracer.launch(launches.length_so_far, (int(layer_idx in tracer.appended),), {}, (), torch.int64)

    def __getattr__(self, name: str) -> Any:
        raise OtherUse(f"it uses the cache's {name}")
