"""Puts each slab of x in the order in which 4-bit weights decode most cheaply, for wgmma, which reads x by itself.

The value at `16 * quarter + 8 * word + 4 * half + pair` goes to `32 * word + 8 * pair + 2 * quarter + half`.
"""

from dataclasses import dataclass
from typing import Any

from cutlass import Int32, Int64, Uint32, cute

from cute_kernels.core.control import select
from cute_kernels.core.numbers import elements, fragment_of
from cute_kernels.core.operands import VECTOR_BYTES
from cute_kernels.core.tile import ceil_div, load_vector, store_vector
from cute_kernels.gemm.weights.fp4 import paired_as_codes
from cute_kernels.runtime.device import Architecture

_THREADS = 256


def source_of(place: Int32) -> Int32:
    """Which value of a row comes to lie there."""
    return place & -64 | (place & 6) << 3 | (place & 32) >> 2 | (place & 1) << 2 | place >> 3 & 3


def source_vector(vector: Any) -> Any:
    """The vector that a thread must load, to store `reordered` at this one."""
    return vector & -8 | (vector & 3) << 1 | vector >> 2 & 1


def reordered(loaded: cute.Tensor, lane: Int32) -> cute.Tensor:
    """By a whole warp, whose lanes store neighbouring vectors. Each four transpose their words."""
    words = paired_as_codes(elements(loaded))
    for bit in (1, 2):
        is_upper = lane & bit != 0
        for low in (0, 3 - bit):
            other = cute.arch.shuffle_sync_bfly(select(is_upper, words[low], words[low + bit]), bit)
            words[low], words[low + bit] = (
                select(is_upper, other, words[low]),
                select(is_upper, words[low + bit], other),
            )
    return fragment_of(words, Uint32)


@dataclass(frozen=True)
class ReorderKernel:
    architecture: Architecture

    def argument_types(self) -> list[Any]:
        """The addresses of the input and the output, and the number of vectors."""
        return [Int64] * 3

    @cute.jit
    def __call__(self, stream: Any, arguments: tuple) -> None:
        self.blockops_reorder(arguments).launch(
            grid=[Int32(ceil_div(arguments[2], _THREADS)), 1, 1], block=[_THREADS, 1, 1], stream=stream, use_pdl=True
        )

    @cute.kernel
    def blockops_reorder(self, arguments: tuple) -> None:
        self._trace(*arguments)

    def _trace(self, x: Int64, y: Int64, vectors: Int64) -> None:
        thread = cute.arch.thread_idx()[0]
        vector = Int64(cute.arch.block_idx()[0]) * _THREADS + thread
        # In this order the product may prefetch its weights while the kernel before this one is still running.
        cute.arch.griddepcontrol_launch_dependents()
        cute.arch.griddepcontrol_wait()
        loaded = load_vector(Uint32, x + source_vector(vector) * VECTOR_BYTES, 4, vector < vectors)
        store_vector(reordered(loaded, thread), y + vector * VECTOR_BYTES, vector < vectors)
