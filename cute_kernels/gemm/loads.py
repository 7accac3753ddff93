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
    rows = call.rows if layout.problem.stack is None else call.rows // layout.problem.stack.picks_a_row
    return tuple(maps if layout.x_is_resident else [*maps, _x(layout).tensor_map(call.x, rows)])


def sources(layout: SharedLayout, call: Arguments, work: Work, maps: Sequence[Int64]) -> list[Source]:
    found = weight_sources(layout.problem, layout.weights, work, maps)
    if layout.x_is_resident:
        return found
    return [*found, Source(_x(layout), call.x, maps[-1] if maps else None, work.x_row, work.rows)]


@dataclass(frozen=True)
class Loader:
    """A slot is a stage's place in shared memory."""

    layout: SharedLayout
    sources: Sequence[Source]
    shared: Int32
    pacing: Pacing

    def await_earlier_kernels(self, architecture: Architecture) -> None:
        """Before this, a kernel may only prefetch: the one before it may still be writing any operand."""
        raise NotImplementedError

    def run(self, prologue: Callable[[], None], consume: Consume) -> None:
        """The consumers call `prologue` while the first stages are on their way, and then `consume` for each."""
        raise NotImplementedError

    def _slot(self, stage: Int32) -> Int32:
        return self.shared + Int32(Uint32(stage) % self.layout.tile.stages) * self.layout.stage_bytes

    def _consume(self, consume: Consume, stage: Int32) -> None:
        slot, layout = self._slot(stage), self.layout
        consume(stage, slot, self.shared + layout.resident_x(stage) if layout.x_is_resident else slot)


class CpAsyncLoader(Loader):
    """For any GPU and alignment. Rows past the last are left as they were, since they reach no output."""

    def await_earlier_kernels(self, architecture: Architecture) -> None:
        if architecture.overlaps_launches:
            self._prefetch_weights()
        await_earlier_kernels(architecture)

    def _prefetch_weights(self) -> None:
        """The warps take the rows in turn, since a warp issues one row's prefetch at a time."""
        tile, stages = self.layout.tile, self.pacing.prefetch

        def prefetch(source: Source, row: Int32) -> None:
            size = cutlass.min(stages * source.operand.panel.row_bytes, source.operand.row_bytes)
            ptx.prefetch_to_l2(source.row_address(row), Int32(size))

        def each_source() -> None:
            thread = cute.arch.thread_idx()[0]
            first = (thread & 31) * (tile.threads // 32) + (thread >> 5)
            for source in self.sources:
                if source.is_weight and source.operand.alignment == VECTOR_BYTES:
                    repeat(first, source.rows, tile.threads, functools.partial(prefetch, source))

        when(stages > 0, each_source)

    def run(self, prologue: Callable[[], None], consume: Consume) -> None:
        stages = self.layout.tile.stages

        def fetch(stage: Int32) -> None:
            def each_source() -> None:
                for source in self.sources:
                    self._fetch(source, stage)

            when(stage < self.layout.k_stages, each_source)
            cute.arch.cp_async_commit_group()

        def advance(stage: Int32) -> None:
            cute.arch.cp_async_wait_group(stages - 2)
            cute.arch.barrier()
            fetch(stage + (stages - 1))
            self._consume(consume, stage)

        repeat(Int32(0), stages - 1, 1, fetch)
        prologue()
        repeat(Int32(0), self.layout.k_stages, 1, advance)

    def _fetch(self, source: Source, stage: Int32) -> None:
        operand, threads = source.operand, self.layout.tile.threads
        panel, size = operand.panel, operand.alignment
        thread, in_a_row = Uint32(cute.arch.thread_idx()[0]), min(panel.row_bytes // size, threads)
        row, offset = Int32(thread // in_a_row), Int32(thread % in_a_row) * size
        in_row, slot = stage * panel.row_bytes + offset, self._slot(stage)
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

    def _full(self, stage: Any) -> Int32:
        index = Int32(Uint32(stage) % self.layout.tile.stages)
        return self.shared + self.layout.barriers + index * (2 * tma.BARRIER_BYTES)

    def _empty(self, stage: Any) -> Int32:
        return self._full(stage) + tma.BARRIER_BYTES

    def _parity(self, stage: Int32) -> Int32:
        return Int32(Uint32(stage) // self.layout.tile.stages & 1)

    def await_earlier_kernels(self, architecture: Architecture) -> None:
        tile = self.layout.tile

        def open_stages() -> None:
            for source in self.sources:
                if source.map is not None:
                    tma.prefetch_map(source.map)
            repeat(Int32(0), self.pacing.prefetch, 1, lambda stage: staging.prefetch_boxes(self.sources, stage))
            for stage in range(tile.stages):
                tma.make_barrier(self._full(stage), staging.arrivals(self.layout.weights))
                tma.make_barrier(self._empty(stage), tile.consumers // 32)
            tma.publish_barriers()

        def set_up() -> None:
            when(tma.is_elected(), open_stages)
            staging.prefetch_copies(self.sources, Int32(0))

        self._by_role(lambda: None, set_up)
        cute.arch.barrier()
        await_earlier_kernels(architecture)

    def _by_role(self, consumer: Callable[[], None], producer: Callable[[], None]) -> None:
        is_consumer = cute.arch.make_warp_uniform(cute.arch.thread_idx()[0] >> 5) < self.layout.tile.consumers // 32
        when(is_consumer, consumer, producer)
        cute.arch.sync_warp()

    def _request(self, stage: Int32) -> None:
        earlier = stage - self.pacing.opening
        when((earlier >= 0) & (stage < self.layout.tile.stages), lambda: tma.wait(self._full(earlier), Int32(0)))
        tma.wait(self._empty(stage), self._parity(stage) ^ 1)
        staging.request(self.sources, stage, self._slot(stage), self._full(stage), once=True)

    def run(self, prologue: Callable[[], None], consume: Consume) -> None:
        thread = cute.arch.thread_idx()[0]

        def advance(stage: Int32) -> None:
            tma.wait(self._full(stage), self._parity(stage))
            self._consume(consume, stage)
            cute.arch.sync_warp()
            when(thread & 31 == 0, lambda: tma.arrive(self._empty(stage)))

        def consumer() -> None:
            prologue()
            repeat(Int32(0), self.layout.k_stages, 1, advance)

        def producer() -> None:
            staging.produce(self.layout.weights, lambda: repeat(Int32(0), self.layout.k_stages, 1, self._request))

        self._by_role(consumer, producer)
