"""Puts the values of x in the order in which the weight is decoded, for wgmma, which reads x by itself.

Within a step, a format's pair `pair` of the vector at `32 * quarter + 8 * vector` goes to `32 * vector + 8 * pair +
2 * quarter`.
"""

from dataclasses import dataclass
from typing import Any

from cutlass import Int32, Int64, Uint32, cute

from cute_kernels.core.control import when
from cute_kernels.core.numbers import elements, fragment_of
from cute_kernels.core.tile import ceil_div, load_vector, store_vector
from cute_kernels.gemm.tile import STEP
from cute_kernels.gemm.weights import WeightFormat
from cute_kernels.runtime.device import Architecture

_THREADS, _THREADS_A_STEP = 128, 4


@dataclass(frozen=True)
class ReorderKernel:
    architecture: Architecture
    weights: WeightFormat

    def argument_types(self) -> list[Any]:
        """The addresses of the input and the output, and the number of steps."""
        return [Int64] * 3

    @cute.jit
    def __call__(self, stream: Any, arguments: tuple) -> None:
        self.blockops_reorder(arguments).launch(
            grid=[Int32(ceil_div(arguments[2] * _THREADS_A_STEP, _THREADS)), 1, 1],
            block=[_THREADS, 1, 1],
            stream=stream,
            use_pdl=True,
        )

    @cute.kernel
    def blockops_reorder(self, arguments: tuple) -> None:
        self._trace(*arguments)

    def _trace(self, x: Int64, y: Int64, steps: Int64) -> None:
        thread = Int64(cute.arch.block_idx()[0]) * _THREADS + cute.arch.thread_idx()[0]
        step, vector = thread >> 2, thread & 3

        def move() -> None:
            source, target = x + step * (2 * STEP) + 16 * vector, y + step * (2 * STEP) + 64 * vector
            loaded = [elements(load_vector(Uint32, source + 64 * quarter, 4)) for quarter in range(4)]
            for pair, words in enumerate(zip(*map(self.weights.in_order, loaded), strict=True)):
                store_vector(fragment_of(words, Uint32), target + 16 * pair)

        # In this order the product may prefetch its weights while the kernel before this one is still running.
        cute.arch.griddepcontrol_launch_dependents()
        cute.arch.griddepcontrol_wait()
        when(step < steps, move)
