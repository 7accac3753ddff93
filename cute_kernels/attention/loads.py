"""Each warp streams its own chunks of the cache through its own stages, so no warp waits for another."""

import functools
from dataclasses import dataclass
from typing import Any

import cutlass
from cutlass import Int32, Int64, Uint32, cute

from cute_kernels.attention.problem import CHUNK, Scalars, SharedLayout, Tensors
from cute_kernels.attention.unit import Span, Unit
from cute_kernels.core import ptx, tma
from cute_kernels.core.control import select, when

KEYS, VALUES = 0, 1


@dataclass(frozen=True)
class CacheLoader:
    layout: SharedLayout
    tensors: Tensors
    call: Scalars
    unit: Unit
    span: Span
    shared: Int32
    split: Int32
    warp: Int32

    @property
    def _stride(self) -> int:
        return CHUNK * self.layout.tile.splits * self.layout.tile.warps

    def first_key(self, turn: Any) -> Int32:
        """Neighbouring chunks go to different CTAs, so that even a short context spreads over all of them."""
        return self.span.first + CHUNK * (self.warp * self.layout.tile.splits + self.split) + turn * self._stride

    @property
    def turns(self) -> Int32:
        return Int32(Uint32(self.span.length - self.first_key(0) + (self._stride - 1)) // self._stride)

    def address(self, which: int, turn: Any) -> Int32:
        slot = Int32(Uint32(turn) % self.layout.tile.stages)
        return self.shared + self.layout.stage(self.warp, slot) + which * CHUNK * self.layout.pitch

    def _row_address(self, which: int, turn: Any, row: Int32) -> tuple[Int64, Any]:
        """And whether that key exists."""
        cache, key, slots = (
            (self.tensors.key_cache, self.tensors.value_cache)[which],
            self.first_key(turn),
            self.call.slots,
        )
        slot, exists = Int32(Uint32(key) % Uint32(slots)) + row, key + row < self.span.length
        slot = select(exists, select(slot < slots, slot, slot - slots), 0)
        return cache.at(self.unit.sequence, self.unit.kv_head, slot), exists

    def prefetch(self, turn: int) -> None:
        """As far as the chunk's rows lie one after another."""
        key, slots, row_bytes = self.first_key(turn), self.call.slots, 2 * self.layout.problem.head_dim
        slot = Int32(Uint32(key) % Uint32(slots))
        rows = cutlass.min(cutlass.min(self.span.length - key, slots - slot), CHUNK)
        for cache in (self.tensors.key_cache, self.tensors.value_cache):
            wanted = (rows > 0) & (cache.byte_strides[-1] == row_bytes) & tma.is_elected()
            start = cache.at(self.unit.sequence, self.unit.kv_head, slot)
            when(wanted, functools.partial(ptx.prefetch_to_l2, start, rows * row_bytes))

    def fetch(self, which: int, turn: Any) -> None:
        """One group of copies, which may be empty. Rows past the length become zeros, whatever the cache holds."""
        lane, row_bytes, pitch = cute.arch.thread_idx()[0] & 31, 2 * self.layout.problem.head_dim, self.layout.pitch
        in_a_row = 4 if row_bytes % 128 else 8
        own_row, offset = Int32(Uint32(lane) // in_a_row), (lane & in_a_row - 1) * 16

        def copy() -> None:
            target = self.address(which, turn) + own_row * pitch + offset
            for row in range(0, CHUNK, 32 // in_a_row):
                source, exists = self._row_address(which, turn, own_row + row)
                source, size = source + Int64(offset), select(exists, Int32(16), 0)
                for column in range(0, row_bytes, 16 * in_a_row):
                    ptx.copy_or_zero_shared(target + (row * pitch + column), source + column, size)

        when(self.first_key(turn) < self.span.length, copy)
        cute.arch.cp_async_commit_group()

    def await_oldest(self) -> None:
        cute.arch.cp_async_wait_group(2 * self.layout.tile.stages - 1)
        cute.arch.sync_warp()
