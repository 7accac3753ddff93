"""The arithmetic of the Lp norms, and the producer that applies it to rows."""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import cutlass
from cutlass import Float32, Int32, cute

from cute_kernels.core import ptx
from cute_kernels.core.control import select
from cute_kernels.core.numbers import halving, magnitude, narrow, quotient, widen
from cute_kernels.core.operands import VECTOR_BYTES, Geometry, Role, Rows, alignment
from cute_kernels.core.reduce import RowSums, Sums, row_order
from cute_kernels.core.stages import Emit, Producer, Reduction
from cute_kernels.core.tile import Lane, Tile, power_of_two_at_least

FAITHFUL_ACCUMULATORS = 256
# The least number whose reciprocal is finite.
_LEAST_DIVISOR = 2.0**-127


@dataclass(frozen=True)
class Lp:
    """A rule: it sums over a row or column of its inputs, makes factors of the sums, and applies them to each value."""

    p: int = 2
    # Of inputs, and of sums.
    count: ClassVar[int] = 1

    def accumulate(self, sums: Sequence[Float32], *values: Float32) -> list[Float32]:
        x = values[0]
        return [ptx.fma(x, x, sums[0]) if self.p == 2 else sums[0] + magnitude(x)]

    def factors(self, sums: Sequence[Float32], eps: Float32, dtype: Any) -> Sequence[Float32]:
        divisor = ptx.larger(self._norm(sums, dtype), eps, spread_nan=True)
        reciprocal = ptx.reciprocal(ptx.larger(divisor, _LEAST_DIVISOR, spread_nan=True))
        return select(divisor == 0, Float32(0.0), reciprocal), select(divisor == math.inf, Float32(0.0), divisor)

    def apply(self, factors: Sequence[Float32], dtype: Any, *values: Float32) -> Float32:
        reciprocal, divisor = factors
        # In fp32 a mere product could take a lone value past 1.
        return quotient(values[0], divisor, reciprocal) if dtype is Float32 else values[0] * reciprocal

    def _norm(self, sums: Sequence[Float32], dtype: Any) -> Float32:
        return sums[0] if self.p == 1 else ptx.sqrt(sums[0], exact=dtype is Float32)


@dataclass(frozen=True)
class LpGradient(Lp):
    """Its inputs are x and the gradient of y."""

    count = 2

    def accumulate(self, sums: Sequence[Float32], *values: Float32) -> list[Float32]:
        return [*super().accumulate(sums, *values), ptx.fma(values[0], values[1], sums[1])]

    def factors(self, sums: Sequence[Float32], eps: Float32, dtype: Any) -> Sequence[Float32]:
        reciprocal = super().factors(sums, eps, dtype)[0]
        along_y = select(self._norm(sums, dtype) < eps, Float32(0.0), sums[1] * reciprocal)
        return reciprocal, along_y * reciprocal if self.p == 2 else along_y

    def apply(self, factors: Sequence[Float32], dtype: Any, *values: Float32) -> Float32:
        (reciprocal, slope), (x, grad) = factors, values
        direction = x if self.p == 2 else select(x > 0, Float32(1.0), select(x < 0, Float32(-1.0), x))
        return ptx.fma(direction, -slope, grad) * reciprocal


@dataclass(frozen=True)
class Faithful(Lp):
    """Its sum must come from `FAITHFUL_ACCUMULATORS` accumulators, added in `halving` order."""

    def factors(self, sums: Sequence[Float32], eps: Float32, dtype: Any) -> Sequence[Float32]:
        norm = ptx.sqrt(sums[0].to(dtype).to(Float32)).to(dtype).to(Float32)
        return ptx.divide(1.0, norm), norm

    def apply(self, factors: Sequence[Float32], dtype: Any, *values: Float32) -> Float32:
        (reciprocal, norm), (x,) = factors, values
        if dtype is Float32:
            return ptx.divide(x, norm)
        product = ptx.multiply(x, reciprocal)
        if dtype is cutlass.BFloat16:
            # A quotient of 8-bit numbers is too far from a tie for this to matter, or is a subnormal that it hits.
            return product
        # Dividing by zero or infinity has no remainder to correct by.
        return select((norm > 0) & (reciprocal > 0), quotient(x, norm, reciprocal), product)


