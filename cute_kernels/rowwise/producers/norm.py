"""RMSNorm, with or without a residual."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from cutlass import Float32, cute

from cute_kernels.core import ptx
from cute_kernels.core.control import when
from cute_kernels.core.numbers import narrow, widen
from cute_kernels.core.operands import Geometry, Role, Rows
from cute_kernels.core.reduce import RowSums, row_order
from cute_kernels.core.stages import Emit, Producer, Reduction, SpanProducer
from cute_kernels.core.tile import Lane


@dataclass(frozen=True)
class RmsNorm(Producer):
    has_offset: bool
    # Whether it has a fifth tensor, for each row's reciprocal RMS.
    stores_factors: bool = False
    scalar_types = (Float32, Float32)

    def roles(self) -> tuple[Role, ...]:
        return Role.INPUT_ROWS, Role.INPUT_ROWS, Role.WHOLE, *[Role.OUTPUT_ROWS] * (1 + self.stores_factors)

    def reduction(self, geometries: Sequence[Geometry | None]) -> Reduction | None:
        rows = [geometry for geometry in geometries[:2] if geometry is not None]
        dtype, shape = rows[-1][:2]
        return row_order(shape[-1], dtype, len(rows))._replace(stores_its_sum=len(rows) > 1)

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
        *rest: Any,
    ) -> None:
        *factors, eps, weight_offset = rest
        tile, row = lane.tile, h or x
        sums, offset = RowSums(add_square, 1, tile, row.operand.dtype), weight_offset if self.has_offset else None

        def load(part: Lane) -> list[cute.Tensor]:
            fragments = part.load(x)
            if residual is not None and h is not None:
                fragments = [_add(a, b) for a, b in zip(fragments, part.load(residual), strict=True)]
                part.store(h, fragments)
            return fragments

        def store_factor(rstd: Float32) -> None:
            if self.stores_factors:
                target = cute.make_tensor(factors[0].pointer(lane.row), cute.make_layout(1))
                when(lane.has_row & (lane.thread == 0), lambda: target.__setitem__(0, rstd))

        if tile.spans == 1:
            # Loads cannot pass the store of h, so with a residual the weights must come first.
            weights = None if h is None else weight and lane.load(weight)
            fragments = load(lane)
            weights = weights or (weight and lane.load(weight))
            sums.add(fragments)
            # Weighting first frees the weights' registers, and fills the wait for the sum.
            products = weighted(fragments, weights, offset)
            rstd = reciprocal_rms(sums.totals()[0], tile.width, eps)
            emit(lane, scaled(products, rstd, dtype))
            store_factor(rstd)
            return

        def finish(part: Lane) -> None:
            emit(part, scaled(weighted(part.load(row), weight and part.load(weight), offset), rstd, dtype))

        # Too wide for registers. The sum's barrier makes it safe to read back the h that a neighbour stored.
        lane.each_span(lambda part: sums.add(load(part)))
        rstd = reciprocal_rms(sums.totals()[0], tile.width, eps)
        lane.each_span(finish)
        store_factor(rstd)


@dataclass(frozen=True)
class Scaled(SpanProducer):
    """The rows of `RmsNorm` again, from the factors that it stored, for a block that holds only a part of each row."""

    has_offset: bool
    scalar_types = (Float32,)

    def roles(self) -> tuple[Role, ...]:
        return Role.INPUT_ROWS, Role.WHOLE, Role.INPUT_ROWS

    def prefetch(self, lane: Lane, ahead: int, h: Rows, *rest: Any) -> None:
        lane.prefetch(h, ahead=ahead)

    def load(self, lane: Lane, h: Rows, weight: Rows | None, factors: Rows, weight_offset: Float32) -> tuple[Any, ...]:
        offset = weight_offset if self.has_offset else None
        return lane.load(h), weight and lane.load(weight), offset, factors.first(lane.readable_row)

    def compute(self, loaded: tuple[Any, ...], dtype: Any) -> list[cute.Tensor]:
        fragments, weights, offset, rstd = loaded
        return scaled(weighted(fragments, weights, offset), rstd, dtype)


def add_square(sums: Sequence[Float32], value: Float32) -> list[Float32]:
    return [ptx.fma(value, value, sums[0])]


def reciprocal_rms(squares: Float32, width: int, eps: Float32) -> Float32:
    return ptx.rsqrt(ptx.fma(squares, 1 / width, eps))


def weighted(
    fragments: Sequence[cute.Tensor], weights: Sequence[cute.Tensor] | None, offset: Float32 | None
) -> list[list[Float32]]:
    if weights is None:
        return [widen(fragment) for fragment in fragments]
    factors = [[w if offset is None else w + offset for w in widen(step)] for step in weights]
    return [list(map(operator.mul, widen(step), own)) for step, own in zip(fragments, factors, strict=True)]


def scaled(products: Sequence[Sequence[Float32]], rstd: Float32, dtype: Any) -> list[cute.Tensor]:
    return [narrow([value * rstd for value in step], dtype) for step in products]


def _add(x: cute.Tensor, residual: cute.Tensor) -> cute.Tensor:
    if x.element_type is not residual.element_type:
        return narrow([a + b for a, b in zip(widen(x), widen(residual), strict=True)], residual.element_type)
    # A 16-bit sum has the bits of an fp32 sum rounded afterwards.
    total = cute.make_fragment_like(residual)
    total.store(x.load() + residual.load())
    return total
