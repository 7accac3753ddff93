"""The weighted sum of each token's experts' outputs, in the order of its picks."""

from dataclasses import dataclass
from typing import Any

import torch
from cutlass import Float32, Int32, Int64, Uint32, cute

from cute_kernels.core import ptx
from cute_kernels.core.control import await_earlier_kernels, keep_loads_together, select
from cute_kernels.core.numbers import ELEMENT_TYPES, narrow, widen
from cute_kernels.core.tile import ceil_div, load_vector, store_vector
from cute_kernels.gemm.groups import picked_expert
from cute_kernels.runtime.device import Architecture

_THREADS, _VECTOR = 128, 8


@dataclass(frozen=True)
class CombineKernel:
    architecture: Architecture
    dtype: torch.dtype
    weights_dtype: torch.dtype
    width: int
    top_k: int
    # Unsorted outputs come with the index, in this dtype. Sorted ones come with each pick's row.
    index_dtype: torch.dtype | None

    @property
    def _spans(self) -> int:
        return ceil_div(self.width, _THREADS * _VECTOR)

    def argument_types(self) -> list[Any]:
        """The experts' outputs, the picks, their weights and y; the tokens and the experts."""
        return [Int64] * 4 + [Int32] * 2

    @cute.jit
    def __call__(self, stream: Any, arguments: tuple) -> None:
        self.blockops_combine_experts(arguments).launch(
            grid=[arguments[4] * self._spans, 1, 1], block=[_THREADS, 1, 1], stream=stream, use_pdl=True
        )

    @cute.kernel
    def blockops_combine_experts(self, arguments: tuple) -> None:
        self._trace(arguments)

    def _trace(self, arguments: tuple) -> None:
        outputs, picks, weights, y, _, experts = arguments
        block, dtype = Uint32(cute.arch.block_idx()[0]), ELEMENT_TYPES[self.dtype]
        token, span = Int32(block // self._spans), Int32(block % self._spans)
        column = (span * _THREADS + cute.arch.thread_idx()[0]) * _VECTOR
        inside, own = column < self.width, [token * self.top_k + at for at in range(self.top_k)]

        def row_of(pick: Int32) -> Int32:
            if self.index_dtype is None:
                return load_vector(Int32, picks + 4 * Int64(pick), 1)[0]
            return select(picked_expert(self.index_dtype, picks, pick, experts) >= 0, pick, -1)

        # These were whole before the products began.
        rows, weights_dtype = [row_of(pick) for pick in own], ELEMENT_TYPES[self.weights_dtype]
        loaded = [load_vector(weights_dtype, weights + self.weights_dtype.itemsize * Int64(pick), 1) for pick in own]
        await_earlier_kernels(self.architecture)
        starts = [outputs + 2 * (Int64(row) * self.width + column) for row in rows]
        vectors = [load_vector(dtype, at, _VECTOR, inside & (row >= 0)) for at, row in zip(starts, rows, strict=True)]
        keep_loads_together()
        sums = [Float32(0.0)] * _VECTOR
        for row, weight, values in zip(rows, loaded, vectors, strict=True):
            factor = select(row >= 0, weight[0].to(Float32), 0.0)
            sums = [ptx.fma(value, factor, total) for value, total in zip(widen(values), sums, strict=True)]
        store_vector(narrow(sums, dtype), y + 2 * (Int64(token) * self.width + column), inside)
