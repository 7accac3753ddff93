"""Composes a product of many rows from its parts."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

from cutlass import GridConstant, Int32, Int64, Uint8, Uint32, cute
from cutlass.experimental.cuda.tensor_map import TensorMap

from cute_kernels.core import ptx, tma
from cute_kernels.core.control import await_earlier_kernels, when
from cute_kernels.gemm import staging
from cute_kernels.gemm.many_rows.epilogue import Epilogue
from cute_kernels.gemm.many_rows.mainloop import MainLoop
from cute_kernels.gemm.many_rows.producer import Pacing, Producer, tensor_maps
from cute_kernels.gemm.many_rows.ring import Ring
from cute_kernels.gemm.many_rows.scheduler import Schedule, Scheduler, Segment
from cute_kernels.gemm.many_rows.stream_k import Exchange
from cute_kernels.gemm.many_rows.tile import PARTS, RingLayout, WideTile
from cute_kernels.gemm.panel import PATTERN
from cute_kernels.gemm.problem import Arguments, Problem
from cute_kernels.gemm.weights import Fp4Format
from cute_kernels.gemm.weights.fp4 import ENTRY_BYTES, TABLE_ENTRIES
from cute_kernels.runtime.device import Architecture

# By the number of consumer warpgroups: a consumer's registers, and a producer's.
_REGISTERS = {2: (232, 40), 3: (152, 56), 4: (104, 64)}


@dataclass(frozen=True)
class ManyRowsKernel:
    architecture: Architecture
    problem: Problem
    tile: WideTile

    @property
    def layout(self) -> RingLayout:
        return RingLayout(self.problem, self.tile)

    def argument_types(self) -> list[Any]:
        """The address of the scratch memory comes first, and the pacing last."""
        return [Int64, *self.problem.argument_types(), *[Int32] * len(Pacing._fields)]

    def _parts(self, arguments: tuple) -> tuple[Int64, Arguments, Pacing]:
        end = -len(Pacing._fields)
        return arguments[0], Arguments.of(self.problem, arguments[1:end]), Pacing(*arguments[end:])

    @cute.jit
    def __call__(self, stream: Any, arguments: tuple) -> None:
        self._launch(stream, arguments)

    def _launch(self, stream: Any, arguments: tuple) -> None:
        (_, call, _), tile = self._parts(arguments), self.tile
        self.blockops_many_rows(arguments, tensor_maps(self.layout, call)).launch(
            grid=[Schedule(*call.tuned).clusters * tile.cluster, 1, 1],
            block=[tile.threads, 1, 1],
            cluster=[tile.cluster, 1, 1] if tile.cluster > 1 else None,
            smem=self.layout.size,
            min_blocks_per_mp=1,
            stream=stream,
            use_pdl=True,
        )

    @cute.kernel
    def blockops_many_rows(self, arguments: tuple, maps: tuple[GridConstant[TensorMap], ...]) -> None:
        self._trace(arguments, maps)

    def _trace(self, arguments: tuple, maps: Sequence[TensorMap]) -> None:
        layout, tile, (scratch, call, pacing) = self.layout, self.tile, self._parts(arguments)
        shared, thread = Int32(cute.arch.get_dyn_smem(Uint8, PATTERN).toint()), cute.arch.thread_idx()[0]
        weights = Ring(
            shared + layout.weight_ring, layout.weights[-1].end, tile.weight_stages, shared + layout.weight_barriers
        )
        x = Ring(shared + layout.x_ring, layout.x.size, layout.x_stages, shared + layout.x_barriers)
        warp, map_addresses = cute.arch.make_warp_uniform(thread >> 5), [Int64(each.get_ptr().toint()) for each in maps]
        (consumer_registers, producer_registers), is_dense = _REGISTERS[tile.warpgroups], self.problem.stack is None

        def make_barriers() -> None:
            weights.set_up(staging.arrivals(layout.weights), tile.warps)
            x.set_up(1, tile.warps * tile.cluster)
            tma.publish_barriers()

        def prefetch() -> None:
            for each in map_addresses:
                tma.prefetch_map(each)
            # Which weights a grouped product needs is a result of the kernel before it.
            if is_dense:
                Producer(layout, Scheduler(layout, call), map_addresses, pacing).prefetch()

        def fill_table() -> None:
            entry = cast(Fp4Format, self.problem.weights).table_entry(Uint32(thread))
            ptx.store_shared_words(shared + thread * ENTRY_BYTES, entry)

        def consume() -> None:
            cute.arch.setmaxregister_increase(consumer_registers)
            loop = MainLoop(layout, self.architecture, shared, weights, x)
            exchange = Exchange(loop, scratch)
            when(is_dense and Schedule(*call.tuned).shared_tiles > 0, exchange.lower_flags)

            def take(segment: Segment) -> None:
                epilogue = Epilogue(loop, call, segment.work)
                factors = loop.run(segment)
                epilogue(factors, exchange(segment) if is_dense else [True] * PARTS)

            Scheduler(layout, call).each_segment(take)

        def produce() -> None:
            cute.arch.setmaxregister_decrease(producer_registers)
            producer = Producer(layout, Scheduler(layout, call), map_addresses, pacing)
            when(warp == tile.warps, lambda: producer.load_weights(weights, shared))
            when(warp == tile.warps + 1, lambda: producer.load_x(x))

        when(thread == 0, make_barriers)
        when(warp == tile.warps, prefetch)
        when(self.problem.has_fp8_x and thread < TABLE_ENTRIES, fill_table)
        self._meet()
        await_earlier_kernels(self.architecture)
        when(warp < tile.warps, consume, produce)
        # A CTA's barriers must outlast the arrivals of the others.
        when(tile.cluster > 1, self._meet)

    def _meet(self) -> None:
        if self.tile.cluster > 1:
            cute.arch.sync_warp()
            cute.arch.cluster_arrive()
            cute.arch.cluster_wait()
        else:
            cute.arch.barrier()
