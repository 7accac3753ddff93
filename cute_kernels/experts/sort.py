"""Puts a copy of x's row for each pick among those of its expert, and lists the tiles that cover each expert's rows.

Every CTA counts all the picks, so none waits for another. The order within an expert varies, and changes no result.
"""

from dataclasses import dataclass
from typing import Any

import cutlass
import torch
from cutlass import Int32, Int64, Uint8, Uint32, cute

from cute_kernels.core import ptx
from cute_kernels.core.control import await_earlier_kernels, repeat, select, when
from cute_kernels.core.numbers import fragment_of
from cute_kernels.core.operands import VECTOR_BYTES
from cute_kernels.core.tile import load_vector, store_vector
from cute_kernels.gemm import reorder
from cute_kernels.gemm.groups import TILE_ENTRY_BYTES, picked_expert
from cute_kernels.runtime.device import Architecture

# A thread to an expert.
MOST_EXPERTS = _THREADS = 1024
_LOADS_IN_FLIGHT = 8
# In shared memory: each expert's picks before this CTA's, its other picks, and two sums for each warp.
_BEFORE, _OTHERS, _WARP_SUMS = 0, 4 * MOST_EXPERTS, 8 * MOST_EXPERTS


def _running_total(value: Int32, lane: Int32) -> Int32:
    for distance in (1, 2, 4, 8, 16):
        value += select(lane >= distance, cute.arch.shuffle_sync(value, lane - distance & 31), 0)
    return value


def _total_before(value: Int32, warp_sums: Int32) -> Int32:
    """Of the threads before this one."""
    thread = cute.arch.thread_idx()[0]
    warp, lane = thread >> 5, thread & 31
    in_warp = _running_total(value, lane)
    when(lane == 31, lambda: ptx.store_shared(warp_sums + 4 * warp, Uint32(in_warp)))
    cute.arch.barrier()
    of_warp = Int32(ptx.load_shared(warp_sums + 4 * lane, 4)[0])
    return cute.arch.shuffle_sync(_running_total(of_warp, lane) - of_warp, warp) + in_warp - value


@dataclass(frozen=True)
class SortKernel:
    architecture: Architecture
    index_dtype: torch.dtype
    row_bytes: int
    top_k: int
    tile_rows: int
    # Whether the copies take the order of `reorder.py`.
    reorders: bool
    # Whether each row of x has a scale, which goes with it.
    has_scales: bool = False

    def argument_types(self) -> list[Any]:
        """Any scales and their sorted copy; x, the index, the sorted rows, each pick's row, the tiles.

        Then the picks, those of a CTA, and the experts.
        """
        return [Int64] * (5 + 2 * self.has_scales) + [Int32] * 3

    @cute.jit
    def __call__(self, stream: Any, arguments: tuple) -> None:
        self.blockops_sort_picks(arguments).launch(
            grid=[(arguments[-3] + arguments[-2] - 1) // arguments[-2], 1, 1],
            block=[_THREADS, 1, 1],
            smem=_WARP_SUMS + 2 * 4 * 32,
            stream=stream,
            use_pdl=True,
        )

    @cute.kernel
    def blockops_sort_picks(self, arguments: tuple) -> None:
        self._trace(arguments)

    def _trace(self, arguments: tuple) -> None:
        *scales, x, index, rows, places, tiles, picks, share, experts = arguments
        shared, thread = Int32(cute.arch.get_dyn_smem(Uint8, 16).toint()), cute.arch.thread_idx()[0]
        first, lane, own = cute.arch.block_idx()[0] * share, thread & 31, shared + 4 * thread
        for counts in (_BEFORE, _OTHERS):
            ptx.store_shared(own + counts, Uint32(0))
        cute.arch.barrier()
        await_earlier_kernels(self.architecture)

        def count(start: Int32) -> None:
            batch = [start + at * _THREADS for at in range(_LOADS_IN_FLIGHT)]
            found = [picked_expert(self.index_dtype, index, pick, experts, pick < picks) for pick in batch]
            for pick, expert in zip(batch, found, strict=True):
                counter = shared + select(pick < first, Int32(_BEFORE), _OTHERS) + 4 * expert
                when(expert >= 0, lambda counter=counter: ptx.count_in_shared(counter))  # type: ignore[misc]

        repeat(thread, picks, _LOADS_IN_FLIGHT * _THREADS, count)
        cute.arch.barrier()
        before, others = (Int32(ptx.load_shared(own + counts, 4)[0]) for counts in (_BEFORE, _OTHERS))
        first_row = _total_before(before + others, shared + _WARP_SUMS)
        ptx.store_shared(own + _BEFORE, Uint32(first_row + before))
        when(first == 0, lambda: self._list_tiles(tiles, first_row, before + others, shared + _WARP_SUMS + 4 * 32))
        cute.arch.barrier()

        def move(pick: Int32) -> None:
            expert = cute.arch.make_warp_uniform(picked_expert(self.index_dtype, index, pick, experts))
            row = fragment_of([Int32(-1)], Int32)

            def take_row() -> None:
                row[0] = ptx.count_in_shared(shared + _BEFORE + 4 * expert)

            when((lane == 0) & (expert >= 0), take_row)
            store_vector(row, places + 4 * Int64(pick), lane == 0)
            target, token = Int64(cute.arch.shuffle_sync(row[0], 0)), Int64(Uint32(pick) // self.top_k)
            scale = load_vector(Uint32, scales[0] + 4 * token, 1) if scales else None
            when(expert >= 0, lambda: self._copy(rows + target * self.row_bytes, x + token * self.row_bytes, lane))
            if scales:
                store_vector(scale, scales[1] + 4 * target, (lane == 0) & (expert >= 0))

        repeat(first + (thread >> 5), cutlass.min(first + share, picks), _THREADS // 32, move)

    def _list_tiles(self, tiles: Int64, first_row: Int32, rows: Int32, warp_sums: Int32) -> None:
        expert, count = cute.arch.thread_idx()[0], Int32(Uint32(rows + (self.tile_rows - 1)) // self.tile_rows)
        first_tile = _total_before(count, warp_sums)

        def write(tile: Int32) -> None:
            done = tile * self.tile_rows
            entry = fragment_of([expert, first_row + done, cutlass.min(rows - done, self.tile_rows), Int32(0)], Int32)
            store_vector(entry, tiles + Int64(1 + first_tile + tile) * TILE_ENTRY_BYTES)

        repeat(Int32(0), count, 1, write)
        store_vector(fragment_of([first_tile + count], Int32), tiles, expert == _THREADS - 1)

    def _copy(self, target: Int64, source: Int64, lane: Int32) -> None:
        own, starts = lane * VECTOR_BYTES, range(0, self.row_bytes, 32 * VECTOR_BYTES)
        if self.reorders:
            source += Int64((reorder.source_vector(lane) - lane) * VECTOR_BYTES)
        for batch in range(0, len(starts), _LOADS_IN_FLIGHT):
            parts = [(Int64(own) + at, own < self.row_bytes - at) for at in starts[batch : batch + _LOADS_IN_FLIGHT]]
            loaded = [load_vector(Uint32, source + offset, 4, inside) for offset, inside in parts]
            for vector, (offset, inside) in zip(loaded, parts, strict=True):
                store_vector(reorder.reordered(vector, lane) if self.reorders else vector, target + offset, inside)
