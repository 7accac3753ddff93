"""A warp's running softmax. The queries and then the probabilities are the A operand, and the cache is B."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import cutlass
from cutlass import Float32, Int32, Uint32, cute

from cute_kernels.attention.problem import CHUNK, Scalars, SharedLayout
from cute_kernels.core import mma, ptx
from cute_kernels.core.control import select, when
from cute_kernels.core.numbers import elements, fragment_of, pairwise

LOG2_E = math.log2(math.e)
# Finite, so that a row that has seen no key yet never takes infinity from infinity.
_LOWEST = -3e38


def _zeros() -> cute.Tensor:
    return fragment_of([Float32(0.0)] * 4, Float32)


class RunningSoftmax:
    """Scores are in units of log 2. A thread has row `lane // 4`, and the row 8 below it if a unit has that many."""

    def __init__(self, layout: SharedLayout, call: Scalars, shared: Int32) -> None:
        self._layout, self._problem, self._shared = layout, layout.problem, shared
        self._lane = cute.arch.thread_idx()[0] & 31
        self.rows = [first + (self._lane >> 2) for first in range(0, layout.problem.rows, 8)]
        self._largest = fragment_of([Float32(_LOWEST)] * len(self.rows), Float32)
        self._sums = fragment_of([Float32(0.0)] * len(self.rows), Float32)
        self._outputs = [_zeros() for _ in range(layout.problem.head_dim // 8)]
        self._scale, self._cap = call.scale * LOG2_E, call.softcap * LOG2_E
        if layout.problem.has_softcap:
            self._scale = 2.0 * self._scale / call.softcap

    def _row_start(self, start: Int32, row: Int32, count: Any) -> Int32:
        """Rows past the last read that one again."""
        return (
            start
            + (row if isinstance(count, int) and count == CHUNK else cutlass.min(row, count - 1)) * self._layout.pitch
        )

    def scores(self, keys: Int32, count: Any = CHUNK) -> list[list[Float32]]:
        """For each of this thread's rows, those of keys t, t + 1, t + 8 and t + 9."""
        lane, problem = self._lane, self._problem
        queries = self._row_start(self._shared + self._layout.queries, lane & 15, problem.rows) + (lane & 16)
        keys = self._row_start(keys, lane & 7 | lane >> 1 & 8, count) + (lane & 8) * 2
        # Two chains halve the wait for the tensor cores.
        chains = [[_zeros(), _zeros()] for _ in range(2)]
        for step in range(problem.head_dim // 16):
            a, b = mma.load_matrices(queries + 32 * step), mma.load_matrices(keys + 32 * step)
            for at, fragment in zip((0, 2), chains[step % 2], strict=True):
                mma.mma_sync(fragment, a, b[at : at + 2], problem.dtype)
        return [
            [
                self._scaled(even[at] + odd[at])
                for even, odd in zip(*chains, strict=True)
                for at in (2 * row, 2 * row + 1)
            ]
            for row in range(len(self.rows))
        ]

    def _scaled(self, product: Float32) -> Float32:
        if not self._problem.has_softcap:
            return product * self._scale
        # The hardware's own tanh is too coarse once a cap of 50 multiplies it.
        return self._cap * ptx.fma(
            ptx.approximate("rcp", ptx.approximate("ex2", product * self._scale) + 1.0), -2.0, 1.0
        )

    def probabilities(self, scores: list[list[Float32]], visible: Sequence[tuple[Int32, Int32]]) -> list[Uint32]:
        """Return an A fragment. Each row sees a range of the chunk's keys."""
        fragment, keys = [Uint32(0)] * 4, [2 * (self._lane & 3) + at for at in (0, 1, 8, 9)]
        for row, (own, (first, end)) in enumerate(zip(scores, visible, strict=True)):
            own = [select((key >= first) & (key < end), s, -math.inf) for key, s in zip(keys, own, strict=True)]
            largest = pairwise(ptx.larger, [*own, self._largest[row]])
            for distance in (1, 2):
                largest = ptx.larger(largest, cute.arch.shuffle_sync_bfly(largest, distance))
            decay, *shares = (ptx.approximate("ex2", each - largest) for each in (self._largest[row], *own))
            self._largest[row] = largest
            self._sums[row] = ptx.fma(self._sums[row], decay, (shares[0] + shares[1]) + (shares[2] + shares[3]))
            for output in self._outputs:
                for at in (2 * row, 2 * row + 1):
                    output[at] = output[at] * decay
            fragment[row::2] = [ptx.pack_pair(shares[at], shares[at + 1], self._problem.dtype) for at in (0, 2)]
        return fragment

    def add_values(self, probabilities: list[Uint32], values: Int32, count: Any = CHUNK) -> None:
        values = self._row_start(values, self._lane & 15, count) + (self._lane & 16)
        for step in range(self._problem.head_dim // 16):
            b = mma.load_matrices(values + 32 * step, transposed=True)
            for half in (0, 1):
                mma.mma_sync(self._outputs[2 * step + half], probabilities, b[2 * half :][:2], self._problem.dtype)

    def publish(self, start: Int32) -> None:
        """Each row becomes its fp32 outputs, and then its largest score and its sum."""

        def store(index: int, total: Float32) -> None:
            row_start = start + self.rows[index] * (2 * self._layout.pitch)
            pairs = [elements(output)[2 * index : 2 * index + 2] for output in self._outputs]
            # The four threads of a row all leave its statistics, in the padding.
            for at, pair in enumerate([*pairs, [self._largest[index], total]]):
                ptx.store_shared_words(row_start + 8 * (self._lane & 3) + 32 * at, [v.bitcast(Uint32) for v in pair])

        for index, row in enumerate(self.rows):
            total = self._sums[index]
            for distance in (1, 2):
                total += cute.arch.shuffle_sync_bfly(total, distance)
            when(row < self._problem.rows, functools.partial(store, index, total))
