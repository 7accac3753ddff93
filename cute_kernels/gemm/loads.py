"""Two ways to keep the stages in shared memory filled. Both lay them out alike."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import cutlass
from cutlass import Int32, Int64, Uint8, Uint32, cute
from cutlass.experimental.cuda.tensor_map import TensorMap

from cute_kernels.core import ptx, tma
from cute_kernels.core.control import await_earlier_kernels, repeat, when
from cute_kernels.core.operands import VECTOR_BYTES
from cute_kernels.core.tile import load_vector
from cute_kernels.gemm import staging
from cute_kernels.gemm.operands import Operand, Source, weight_maps, weight_sources
from cute_kernels.gemm.problem import Arguments, Pacing
from cute_kernels.gemm.scheduler import Work
from cute_kernels.gemm.shared import SharedLayout
from cute_kernels.runtime.device import Architecture

# Takes a stage, and the addresses from which its weights and its x count.
Consume = Callable[[Int32, Int32, Int32], None]


def _x(layout: SharedLayout) -> Operand:
    return Operand(layout.x, 2 * layout.problem.width)


def tensor_maps(layout: SharedLayout, call: Arguments) -> tuple[TensorMap, ...]:
    maps = weight_maps(layout.problem, layout.weights, call)
    return tuple(maps if layout.x_is_resident else [*maps, _x(layout).tensor_map(call.x, call.rows)])


def sources(layout: SharedLayout, call: Arguments, work: Work, maps: Sequence[Int64]) -> list[Source]:
    found = weight_sources(layout.problem, layout.weights, work, maps)
    if layout.x_is_resident:
        return found
    return [*found, Source(_x(layout), call.x, maps[-1] if maps else None, work.first_row, work.rows)]


@dataclass(frozen=True)
class Loader:
    """A CTA's turns are the stages of K that fall to it. A slot is a stage's place in shared memory."""

    layout: SharedLayout
    sources: Sequence[Source]
    shared: Int32
    k_rank: Int32
    pacing: Pacing

    def await_earlier_kernels(self, architecture: Architecture) -> None:
        """Before this, a kernel may only prefetch: the one before it may still be writing any operand."""
        raise NotImplementedError

    def run(self, prologue: Callable[[], None], consume: Consume) -> None:
        """The consumers call `prologue` while the first stages are on their way, and then `consume` for each."""
        raise NotImplementedError

    @property
    def _turns(self) -> Any:
        stages, split = self.layout.k_stages, self.layout.tile.split_k
        return stages // split if stages % split == 0 else Int32(Uint32(stages + split - 1 - self.k_rank) // split)

    def _stage(self, turn: Int32) -> Int32:
        return self.k_rank + turn * self.layout.tile.split_k

    def _slot(self, turn: Int32) -> Int32:
        return self.shared + Int32(Uint32(turn) % self.layout.tile.stages) * self.layout.stage_bytes

    def _consume(self, consume: Consume, turn: Int32) -> None:
        stage, slot, layout = self._stage(turn), self._slot(turn), self.layout
        consume(stage, slot, self.shared + layout.resident_x(stage) if layout.x_is_resident else slot)


class CpAsyncLoader(Loader):
    """For any GPU and alignment. Rows past the last are left as they were, since they reach no output."""

    def await_earlier_kernels(self, architecture: Architecture) -> None:
        if architecture.overlaps_launches:
            self._prefetch_weights()
        await_earlier_kernels(architecture)

    def _prefetch_weights(self) -> None:
        """The warps of a cluster take its rows in turn, since a warp issues one row's prefetch at a time."""
        tile, stages = self.layout.tile, self.pacing.prefetch * self.layout.tile.split_k

        def prefetch(source: Source, row: Int32) -> None:
            size = cutlass.min(stages * source.operand.panel.row_bytes, source.operand.row_bytes)
            ptx.prefetch_to_l2(source.row_address(row), Int32(size))

        def each_source() -> None:
            thread, step = cute.arch.thread_idx()[0], tile.threads * tile.split_k
            first = ((thread & 31) * (tile.threads // 32) + (thread >> 5)) * tile.split_k + self.k_rank
            for source in self.sources:
                if source.is_weight and source.operand.alignment == VECTOR_BYTES:
                    repeat(first, source.rows, step, functools.partial(prefetch, source))

        when(stages > 0, each_source)

    def run(self, prologue: Callable[[], None], consume: Consume) -> None:
        stages = self.layout.tile.stages

        def fetch(turn: Int32) -> None:
            def each_source() -> None:
                for source in self.sources:
                    self._fetch(source, turn)

            when(turn < self._turns, each_source)
            cute.arch.cp_async_commit_group()

        def advance(turn: Int32) -> None:
            cute.arch.cp_async_wait_group(stages - 2)
            cute.arch.barrier()
            fetch(turn + (stages - 1))
            self._consume(consume, turn)

        repeat(Int32(0), stages - 1, 1, fetch)
        prologue()
        repeat(Int32(0), self._turns, 1, advance)

    def _fetch(self, source: Source, turn: Int32) -> None:
        operand, threads = source.operand, self.layout.tile.threads
        panel, size = operand.panel, operand.alignment
        thread, in_a_row = Uint32(cute.arch.thread_idx()[0]), min(panel.row_bytes // size, threads)
        row, offset = Int32(thread // in_a_row), Int32(thread % in_a_row) * size
        in_row, slot = self._stage(turn) * panel.row_bytes + offset, self._slot(turn)
        start, rows_left = source.row_address(row) + Int64(in_row), source.rows - row

        def copy(more_rows: int, more_bytes: int) -> None:
            target = slot + panel.place(row + source.first_panel_row, offset, more_rows, more_bytes)
            when(
                operand.row_bytes % panel.row_bytes == 0 or in_row < operand.row_bytes - more_bytes,
                lambda: _copy(target, start + (more_rows * operand.row_bytes + more_bytes), size),
                lambda: ptx.store_shared(target, Uint32(0), size),
            )

        for more_rows in range(0, operand.box_rows, threads // in_a_row):
            for more_bytes in range(0, panel.row_bytes, in_a_row * size):
                when(more_rows < rows_left, functools.partial(copy, more_rows, more_bytes))


def _copy(target: Int32, source: Int64, size: int) -> None:
    if size >= 4:
        ptx.copy_to_shared(target, source, size)
    else:
        ptx.store_shared(target, load_vector(Uint8 if size == 1 else cutlass.Uint16, source, 1)[0].to(Uint32), size)


class TmaLoader(Loader):
    """One producer warp drives TMA, and no consumer waits for another. Needs codes that are aligned to 16 bytes."""

    def _full(self, turn: Any) -> Int32:
        index = Int32(Uint32(turn) % self.layout.tile.stages)
        return self.shared + self.layout.barriers + index * (2 * tma.BARRIER_BYTES)

    def _empty(self, turn: Any) -> Int32:
        return self._full(turn) + tma.BARRIER_BYTES

    def _parity(self, turn: Int32) -> Int32:
        return Int32(Uint32(turn) // self.layout.tile.stages & 1)

    def await_earlier_kernels(self, architecture: Architecture) -> None:
        tile = self.layout.tile

        def open_stages() -> None:
            for source in self.sources:
                if source.map is not None:
                    tma.prefetch_map(source.map)
            repeat(
                Int32(0), self.pacing.prefetch, 1, lambda turn: staging.prefetch_boxes(self.sources, self._stage(turn))
            )
            for turn in range(tile.stages):
                tma.make_barrier(self._full(turn), staging.arrivals(self.layout.weights))
                tma.make_barrier(self._empty(turn), tile.consumers // 32)
            tma.publish_barriers()

        def set_up() -> None:
            when(tma.is_elected(), open_stages)
            staging.prefetch_copies(self.sources, self.k_rank)

        self._by_role(lambda: None, set_up)
        cute.arch.barrier()
        await_earlier_kernels(architecture)

    def _by_role(self, consumer: Callable[[], None], producer: Callable[[], None]) -> None:
        is_consumer = cute.arch.make_warp_uniform(cute.arch.thread_idx()[0] >> 5) < self.layout.tile.consumers // 32
        when(is_consumer, consumer, producer)
        cute.arch.sync_warp()

    def _request(self, turn: Int32) -> None:
        earlier = turn - self.pacing.opening
        when((earlier >= 0) & (turn < self.layout.tile.stages), lambda: tma.wait(self._full(earlier), Int32(0)))
        tma.wait(self._empty(turn), self._parity(turn) ^ 1)
        staging.request(self.sources, self._stage(turn), self._slot(turn), self._full(turn), once=True)

    def run(self, prologue: Callable[[], None], consume: Consume) -> None:
        thread = cute.arch.thread_idx()[0]

        def advance(turn: Int32) -> None:
            tma.wait(self._full(turn), self._parity(turn))
            self._consume(consume, turn)
            cute.arch.sync_warp()
            when(thread & 31 == 0, lambda: tma.arrive(self._empty(turn)))

        def consumer() -> None:
            prologue()
            repeat(Int32(0), self._turns, 1, advance)

        def producer() -> None:
            staging.produce(self.layout.weights, lambda: repeat(Int32(0), self._turns, 1, self._request))

        self._by_role(consumer, producer)
