"""RMSNorm, with or without a residual.

The order of summing depends on the row's width and dtype alone. The row is dealt out in 16-byte vectors to a fixed
number of accumulators, each takes its values in order by FMA, and the accumulators are added `pairwise`. A thread
whose chunk is several vectors holds that many neighbouring accumulators, so every encoder gets the same bits.
"""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from cutlass import Float32, cute

from cute_kernels.core import ptx
from cute_kernels.core.control import when
from cute_kernels.core.numbers import elements, narrow, pairwise, widen
from cute_kernels.core.operands import VECTOR_BYTES, Geometry, Role, Rows
from cute_kernels.core.reduce import across_threads
from cute_kernels.core.stages import Emit, Producer, Reduction
from cute_kernels.core.tile import Lane, ceil_div

_WIDEST_CHUNK, _MOST_ACCUMULATORS = 16, 512


@dataclass(frozen=True)
class RmsNorm(Producer):
    has_offset: bool
    scalar_types = (Float32, Float32)

    def roles(self) -> tuple[Role, ...]:
        return Role.INPUT_ROWS, Role.INPUT_ROWS, Role.WHOLE, Role.OUTPUT_ROWS

    def reduction(self, geometries: Sequence[Geometry | None]) -> Reduction | None:
        rows = [geometry for geometry in geometries[:2] if geometry is not None]
        dtype, shape = rows[-1][:2]
        vector = VECTOR_BYTES // dtype.itemsize
        # About three vectors each, but enough of them for the widest chunk that any encoder takes.
        accumulators = 1 << (ceil_div(shape[-1], 3 * vector) - 1).bit_length()
        return Reduction(vector, min(max(accumulators, _WIDEST_CHUNK // vector), _MOST_ACCUMULATORS), len(rows))

    def prefetch(self, lane: Lane, ahead: int, x: Rows, residual: Rows | None, weight: Rows | None, *rest: Any) -> None:
        lane.prefetch(x, ahead=ahead)
        if residual is not None:
            lane.prefetch(residual, ahead=ahead)
        if weight is not None and ahead == 0:
            when(lane.row == 0, lambda: lane.prefetch(weight))

    def produce(
        self,
        lane: Lane,
        emit: Emit,
        dtype: Any,
        x: Rows,
        residual: Rows | None,
        weight: Rows | None,
        h: Rows | None,
        eps: Float32,
        weight_offset: Float32,
    ) -> None:
        tile, row = lane.tile, h or x
        vector = VECTOR_BYTES // row.operand.dtype.itemsize
        sums = cute.make_rmem_tensor(tile.chunk // vector, Float32)
        sums.fill(0.0)

        def load(part: Lane) -> list[cute.Tensor]:
            fragments = part.load(x)
            if residual is not None and h is not None:
                fragments = [_add(a, b) for a, b in zip(fragments, part.load(residual), strict=True)]
                part.store(h, fragments)
            return fragments

        def accumulate(fragments: Sequence[cute.Tensor]) -> None:
            for fragment in fragments:
                for index, value in enumerate(widen(fragment)):
                    sums[index // vector] = ptx.fma(value, value, sums[index // vector])

        def reciprocal_rms() -> Float32:
            total = across_threads(operator.add, pairwise(operator.add, elements(sums)), tile.threads, tile.rows)
            return ptx.rsqrt(ptx.fma(total, 1 / tile.width, eps))

        def weighted(fragments: Sequence[cute.Tensor], weights: Sequence[cute.Tensor] | None) -> list[list[Float32]]:
            if weights is None:
                return [widen(fragment) for fragment in fragments]
            factors = [[w + weight_offset if self.has_offset else w for w in widen(step)] for step in weights]
            return [list(map(operator.mul, widen(step), own)) for step, own in zip(fragments, factors, strict=True)]

        def finish(part: Lane, products: Sequence[Sequence[Float32]], rstd: Float32) -> None:
            emit(part, [narrow([value * rstd for value in step], dtype) for step in products])

        if tile.spans == 1:
            # Loads cannot pass the store of h, so with a residual the weights must come first.
            weights = None if h is None else weight and lane.load(weight)
            fragments = load(lane)
            weights = weights or (weight and lane.load(weight))
            accumulate(fragments)
            # Weighting first frees the weights' registers, and fills the wait for the sum.
            finish(lane, weighted(fragments, weights), reciprocal_rms())
        else:
            # Too wide for registers. The sum's barrier makes it safe to read back the h that a neighbour stored.
            lane.each_span(lambda part: accumulate(load(part)))
            rstd = reciprocal_rms()
            lane.each_span(lambda part: finish(part, weighted(part.load(row), weight and part.load(weight)), rstd))


def _add(x: cute.Tensor, residual: cute.Tensor) -> cute.Tensor:
    if x.element_type is not residual.element_type:
        return narrow([a + b for a, b in zip(widen(x), widen(residual), strict=True)], residual.element_type)
    # A 16-bit sum has the bits of an fp32 sum rounded afterwards.
    total = cute.make_fragment_like(residual)
    total.store(x.load() + residual.load())
    return total
