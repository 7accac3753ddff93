"""NVFP4's global scale: blocks find their largest finite magnitude, then one block combines them."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import cutlass
import torch
from cutlass import Float32, Int32, Int64, cute

from cute_kernels.core import ptx
from cute_kernels.core.control import await_earlier_kernels, repeat, when
from cute_kernels.core.numbers import fragment_of, magnitude, widen
from cute_kernels.core.operands import VECTOR_BYTES, Role, RowOperands, describe, global_pointer, with_dense_rows
from cute_kernels.core.reduce import across_threads
from cute_kernels.core.tile import Lane, Tile, ceil_div
from cute_kernels.formats import nvfp4
from cute_kernels.rowwise import tuning
from cute_kernels.runtime import cache, device

_MOST_BLOCKS = 2048
_COMBINING_THREADS = 512


def _floats(address: Int64, count: int) -> cute.Tensor:
    return cute.make_tensor(global_pointer(Float32, address, 4), cute.make_layout(count))


def _write_largest(largest: Float32, threads: int, write: Callable[[Float32], None]) -> None:
    largest = across_threads(ptx.larger, largest, threads)
    when(cute.arch.thread_idx()[0] == 0, lambda: write(largest))


@dataclass(frozen=True)
class GlobalScaleKernel:
    architecture: device.Architecture
    operands: RowOperands
    tile: Tile

    def argument_types(self) -> list[Any]:
        """The addresses of the scale and of the blocks' results, and then the operand's."""
        return [Int64] * (self.operands.argument_count + 2)

    @cute.jit
    def __call__(self, stream: Any, arguments: tuple) -> None:
        tiles = ceil_div(self.operands.row_count(arguments[2:]), self.tile.rows) * self.tile.spans
        blocks = Int32(cutlass.min(tiles, _MOST_BLOCKS))
        overlap = self.architecture.overlaps_launches
        self.blockops_largest_by_block(arguments, tiles).launch(
            grid=[blocks, 1, 1], block=[self.tile.block_threads, 1, 1], stream=stream, use_pdl=overlap
        )
        self.blockops_global_scale(arguments[1], blocks, arguments[0]).launch(
            grid=[1, 1, 1], block=[_COMBINING_THREADS, 1, 1], stream=stream, use_pdl=overlap
        )

    @cute.kernel
    def blockops_largest_by_block(self, arguments: tuple, tiles: Int64) -> None:
        self._trace_blocks(_floats(arguments[1], _MOST_BLOCKS), arguments[2:], tiles)

    @cute.kernel
    def blockops_global_scale(self, partials: Int64, count: Int32, scale: Int64) -> None:
        self._trace_combination(_floats(partials, _MOST_BLOCKS), count, _floats(scale, 1))

    def _trace_blocks(self, partials: cute.Tensor, arguments: Sequence[Int64], tiles: Int64) -> None:
        (x,) = self.operands.bind(iter(arguments))
        assert x is not None
        row_count, block = self.operands.row_count(arguments), cute.arch.block_idx()[0]
        largest = fragment_of([Float32(0.0)], Float32)

        def take(index: Int64) -> None:
            for fragment in Lane.of_block(self.tile, index, row_count, self.tile.spans).load(x):
                for value in widen(fragment):
                    # This turns an infinity into NaN, which the maximum ignores.
                    largest[0] = ptx.larger(largest[0], magnitude(ptx.fma(value, 0.0, value)))

        await_earlier_kernels(self.architecture)
        repeat(Int64(block), tiles, _MOST_BLOCKS, take)
        _write_largest(largest[0], self.tile.block_threads, functools.partial(partials.__setitem__, block))

    def _trace_combination(self, partials: cute.Tensor, count: Int32, scale: cute.Tensor) -> None:
        await_earlier_kernels(self.architecture)
        thread = cute.arch.thread_idx()[0]
        values = [
            partials[cutlass.min(start + thread, count - 1)] for start in range(0, _MOST_BLOCKS, _COMBINING_THREADS)
        ]
        largest = functools.reduce(ptx.larger, values)
        _write_largest(largest, _COMBINING_THREADS, lambda value: scale.__setitem__(0, nvfp4.global_scale_of(value)))


@functools.lru_cache(maxsize=1024)
def _plan(geometry: Any, device_index: int) -> tuple[Callable[..., None], list[int]]:
    dtype, shape = geometry[:2]
    tile = tuning.elementwise_tile(shape[-1] if shape else 1, VECTOR_BYTES // dtype.itemsize, 4, block_threads=256)
    operands, arguments = RowOperands.plan([geometry], [Role.INPUT_ROWS])
    return cache.load(GlobalScaleKernel(device.architecture(device_index), operands, tile)), arguments


def launch(x: torch.Tensor, scale: torch.Tensor) -> device.Launch | None:
    if x.numel() == 0:
        scale.fill_(1.0)
        return None
    x, partials = with_dense_rows(x), scale.new_empty(_MOST_BLOCKS)
    function, arguments = _plan(*describe([x]), x.get_device())
    return device.run(function, (scale, partials, x), *arguments)._replace(scratch=(partials,))
