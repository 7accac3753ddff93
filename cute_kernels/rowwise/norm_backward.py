"""RMSNorm's backward in one pass. A block loops over rows and keeps its share of the weight's gradient in registers."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import cutlass
import torch
from cutlass import Float32, Int32, Int64, cute

from cute_kernels import pool
from cute_kernels.core import occupancy
from cute_kernels.core.control import await_earlier_kernels, repeat
from cute_kernels.core.numbers import afresh
from cute_kernels.core.operands import Role, RowOperands, contiguous, describe, with_dense_rows
from cute_kernels.core.reduce import row_order
from cute_kernels.core.tile import Lane, Tile, ceil_div
from cute_kernels.rowwise import tuning
from cute_kernels.rowwise.producers.norm_gradient import RowGradient, Span, store_weight_sums, zero_weight_sums
from cute_kernels.runtime import device
from cute_kernels.runtime.steps import Steps

# Of x, grad_y, grad_h, grad_x, the weight, and the blocks' sums for the weight.
_ROLES = (*[Role.INPUT_ROWS] * 3, Role.OUTPUT_ROWS, Role.WHOLE, Role.OUTPUT_ROWS)


@dataclass(frozen=True)
class NormBackwardKernel:
    architecture: device.Architecture
    operands: RowOperands
    tile: Tile
    has_offset: bool

    def argument_types(self) -> list[Any]:
        """The last are the number of blocks, eps and the weight's offset."""
        return [*[Int64] * self.operands.argument_count, Int32, Float32, Float32]

    @cute.jit
    def __call__(self, stream: Any, arguments: tuple) -> None:
        self.blockops_norm_backward(arguments).launch(
            grid=[arguments[-3], 1, 1],
            block=[self.tile.block_threads, 1, 1],
            max_number_threads=[occupancy.ROOMY_THREADS, 1, 1],
            min_blocks_per_mp=1,
            stream=stream,
            use_pdl=self.architecture.overlaps_launches,
        )

    @cute.kernel
    def blockops_norm_backward(self, arguments: tuple) -> None:
        self._trace(arguments)

    def _trace(self, arguments: Sequence[Any]) -> None:
        tensors: list[Any] = self.operands.bind(iter(arguments))
        (x, grad_y, grad_h, grad_x, weight, partials), (blocks, eps, offset) = tensors, arguments[-3:]
        tile, block, row_count = self.tile, Int64(cute.arch.block_idx()[0]), self.operands.row_count(arguments)
        first, rows_a_turn = Lane.of_block(tile, block, row_count, 1), blocks * tile.rows
        in_registers, offset = tile.spans == 1, offset if self.has_offset else None
        # With more values a thread, none may wait in registers longer or wider than it must.
        roomy = in_registers and tile.steps <= 2
        # The next row waits in registers if they have room, which gains 5%, and otherwise in L2.
        loads_ahead = roomy and grad_h is None

        def prefetch(lane: Lane, ahead: Any) -> None:
            for rows in (x, grad_y, grad_h):
                if rows is not None and in_registers and self.architecture.overlaps_launches:
                    lane.prefetch(rows, ahead=ahead)

        def load_rows(part: Lane) -> list[list[cute.Tensor]]:
            return [part.load(x), part.load(grad_y)]

        def load(part: Lane) -> tuple[list[Any], Any]:
            if loads_ahead:
                following = part.at_row(cutlass.min(part.row + rows_a_turn, row_count - 1), row_count)
                rows = [list(map(_exchange, *each)) for each in zip(waiting, load_rows(following), strict=True)]
            else:
                prefetch(part, rows_a_turn)
                rows = load_rows(part)
            return [*rows, weight and (weights or part.load(weight))], grad_h and part.load(grad_h)

        def take(turn: Int32) -> None:
            lane = Lane.of_block(tile, block + Int64(turn) * blocks, row_count, 1)
            gradient = RowGradient(lane, x, eps)

            def finish(part: Lane, loaded: tuple[list[Any], Any], _: None) -> None:
                fragments = loaded[0] if roomy else [each and list(map(afresh, each)) for each in loaded[0]]
                span = Span.of(fragments, offset)
                part.store(grad_x, gradient.of_input(span, loaded[1]))
                if partials is not None and in_registers:
                    gradient.add_to_weights(span, sums)
                elif partials is not None:
                    stored = part.at_row(block, block + 1).load(partials)
                    gradient.add_to_weights(span, stored)
                    part.at_row(block, block + 1).store(partials, stored)

            lane.in_two_passes(
                load, lambda loaded: gradient.add(Span.of(loaded[0], offset)), lambda: gradient.close(turn), finish
            )

        prefetch(first, 0)
        await_earlier_kernels(self.architecture)
        waiting = load_rows(first) if loads_ahead else []
        weights, sums = weight and roomy and first.load(weight), zero_weight_sums(first)
        if partials is not None and not in_registers:
            first.each_span(lambda part: part.at_row(block, block + 1).store(partials, sums))
        repeat(Int32(0), Int32(ceil_div(ceil_div(row_count, tile.rows) - block, blocks)), 1, take)
        if partials is not None and in_registers:
            store_weight_sums(first, sums, partials, block)


def _exchange(kept: cute.Tensor, new: cute.Tensor) -> cute.Tensor:
    old = cute.make_fragment_like(kept)
    old.store(kept.load())
    kept.store(new.load())
    return old


@functools.lru_cache(maxsize=1024)
def _plan(geometries: tuple[Any, ...], eps: float, offset: float, device_index: int) -> Steps:
    (dtype, shape, _, _), grad_weight = geometries[0], geometries[5]
    steps, width = Steps(geometries, device_index), shape[-1]
    tile, blocks = tuning.norm_backward(
        math.prod(shape[:-1]), width, row_order(width, dtype, 2), device.multiprocessors(device_index)
    )
    partials = grad_weight and steps.scratch(blocks * width)
    own = [*geometries[:5], grad_weight and contiguous(torch.float32, (blocks, width))]
    operands, arguments = RowOperands.plan(own, _ROLES)
    kernel = NormBackwardKernel(steps.architecture, operands, tile, offset != 0)
    steps.add(kernel, (*range(5), partials), [*arguments, blocks, eps, offset])
    if grad_weight is not None:
        pool.add_column_sums(steps, partials, (1, blocks, width), 5, grad_weight[0])
    return steps


def launch(
    grad_y: torch.Tensor,
    x: torch.Tensor,
    weight: torch.Tensor | None,
    grad_h: torch.Tensor | None,
    eps: float,
    weight_offset: float,
    grad_x: torch.Tensor,
    grad_weight: torch.Tensor | None,
) -> device.Launch | None:
    if x.numel() == 0:
        if grad_weight is not None:
            grad_weight.zero_()
        return None
    given = x, grad_y, grad_h, grad_x, weight, grad_weight
    tensors = [None if tensor is None else with_dense_rows(tensor) for tensor in given]
    return _plan(describe(tensors), eps, weight_offset, x.get_device()).run(tensors)
