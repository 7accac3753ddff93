"""Pools runs of neighbouring values, of any length and alignment. Sizes come at run time."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import cutlass
import torch
from cutlass import Float32, Int32, Int64, Uint32, cute

from cute_kernels.core import ptx
from cute_kernels.core.control import await_earlier_kernels, repeat, select, when
from cute_kernels.core.numbers import ELEMENT_TYPES, fragment_of, narrow, widen
from cute_kernels.core.operands import VECTOR_BYTES, RowOperands, Rows
from cute_kernels.core.reduce import across_threads
from cute_kernels.core.tile import ceil_div, load_vector, store_vector
from cute_kernels.pool.statistic import Statistic
from cute_kernels.pool.tuning import RunTile
from cute_kernels.runtime.device import Architecture


@dataclass(frozen=True)
class RunKernel:
    """Writes `[runs, parts]`."""

    architecture: Architecture
    statistic: Statistic
    operands: RowOperands
    output_dtype: torch.dtype
    tile: RunTile
    # Whether every run starts and ends on a vector's edge.
    aligned: bool

    def argument_types(self) -> list[Any]:
        """The output's address, the operand's arguments, a run's length and parts, a part's vectors, a map's size."""
        return [*[Int64] * (self.operands.argument_count + 4), Float32]

    @cute.jit
    def __call__(self, stream: Any, arguments: tuple) -> None:
        blocks = ceil_div(self.operands.row_count(arguments[1:]), self.tile.runs) * arguments[-3]
        self.blockops_pool_runs(arguments).launch(
            grid=[Int32(blocks), 1, 1],
            block=[self.tile.threads * self.tile.runs, 1, 1],
            min_blocks_per_mp=1,  # Otherwise the assembler saves registers by issuing half the loads late.
            stream=stream,
            use_pdl=self.architecture.overlaps_launches,
        )

    @cute.kernel
    def blockops_pool_runs(self, arguments: tuple) -> None:
        self._trace(arguments[0], arguments[1:])

    def _trace(self, output: Int64, arguments: Sequence[Any]) -> None:
        tile, statistic, remaining = self.tile, self.statistic, iter(arguments)
        (x,), (length, parts, part_vectors, count) = self.operands.bind(remaining), remaining
        assert x is not None
        block, in_block = Uint32(cute.arch.block_idx()[0]), cute.arch.thread_idx()[0]
        thread, part = in_block % tile.threads, Int64(block % Uint32(parts))
        run = Int64(block // Uint32(parts)) * tile.runs + in_block // tile.threads
        exists = run < self.operands.row_count(arguments)
        length, start = select(exists, length, 0), x.pointer(run).toint()

        item_bytes = x.operand.dtype.itemsize
        vector = VECTOR_BYTES // item_bytes
        head = 0 if self.aligned else cutlass.min((-start & (VECTOR_BYTES - 1)) // item_bytes, length)
        vectors = (length - head) // vector
        own_vectors = Int32(cutlass.min(vectors - part * part_vectors, part_vectors))
        own_start = start + head * item_bytes + part * part_vectors * VECTOR_BYTES
        total = fragment_of([Float32(statistic.identity)], Float32)

        def take(first: Int32) -> None:
            indices = [first + thread + step * tile.threads for step in range(tile.steps)]
            fragments = [
                load_vector(x.dtype, own_start + Int64(i) * VECTOR_BYTES, vector, i < own_vectors, statistic.identity)
                for i in indices
            ]
            total[0] = statistic.combine(total[0], statistic.of([v for each in fragments for v in widen(each)]))

        if self.architecture.overlaps_launches and tile.prefetches:
            when((thread == 0) & (own_vectors > 0), lambda: ptx.prefetch_to_l2(own_start, own_vectors * VECTOR_BYTES))
        await_earlier_kernels(self.architecture)
        ends = [] if self.aligned else self._ends(x, start, select(part == 0, length, 0), head, vectors * vector)
        repeat(Int32(0), Int32(part_vectors), tile.threads * tile.steps, take)
        result = statistic.combine(total[0], statistic.of([widen(end)[0] for end in ends])) if ends else total[0]
        result = across_threads(statistic.combine, result, tile.threads, tile.runs)

        def write() -> None:
            fragment = narrow([statistic.finish(result, count)], ELEMENT_TYPES[self.output_dtype])
            store_vector(fragment, output + (run * parts + part) * self.output_dtype.itemsize)

        when(exists & (thread == 0), write)

    def _ends(self, x: Rows, start: Int64, length: Int64, head: Int64, middle: Int64) -> list[cute.Tensor]:
        """Load this thread's share of the values before and after the whole vectors."""
        item_bytes, threads, ends = x.operand.dtype.itemsize, self.tile.threads, []
        for first in range(0, 2 * (VECTOR_BYTES // item_bytes - 1), threads):
            place = Int64(first + cute.arch.thread_idx()[0] % threads)
            index = select(place < head, place, place + middle)
            ends.append(load_vector(x.dtype, start + index * item_bytes, 1, index < length, self.statistic.identity))
        return ends
