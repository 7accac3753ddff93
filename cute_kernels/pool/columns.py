"""Pools maps that are the columns of matrices, as channels-last ones are."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from cutlass import Float32, Int64, cute

from cute_kernels.core.columns import Matrices
from cute_kernels.core.control import await_earlier_kernels, when
from cute_kernels.core.numbers import elements, fragment_of, narrow, widen
from cute_kernels.pool.statistic import Statistic
from cute_kernels.runtime.device import Architecture


@dataclass(frozen=True)
class ColumnKernel:
    """Writes a row for each part of each matrix."""

    architecture: Architecture
    statistic: Statistic
    matrices: Matrices
    # Bound by latency, so that it pays to prefetch and to spend registers.
    few: bool

    def argument_types(self) -> list[Any]:
        """The last is a map's size."""
        return [*[Int64] * self.matrices.argument_count, Float32]

    @cute.jit
    def __call__(self, stream: Any, arguments: tuple) -> None:
        self.blockops_pool_columns(arguments).launch(
            grid=[self.matrices.blocks(arguments), 1, 1],
            block=[self.matrices.tile.block_threads, 1, 1],
            min_blocks_per_mp=int(self.few),
            stream=stream,
            use_pdl=self.architecture.overlaps_launches,
        )

    @cute.kernel
    def blockops_pool_columns(self, arguments: tuple) -> None:
        self._trace(arguments)

    def _trace(self, arguments: Sequence[Any]) -> None:
        statistic, (lane, (x, y)) = self.statistic, self.matrices.bind(arguments)
        totals = fragment_of([Float32(statistic.identity)] * lane.tile.vector, Float32)

        def take(first_row: Int64) -> None:
            fragments = lane.load(x, first_row, statistic.identity)
            for index, column in enumerate(zip(*map(widen, fragments), strict=True)):
                totals[index] = statistic.combine(totals[index], statistic.of(column))

        def write() -> None:
            finished = [statistic.finish(result, arguments[-1]) for result in results]
            lane.store_row(y, lane.part, narrow(finished, y.rows.dtype))

        if self.architecture.overlaps_launches and self.few and not statistic.reads_partials:
            lane.prefetch(x)
        await_earlier_kernels(self.architecture)
        lane.each_round(take)
        results = lane.combined(statistic.combine, elements(totals))
        when(lane.place[1] == 0, write)
