"""RMSNorm's gradients. Every step is rounded by itself, so all the kernels that use this give the same bits."""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from cutlass import Float32, Int32, cute

from cute_kernels.core import ptx
from cute_kernels.core.control import when
from cute_kernels.core.numbers import elements, fragment_of, narrow, widen
from cute_kernels.core.operands import Rows
from cute_kernels.core.reduce import RowSums, down_threads
from cute_kernels.core.tile import Lane
from cute_kernels.rowwise.producers.norm import reciprocal_rms, weighted

Values = Sequence[Sequence[Float32]]


class Span(NamedTuple):
    """A thread's values, by step."""

    x: Values
    grad: Values
    weighted_grad: Values

    @staticmethod
    def of(fragments: Sequence[Any], offset: Float32 | None) -> "Span":
        """From those of x, of the gradient of y, and of the weight or None."""
        x, grad, weights = fragments
        return Span(weighted(x, None, None), weighted(grad, None, None), weighted(grad, weights, offset))


class RowGradient:
    """`add` each span of a row, `close` it, and then ask for each span's results."""

    def __init__(self, lane: Lane, x: Rows, eps: Float32) -> None:
        self._lane, self._dtype, self._eps = lane, x.dtype, eps
        self._sums = RowSums(_add_terms, 2, lane.tile, x.operand.dtype)

    def add(self, span: Span) -> None:
        self._sums.add_values(span.x, span.weighted_grad)

    def close(self, turn: Int32) -> None:
        (squares, dot), width = self._sums.totals(turn), self._lane.tile.width
        self._rstd = reciprocal_rms(squares, width, self._eps)
        self._slope = dot * self._rstd * (self._rstd * (-1 / width))

    def of_input(self, span: Span, addend: Sequence[cute.Tensor] | None = None) -> list[cute.Tensor]:
        def gradient(x: Float32, grad: Float32, extra: Float32 | None = None) -> Float32:
            across = ptx.fma(x, self._slope, grad)
            return across * self._rstd if extra is None else ptx.fma(across, self._rstd, extra)

        inputs: list[Any] = [span.x, span.weighted_grad, *([map(widen, addend)] if addend else [])]
        return [narrow(list(map(gradient, *step)), self._dtype) for step in zip(*inputs, strict=True)]

    def add_to_weights(self, span: Span, sums: Sequence[cute.Tensor]) -> None:
        def add() -> None:
            for own, xs, grads in zip(sums, span.x, span.grad, strict=True):
                for index, (x, grad) in enumerate(zip(xs, grads, strict=True)):
                    own[index] = ptx.fma(x * self._rstd, grad, own[index])

        when(self._lane.has_row, add)


def _add_terms(sums: Sequence[Float32], x: Float32, grad: Float32) -> list[Float32]:
    return [ptx.fma(x, x, sums[0]), ptx.fma(x, grad, sums[1])]


def zero_weight_sums(lane: Lane) -> list[cute.Tensor]:
    return [fragment_of([Float32(0.0)] * lane.tile.chunk, Float32) for _ in range(lane.tile.steps)]


def store_weight_sums(lane: Lane, sums: Sequence[cute.Tensor], partials: Rows, row: Any) -> None:
    """Add up the sums of the block's rows, into one row of `partials`."""
    tile, flat = lane.tile, [value for step in sums for value in elements(step)]
    totals = down_threads(operator.add, flat, (lane.thread, lane.row_in_block), (tile.threads, tile.rows))
    fragments = [fragment_of(totals[start : start + tile.chunk], Float32) for start in range(0, len(flat), tile.chunk)]
    # Whole warps must take part in a store, so the block's other rows are told that they lie past the end.
    lane.at_row(row + lane.row_in_block, row + 1).store(partials, fragments)
