"""Two ways to keep the stages in shared memory filled. Both lay them out alike."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import cutlass
from cutlass import Int32, Int64, Uint8, Uint32, cute
from cutlass.experimental.cuda import tensor_map

from cute_kernels.core import ptx, tensor_copies
from cute_kernels.core.control import repeat, when
from cute_kernels.core.operands import VECTOR_BYTES
from cute_kernels.core.tile import ceil_div, load_vector
from cute_kernels.gemm.tile import Panel, ProductTile


@dataclass(frozen=True)
class Source:
    """A contiguous operand in global memory, of which a block takes a panel's rows from `first_row` on."""

    panel: Panel
    address: Int64
    rows: Int64
    row_bytes: int
    is_weight: bool
    first_row: Any = 0

    @property
    def alignment(self) -> int:
        return math.gcd(self.row_bytes, VECTOR_BYTES)

    @property
    def rows_left(self) -> Int32:
        return Int32(cutlass.min(self.rows - self.first_row, self.panel.rows))

    @property
    def _is_one_line(self) -> bool:
        """Such a stage may pass the row's end, which the tensor map's first dimension must then mark."""
        return self.panel.row_bytes == self.panel.line

    def row_address(self, row: Int32) -> Int64:
        return self.address + (self.first_row + Int64(row)) * self.row_bytes

    def tensor_map(self) -> tensor_map.TensorMap:
        """On the host. Its dimensions are a line's bytes, a span's lines, the rows, and a row's spans."""
        panel, swizzles = self.panel, tensor_map.TensorMapSwizzle
        line, lines = panel.line, panel.span // panel.line
        spans = [line, lines, self.rows, self.row_bytes // panel.span]
        return tensor_map.create_tensor_map_tiled(
            self.address,
            Uint8,
            [self.row_bytes, 1, self.rows, 1] if self._is_one_line else spans,
            [line // 16, self.row_bytes // 16, panel.span // 16],
            [line, lines, panel.rows, panel.row_bytes // panel.span],
            swizzle=swizzles[f"s{line}b"] if line > 16 else swizzles.none,
            l2_promotion=tensor_map.TensorMapL2Promotion.l2_128b,
        )

    def corner(self, stage: Int32) -> tuple[Any, ...]:
        panel = self.panel
        if self._is_one_line:
            return stage * panel.row_bytes, 0, self.first_row, 0
        return 0, 0, self.first_row, stage * (panel.row_bytes // panel.span)


@dataclass(frozen=True)
class Pipeline:
    tile: ProductTile
    sources: Sequence[Source]
    shared: Int32
    # This block's place in its cluster.
    part: Int32

    @property
    def turns(self) -> Any:
        stages, parts = ceil_div(self.sources[0].row_bytes, self.sources[0].panel.row_bytes), self.tile.parts
        return stages // parts if stages % parts == 0 else Int32(Uint32(stages + parts - 1 - self.part) // parts)

    def stage(self, turn: Int32) -> Int32:
        return self.part + turn * self.tile.parts

    def slot(self, turn: Int32) -> Int32:
        return self.shared + Int32(Uint32(turn) % self.tile.stages) * self.tile.stage_bytes

    def prefetch_weights(self) -> None:
        """Start the first stages on their way to L2. The blocks of a cluster take its rows in turn."""
        tile = self.tile

        def prefetch(source: Source, size: int, row: Int32) -> None:
            ptx.prefetch_to_l2(source.row_address(row), Int32(size))

        for source in self.sources:
            size = min(ceil_div(tile.prefetch, tile.depth) * source.panel.row_bytes, source.row_bytes)
            if size and source.is_weight and source.alignment == VECTOR_BYTES:
                first = cute.arch.thread_idx()[0] * tile.parts + self.part
                repeat(first, source.rows_left, tile.threads * tile.parts, functools.partial(prefetch, source, size))

    def prepare(self) -> None:
        """What it can do while the kernel before this one finishes."""

    def run(self, take: Callable[[Int32], None]) -> None:
        """The warps that multiply call `take` with each stage's address."""
        raise NotImplementedError


class ThreadPipeline(Pipeline):
    """For any GPU and alignment. Rows past the last are left as they were, since they reach no output."""

    def run(self, take: Callable[[Int32], None]) -> None:
        def fetch(turn: Int32) -> None:
            def each_operand() -> None:
                for source in self.sources:
                    self._fetch(source, turn)

            when(turn < self.turns, each_operand)
            cute.arch.cp_async_commit_group()

        def advance(turn: Int32) -> None:
            cute.arch.cp_async_wait_group(self.tile.stages - 2)
            cute.arch.barrier()
            fetch(turn + (self.tile.stages - 1))
            take(self.slot(turn))

        repeat(Int32(0), self.tile.stages - 1, 1, fetch)
        repeat(Int32(0), self.turns, 1, advance)

    def _fetch(self, source: Source, turn: Int32) -> None:
        panel, size, threads = source.panel, source.alignment, self.tile.threads
        thread, across = Uint32(cute.arch.thread_idx()[0]), min(panel.row_bytes // size, threads)
        row, offset = Int32(thread // across), Int32(thread % across) * size
        in_row, slot = self.stage(turn) * panel.row_bytes + offset, self.slot(turn)
        start, rows_left = source.row_address(row) + Int64(in_row), source.rows_left - row

        def copy(more_rows: int, more_bytes: int) -> None:
            target = slot + panel.place(row, offset, more_rows, more_bytes)
            when(
                source.row_bytes % panel.row_bytes == 0 or in_row < source.row_bytes - more_bytes,
                lambda: _copy(target, start + (more_rows * source.row_bytes + more_bytes), size),
                lambda: ptx.store_shared(target, Uint32(0), size),
            )

        for more_rows in range(0, panel.rows, threads // across):
            for more_bytes in range(0, panel.row_bytes, across * size):
                when(more_rows < rows_left, functools.partial(copy, more_rows, more_bytes))


def _copy(target: Int32, source: Int64, size: int) -> None:
    if size >= 4:
        ptx.copy_to_shared(target, source, size)
    else:
        ptx.store_shared(target, load_vector(Uint8 if size == 1 else cutlass.Uint16, source, 1)[0].to(Uint32), size)


@dataclass(frozen=True)
class EnginePipeline(Pipeline):
    """One thread drives the copy engine, and no warp waits for another. Needs rows that are aligned to 16 bytes."""

    maps: Sequence[Int64]

    def _filled(self, turn: Any) -> Int32:
        index = Int32(Uint32(turn) % self.tile.stages)
        return self.shared + self.tile.barriers_start + index * (2 * tensor_copies.BARRIER_BYTES)

    def _emptied(self, turn: Any) -> Int32:
        return self._filled(turn) + tensor_copies.BARRIER_BYTES

    def _parity(self, turn: Int32) -> Int32:
        return Int32(Uint32(turn) // self.tile.stages & 1)

    def prepare(self) -> None:
        def set_up() -> None:
            for each in self.maps:
                tensor_copies.prefetch_map(each)
            for turn in range(self.tile.stages):
                tensor_copies.make_barrier(self._filled(turn), 1)
                tensor_copies.make_barrier(self._emptied(turn), self.tile.warps)
            tensor_copies.publish_barriers()

        when(cute.arch.thread_idx()[0] == 32 * self.tile.warps, set_up)
        cute.arch.barrier()

    def run(self, take: Callable[[Int32], None]) -> None:
        thread, stage_bytes = cute.arch.thread_idx()[0], sum(s.panel.rows * s.panel.row_bytes for s in self.sources)

        def fill(turn: Int32) -> None:
            tensor_copies.wait(self._emptied(turn), self._parity(turn) ^ 1)
            tensor_copies.arrive_expecting(self._filled(turn), stage_bytes)
            for source, each in zip(self.sources, self.maps, strict=True):
                target, corner = self.slot(turn) + source.panel.start, source.corner(self.stage(turn))
                tensor_copies.copy_box(target, each, corner, self._filled(turn), once=source.is_weight)

        def empty(turn: Int32) -> None:
            tensor_copies.wait(self._filled(turn), self._parity(turn))
            take(self.slot(turn))
            cute.arch.sync_warp()
            when(thread & 31 == 0, lambda: tensor_copies.arrive(self._emptied(turn)))

        when(
            cute.arch.make_warp_uniform(thread >> 5) < self.tile.warps,
            lambda: repeat(Int32(0), self.turns, 1, empty),
            lambda: when(tensor_copies.is_elected(), lambda: repeat(Int32(0), self.turns, 1, fill)),
        )
        cute.arch.sync_warp()
