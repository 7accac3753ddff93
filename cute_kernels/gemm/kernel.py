"""Composes a product from its parts."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from cutlass import GridConstant, Int32, Int64, Uint8, cute
from cutlass.experimental.cuda.tensor_map import TensorMap

from cute_kernels.core.control import when
from cute_kernels.gemm import groups, loads, prologues, scheduler, split_k
from cute_kernels.gemm.epilogues import Epilogue
from cute_kernels.gemm.loads import CpAsyncLoader, TmaLoader
from cute_kernels.gemm.mainloop import MainLoop
from cute_kernels.gemm.panel import PATTERN
from cute_kernels.gemm.problem import Arguments, Pacing, Problem
from cute_kernels.gemm.shared import SharedLayout
from cute_kernels.gemm.tile import ProductTile
from cute_kernels.runtime.device import Architecture


@dataclass(frozen=True)
class ProductKernel:
    architecture: Architecture
    problem: Problem
    tile: ProductTile

    @property
    def layout(self) -> SharedLayout:
        return SharedLayout(self.problem, self.tile)

    def argument_types(self) -> list[Any]:
        return self.problem.argument_types()

    @cute.jit
    def __call__(self, stream: Any, arguments: tuple) -> None:
        self._launch(stream, arguments)

    def _launch(self, stream: Any, arguments: tuple) -> None:
        call, tile = Arguments.of(self.problem, arguments), self.tile
        if tile.tma:
            kernel = self.blockops_product(arguments, loads.tensor_maps(self.layout, call))
        else:
            kernel = self.blockops_product_by_cp_async(arguments)
        kernel.launch(
            grid=[scheduler.grid_size(self.problem, tile, call), 1, 1],
            block=[tile.threads, 1, 1],
            smem=self.layout.reserved,
            min_blocks_per_mp=tile.resident or 1,
            # Kernels share a multiprocessor only if they divide its L1 and shared memory alike.
            preferred_smem_carveout=100,
            stream=stream,
            use_pdl=self.architecture.overlaps_launches,
        )

    @cute.kernel
    def blockops_product(self, arguments: tuple, maps: tuple[GridConstant[TensorMap], ...]) -> None:
        self._trace(arguments, maps)

    @cute.kernel
    def blockops_product_by_cp_async(self, arguments: tuple) -> None:
        self._trace(arguments, ())

    def _trace(self, arguments: tuple, maps: Sequence[TensorMap]) -> None:
        problem, tile, layout, call = self.problem, self.tile, self.layout, Arguments.of(self.problem, arguments)
        shared, work = Int32(cute.arch.get_dyn_smem(Uint8, PATTERN).toint()), scheduler.assign(problem, tile, call)
        addresses, pacing = [Int64(each.get_ptr().toint()) for each in maps], Pacing(*call.tuned)

        def loader_of(work: scheduler.Work) -> loads.Loader:
            sources = loads.sources(layout, call, work, addresses)
            return (TmaLoader if tile.tma else CpAsyncLoader)(layout, sources, shared, pacing)

        def multiply() -> None:
            loop, epilogue = MainLoop(layout, self.architecture, work), Epilogue(problem, tile, call, work)
            loader_of(work).run(lambda: prologues.normalize(layout, call, shared), loop.consume)
            split_k.reduce(loop, shared, epilogue)

        exists: Any = True
        if problem.stack is not None and problem.stack.index_is_early:
            work, exists = groups.picked(problem, call, work)
        if self.architecture.overlaps_launches:
            prologues.prefetch_norm_weight(layout, call)
        loader_of(work).await_earlier_kernels(self.architecture)
        if problem.stack is not None and not problem.stack.index_is_early:
            work, exists = groups.picked(problem, call, work)
        when(exists, multiply)