def applied(
    rule: Lp, factors: Sequence[Sequence[Float32]], dtype: Any, inputs: Sequence[Sequence[cute.Tensor]]
) -> list[cute.Tensor]:
    """`factors` are by place in a fragment, and `inputs` by input and then by step."""
    return [
        narrow(
            [rule.apply(own, dtype, *values) for own, *values in zip(factors, *map(widen, step), strict=True)], dtype
        )
        for step in zip(*inputs, strict=True)
    ]


class InterleavedSums(Sums):
    """Each place in a fragment has its own accumulators, which successive steps take in turn."""

    def __init__(self, rule: Lp, vector: int, turns: int) -> None:
        self._vector = vector
        super().__init__(rule.accumulate, rule.count, turns * vector, lambda step, index: step % turns * vector + index)

    def by_place(self) -> list[list[Float32]]:
        """For each sum."""
        return [[halving(operator.add, each[i :: self._vector]) for i in range(self._vector)] for each in self.own()]


class _FaithfulRowSums(InterleavedSums):
    def __init__(self, rule: Lp, tile: Tile) -> None:
        self._threads = tile.threads
        turns = min(FAITHFUL_ACCUMULATORS // (tile.threads * tile.chunk), power_of_two_at_least(tile.steps))
        super().__init__(rule, tile.chunk, turns)

    def totals(self, turn: Int32 | None = None) -> list[Float32]:
        """Threads are added before places. Partners share out the places, which takes a third of the shuffles."""
        (values,), shuffle = self.by_place(), cute.arch.shuffle_sync_bfly
        shared_out, distance = [], self._threads // 2
        while distance:
            if len(values) == 1:
                values = [values[0] + shuffle(values[0], distance)]
            else:
                takes_odd = cute.arch.thread_idx()[0] & distance != 0
                values = [
                    select(takes_odd, odd, even) + shuffle(select(takes_odd, even, odd), distance)
                    for even, odd in zip(values[0::2], values[1::2], strict=True)
                ]
                shared_out.append(distance)
            distance //= 2
        total = halving(operator.add, values)
        for distance in reversed(shared_out):
            total += shuffle(total, distance)
        return [total]


@dataclass(frozen=True)
class Normalize(Producer):
    rule: Lp
    scalar_types = (Float32,)

    def roles(self) -> tuple[Role, ...]:
        return (Role.INPUT_ROWS,) * self.rule.count

    def reduction(self, geometries: Sequence[Geometry | None]) -> Reduction | None:
        assert geometries[0] is not None
        order = row_order(geometries[0][1][-1], geometries[0][0], self.rule.count)
        if isinstance(self.rule, Faithful):
            threads = min(order.accumulators, cute.arch.WARP_SIZE)
            # Misaligned rows are loaded value by value, and many such steps are slow to compile.
            aligned = alignment(geometries[0]) == VECTOR_BYTES and geometries[0][1][-1] % order.vector == 0
            return order._replace(accumulators=threads, most_values=(16 if aligned else 4) * threads * order.vector)
        return order

    def prefetch(self, lane: Lane, ahead: int, *arguments: Any) -> None:
        for rows in arguments[:-1]:
            lane.prefetch(rows, ahead=ahead)

    def produce(self, lane: Lane, emit: Emit, dtype: Any, *arguments: Any) -> None:
        rule, tile = self.rule, lane.tile
        inputs: Sequence[Rows] = arguments[:-1]
        sums = (
            _FaithfulRowSums(rule, tile)
            if isinstance(rule, Faithful)
            else RowSums(rule.accumulate, rule.count, tile, inputs[0].operand.dtype)
        )
        lane.in_two_passes(
            load=lambda part: [part.load(rows) for rows in inputs],
            first=lambda loaded: sums.add(*loaded),
            between=lambda: [rule.factors(sums.totals(), arguments[-1], dtype)] * tile.chunk,
            second=lambda part, loaded, factors: emit(part, applied(rule, factors, dtype, loaded)),
        )
