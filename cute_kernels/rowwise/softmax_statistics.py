"""Each row's maximum, and its sum of `exp(x - maximum)`, from one read of the row."""

import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from cutlass import Float32, Int32, Int64, cute

from cute_kernels.core import ptx
from cute_kernels.core.control import await_earlier_kernels, select, when
from cute_kernels.core.numbers import exp, fragment_of, pairwise, widen
from cute_kernels.core.operands import VECTOR_BYTES, Role, RowOperands, describe, with_dense_rows
from cute_kernels.core.reduce import across_threads
from cute_kernels.core.tile import Lane, Tile, store_vector
from cute_kernels.rowwise.tuning import softmax_tile
from cute_kernels.runtime import cache, device

# Unlike minus infinity, it leaves no NaN where a thread has seen only masked values.
_LOWEST = torch.finfo(torch.float32).min


@dataclass(frozen=True)
class StatisticsKernel:
    architecture: device.Architecture
    operands: RowOperands
    tile: Tile

    def argument_types(self) -> list[Any]:
        return [Int64] * self.operands.argument_count

    @cute.jit
    def __call__(self, stream: Any, arguments: tuple) -> None:
        self.blockops_softmax_statistics(arguments).launch(
            grid=[Int32(self.operands.row_count(arguments)), 1, 1],
            block=[self.tile.block_threads, 1, 1],
            stream=stream,
            use_pdl=self.architecture.overlaps_launches,
        )

    @cute.kernel
    def blockops_softmax_statistics(self, arguments: tuple) -> None:
        self._trace(arguments)

    def _trace(self, arguments: Sequence[Any]) -> None:
        tensors: list[Any] = self.operands.bind(iter(arguments))
        tile, (x, *outputs) = self.tile, tensors
        lane = Lane.of_block(tile, cute.arch.block_idx()[0], self.operands.row_count(arguments), 1)
        own = fragment_of([Float32(_LOWEST), Float32(0.0)], Float32)

        def take(part: Lane) -> None:
            values = [
                select(part.within_row(step, index if tile.width % tile.chunk else 0), value, -math.inf)
                for step, fragment in enumerate(part.load(x))
                for index, value in enumerate(widen(fragment))
            ]
            maximum = ptx.larger(own[0], pairwise(ptx.larger, values))
            terms = pairwise(operator.add, [exp(value - maximum) for value in values])
            own[1] = ptx.fma(own[1], exp(own[0] - maximum), terms)
            own[0] = maximum

        def write() -> None:
            for output, result in zip(outputs, (maximum, total), strict=True):
                store_vector(fragment_of([result], Float32), output.address + lane.row * 4)

        await_earlier_kernels(self.architecture)
        lane.each_span(take)
        maximum = across_threads(ptx.larger, own[0], tile.threads)
        total = across_threads(operator.add, own[1] * exp(own[0] - maximum), tile.threads)
        when(lane.thread == 0, write)


@functools.lru_cache(maxsize=1024)
def _plan(geometries: tuple[Any, ...], device_index: int) -> tuple[Any, list[int]]:
    dtype, shape, _, _ = geometries[0]
    operands, arguments = RowOperands.plan(geometries, (Role.INPUT_ROWS, Role.WHOLE, Role.WHOLE))
    tile = softmax_tile(shape[-1], VECTOR_BYTES // dtype.itemsize)
    return cache.load(StatisticsKernel(device.architecture(device_index), operands, tile)), arguments


def launch(x: torch.Tensor, maxima: torch.Tensor, sums: torch.Tensor) -> device.Launch | None:
    if x.numel() == 0:
        return None
    tensors = with_dense_rows(x), maxima, sums
    function, arguments = _plan(describe(tensors), x.get_device())
    return device.run(function, tensors, *arguments)
