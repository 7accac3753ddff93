"""The random numbers of sampling, drawn as `torch.multinomial` draws them, so that a seed gives the stock tokens."""

import collections

import torch
from torch import Tensor

from torch_blockops.generation.cuda import EXCLUSIVE

_MOST_UNDONE = 8


class Noise:
    """It is drawn outside the graph: that is one launch, where a graph that draws needs two more to be seeded."""

    def __init__(self, values: Tensor) -> None:
        self.values = values
        on_gpu = values.device.type == "cuda"
        self._generator = torch.cuda.default_generators[values.device.index] if on_gpu else torch.default_generator
        self._states: collections.deque[tuple[Tensor, Tensor]] = collections.deque(maxlen=_MOST_UNDONE)

    def draw(self) -> None:
        with EXCLUSIVE:
            before = self._generator.get_state()
            self.values.exponential_()
            self._states.append((before, self._generator.get_state()))

    def undo(self, draws: int) -> None:
        """Give back the last draws, unless someone has drawn since: they would get the same numbers again."""
        with EXCLUSIVE:
            for _ in range(draws):
                before, after = self._states.pop()
                if not torch.equal(self._generator.get_state(), after):
                    return
                self._generator.set_state(before)
