"""Pools many tiny maps that lie end to end.

A block copies its stretch to shared memory in aligned vectors, whatever a map's size. Each thread then reduces whole
maps from there, with no mask and no shuffle.
"""

import math
from dataclasses import dataclass
from typing import Any

import cutlass
import torch
from cutlass import Float32, Int32, Int64, Uint8, cute

from cute_kernels.core import ptx
from cute_kernels.core.control import await_earlier_kernels, when
from cute_kernels.core.numbers import ELEMENT_TYPES, narrow, widen
from cute_kernels.core.operands import VECTOR_BYTES
from cute_kernels.core.tile import ceil_div, load_vector, store_vector
from cute_kernels.pool.statistic import Statistic
from cute_kernels.runtime.device import Architecture


@dataclass(frozen=True)
class PackedKernel:
    architecture: Architecture
    statistic: Statistic
    dtype: torch.dtype
    map_size: int
    threads: int
    maps_per_thread: int

    def argument_types(self) -> list[Any]:
        """The addresses of the input and the output, and the number of maps."""
        return [Int64] * 3

    @cute.jit
    def __call__(self, stream: Any, arguments: tuple) -> None:
        self.blockops_pool_packed(arguments).launch(
            grid=[Int32(ceil_div(arguments[2], self.threads * self.maps_per_thread)), 1, 1],
            block=[self.threads, 1, 1],
            stream=stream,
            use_pdl=self.architecture.overlaps_launches,
        )

    @cute.kernel
    def blockops_pool_packed(self, arguments: tuple) -> None:
        self._trace(*arguments)

    def _trace(self, x: Int64, y: Int64, map_count: Int64) -> None:
        size, own_maps, item_bytes = self.map_size, self.maps_per_thread, self.dtype.itemsize
        thread, first_map = cute.arch.thread_idx()[0], Int64(cute.arch.block_idx()[0]) * (self.threads * own_maps)
        maps = Int32(cutlass.min(map_count - first_map, self.threads * own_maps))
        await_earlier_kernels(self.architecture)
        values = widen(self._own_share(x + first_map * (size * item_bytes), maps * (size * item_bytes)))
        totals = [self.statistic.of(values[start : start + size]) for start in range(0, len(values), size)]
        results = [self.statistic.finish(total, Float32(size)) for total in totals]
        dtype, target = ELEMENT_TYPES[self.dtype], y + (first_map + thread * own_maps) * item_bytes

        def write_each() -> None:
            for index, result in enumerate(results):
                store_vector(narrow([result], dtype), target + index * item_bytes, thread * own_maps + index < maps)

        when((thread + 1) * own_maps <= maps, lambda: store_vector(narrow(results, dtype), target), write_each)

    def _own_share(self, source: Int64, byte_count: Int32) -> cute.Tensor:
        thread, count = cute.arch.thread_idx()[0], self.map_size * self.maps_per_thread
        share = count * self.dtype.itemsize
        # Shares that lie an odd number of accesses apart meet in no bank.
        padding = VECTOR_BYTES if share % (2 * VECTOR_BYTES) == 0 else 0
        shared = cute.arch.alloc_smem(Uint8, self.threads * (share + padding), VECTOR_BYTES).toint()
        dtype, in_vectors = ELEMENT_TYPES[self.dtype], byte_count & -VECTOR_BYTES

        def place(offset: Int32) -> Int32:
            return Int32(shared + offset + offset // share * padding)

        def copy(offset: Int32) -> None:
            when(offset < in_vectors, lambda: ptx.copy_to_shared(place(offset), source + offset))

        def copy_one(offset: Int32) -> None:
            slot = cute.make_tensor(cute.make_ptr(dtype, place(offset), cutlass.AddressSpace.smem), cute.make_layout(1))
            slot[0] = load_vector(dtype, source + offset, 1)[0]

        for start in range(0, self.threads * share, self.threads * VECTOR_BYTES):
            copy(start + thread * VECTOR_BYTES)
        cute.arch.cp_async_commit_group()
        if self.map_size * self.dtype.itemsize % VECTOR_BYTES:
            leftover = in_vectors + thread * self.dtype.itemsize
            when(leftover < byte_count, lambda: copy_one(leftover))
        cute.arch.cp_async_wait_group(0)
        cute.arch.barrier()
        own = shared + thread * (share + padding)
        pointer = cute.make_ptr(dtype, own, cutlass.AddressSpace.smem, assumed_align=math.gcd(share, VECTOR_BYTES))
        fragment = cute.make_rmem_tensor(count, dtype)
        cute.autovec_copy(cute.make_tensor(pointer, cute.make_layout(count)), fragment)
        return fragment
