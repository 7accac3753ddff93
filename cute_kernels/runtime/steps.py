"""Several kernels, and the scratch memory between them, as one launch that can be replayed."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from cute_kernels.runtime import cache, device


class Steps:
    """Tensors are named by their place: first those of the call, of which some may be None, and then the scratch."""

    def __init__(self, tensors: Sequence[object | None], device_index: int) -> None:
        self.architecture, self.device_index = device.architecture(device_index), device_index
        self._present = [place for place, tensor in enumerate(tensors) if tensor is not None]
        self._given = len(tensors)
        self._scratch_sizes: list[int] = []
        self._steps: list[tuple[Callable[..., None], list[int], Sequence[float]]] = []

    def scratch(self, floats: int) -> int:
        self._present.append(self._given + len(self._scratch_sizes))
        self._scratch_sizes.append(floats)
        return self._present[-1]

    def add(self, program: cache.Program, places: Sequence[int | None], arguments: Sequence[float]) -> None:
        """The program takes the addresses of those tensors that are present, and then `arguments`."""
        indices = [self._present.index(place) for place in places if place in self._present]
        self._steps.append((cache.load(program), indices, arguments))

    def _launch(self, stream: int, addresses: Sequence[int]) -> None:
        for function, indices, arguments in self._steps:
            function(stream, (*map(addresses.__getitem__, indices), *arguments))

    def run(self, tensors: Sequence[Any]) -> device.Launch:
        scratch = [tensors[0].new_empty(size, dtype=torch.float32) for size in self._scratch_sizes]
        return device.run(self._launch, (*tensors, *scratch))._replace(scratch=scratch)
