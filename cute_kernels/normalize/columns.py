"""Normalizes the columns of matrices where they lie."""

import enum
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from cutlass import Float32, Int64, cute

from cute_kernels.core import occupancy
from cute_kernels.core.columns import ColumnLane, Matrices
from cute_kernels.core.control import await_earlier_kernels
from cute_kernels.core.numbers import afresh, elements, fragment_of
from cute_kernels.rowwise.producers.lp import FAITHFUL_ACCUMULATORS, Faithful, InterleavedSums, Lp, applied
from cute_kernels.runtime.device import Architecture


class Pass(enum.Enum):
    """Each says which tensors follow the rule's inputs."""

    # The output. Columns fit in registers, and are read once.
    ONLY = enum.auto()
    # The sums, a row for each sum of each part.
    SUM = enum.auto()
    # The output, and the sums of whole columns.
    APPLY = enum.auto()


@dataclass(frozen=True)
class NormalizeColumns:
    architecture: Architecture
    rule: Lp
    matrices: Matrices
    which: Pass
    prefetches: bool

    def argument_types(self) -> list[Any]:
        """The last is eps."""
        return [*[Int64] * self.matrices.argument_count, Float32]

    @cute.jit
    def __call__(self, stream: Any, arguments: tuple) -> None:
        self.blockops_normalize_columns(arguments).launch(
            grid=[self.matrices.blocks(arguments), 1, 1],
            block=[self.matrices.tile.block_threads, 1, 1],
            max_number_threads=[occupancy.ROOMY_THREADS, 1, 1],
            min_blocks_per_mp=1,
            stream=stream,
            use_pdl=self.architecture.overlaps_launches,
        )

    @cute.kernel
    def blockops_normalize_columns(self, arguments: tuple) -> None:
        self._trace(arguments)

    def _trace(self, arguments: Sequence[Any]) -> None:
        rule, (lane, tensors) = self.rule, self.matrices.bind(arguments)
        tile, inputs, output = lane.tile, tensors[: rule.count], tensors[rule.count]
        turns = min(FAITHFUL_ACCUMULATORS // tile.down, tile.steps) if isinstance(rule, Faithful) else 1
        sums = InterleavedSums(rule, tile.vector, turns)
        for each in inputs if self.architecture.overlaps_launches and self.prefetches else ():
            lane.prefetch(each)
        await_earlier_kernels(self.architecture)
        if self.which is Pass.SUM:
            lane.each_round(lambda row: sums.add(*(lane.load(each, row) for each in inputs)))
            for index, totals in enumerate(_totals(lane, sums)):
                lane.store_row(output, lane.part * rule.count + index, fragment_of(totals, Float32))
            return
        loaded = [lane.load(each, lane.first_row) for each in inputs]
        if self.which is Pass.ONLY:
            sums.add(*loaded)
            by_sum = _totals(lane, sums)
            loaded = [list(map(afresh, each)) for each in loaded]
        else:
            by_sum = [elements(lane.load_row(tensors[-1], index)) for index in range(rule.count)]
        dtype = output.rows.dtype
        factors = [rule.factors(own, arguments[-1], dtype) for own in zip(*by_sum, strict=True)]
        lane.store(output, lane.first_row, applied(rule, factors, dtype, loaded))


def _totals(lane: ColumnLane, sums: InterleavedSums) -> list[list[Float32]]:
    flat, vector = lane.combined(operator.add, [value for each in sums.by_place() for value in each]), lane.tile.vector
    return [flat[start : start + vector] for start in range(0, len(flat), vector)]
