from dataclasses import dataclass
from typing import Any

from cutlass import Int32, Uint8, Uint32, cute

from cute_kernels.attention.combine import Combiner, open_inbox
from cute_kernels.attention.loads import KEYS, VALUES, CacheLoader
from cute_kernels.attention.new_tokens import NewTokens
from cute_kernels.attention.problem import Problem, SharedLayout, Tile
from cute_kernels.attention.softmax import RunningSoftmax
from cute_kernels.attention.unit import Span, Unit
from cute_kernels.core.control import await_earlier_kernels, repeat, when
from cute_kernels.runtime.device import Architecture

# A warp starts this many chunks on their way to L2 while the kernel before this one finishes.
_PREFETCHED_TURNS = 2


@dataclass(frozen=True)
class _Program:
    architecture: Architecture
    problem: Problem
    tile: Tile

    @property
    def layout(self) -> SharedLayout:
        return SharedLayout(self.problem, self.tile)

    def argument_types(self) -> list[Any]:
        return self.problem.argument_types()

    def _units(self, arguments: tuple) -> Int32:
        call = self.problem.bind(arguments)[1]
        return self.problem.units(call.batch, call.kv_heads, call.tokens)


class AttentionKernel(_Program):
    @cute.jit
    def __call__(self, stream: Any, arguments: tuple) -> None:
        self._launch(stream, arguments)

    def _launch(self, stream: Any, arguments: tuple) -> None:
        self.blockops_decode_attention(arguments).launch(
            grid=[self._units(arguments) * self.tile.splits, 1, 1],
            block=[self.tile.threads, 1, 1],
            cluster=[self.tile.splits, 1, 1] if self.tile.in_cluster else None,
            smem=self.layout.size,
            min_blocks_per_mp=1,
            # As the products do, which can then start beside it.
            preferred_smem_carveout=100,
            stream=stream,
            use_pdl=self.architecture.overlaps_launches,
        )

    @cute.kernel
    def blockops_decode_attention(self, arguments: tuple) -> None:
        self._trace(arguments)

    def _trace(self, arguments: tuple) -> None:
        layout, tile, (tensors, call) = self.layout, self.tile, self.problem.bind(arguments)
        block, warp = Uint32(cute.arch.block_idx()[0]), cute.arch.make_warp_uniform(cute.arch.thread_idx()[0] >> 5)
        unit, split = Unit.of(self.problem, call, block // tile.splits), Int32(block % tile.splits)
        shared, takes_new_keys = Int32(cute.arch.get_dyn_smem(Uint8, 16).toint()), split == tile.splits - 1
        if tile.in_cluster:
            open_inbox(layout, shared, split)
        if self.architecture.overlaps_launches:
            # The lengths may not be written yet. A wrong guess only prefetches the wrong keys.
            guess = CacheLoader(
                layout, tensors, call, unit, Span.of(call, Span.counts(tensors, unit)), shared, split, warp
            )
            for turn in range(_PREFETCHED_TURNS):
                guess.prefetch(turn)
            when(tile.in_cluster, cute.arch.cluster_wait)
            cute.arch.griddepcontrol_wait()
        counts, new_tokens = Span.counts(tensors, unit), NewTokens(layout, tensors, call, unit, warp, takes_new_keys)
        loader = CacheLoader(layout, tensors, call, unit, Span.of(call, counts), shared, split, warp)
        self._release_after(loader, tile.stages)
        for turn in range(tile.stages):
            loader.fetch(KEYS, turn)
            loader.fetch(VALUES, turn)
        new_tokens.store(shared, loader.span)
        cute.arch.barrier()
        # The last warp of all has the fewest chunks.
        self._attend(loader, takes_new_keys & (warp == tile.warps - 1)).publish(shared + layout.stage(warp, 0))
        cute.arch.barrier()
        Combiner(layout, tensors, call, block // tile.splits, unit, loader.span.fits).finish(shared, split)

    def _release_after(self, loader: CacheLoader, requested: Any) -> None:
        """Once the last keys are on their way, the next kernel may have the memory for its prefetch."""
        if self.architecture.overlaps_launches:
            when(requested >= loader.turns, cute.arch.griddepcontrol_launch_dependents)

    def _attend(self, loader: CacheLoader, takes_new_keys: Any) -> RunningSoftmax:
        layout, call, span, shared = self.layout, loader.call, loader.span, loader.shared
        softmax = RunningSoftmax(layout, call, shared)
        tokens = [loader.unit.token(row) for row in softmax.rows]
        earliest = [span.earliest(call, token) for token in tokens]

        def new_chunk() -> None:
            visible = [(first - span.length, token + 1) for first, token in zip(earliest, tokens, strict=True)]
            probabilities = softmax.probabilities(softmax.scores(shared + layout.new_keys, call.tokens), visible)
            softmax.add_values(probabilities, shared + layout.new_values, call.tokens)

        def cached_chunk(turn: Int32) -> None:
            first_key, later = loader.first_key(turn), turn + self.tile.stages
            loader.await_oldest()
            scores = softmax.scores(loader.address(KEYS, turn))
            cute.arch.sync_warp()
            loader.fetch(KEYS, later)
            visible = [(first - first_key, span.length - first_key) for first in earliest]
            probabilities = softmax.probabilities(scores, visible)
            loader.await_oldest()
            softmax.add_values(probabilities, loader.address(VALUES, turn))
            cute.arch.sync_warp()
            loader.fetch(VALUES, later)
            self._release_after(loader, later + 1)

        when(takes_new_keys, new_chunk)
        repeat(Int32(0), loader.turns, 1, cached_chunk)
        return softmax


class CombineKernel(_Program):
    """Follows `AttentionKernel` where the CTAs of a unit cannot form a cluster."""

    @cute.jit
    def __call__(self, stream: Any, arguments: tuple) -> None:
        self.blockops_combine_attention(arguments).launch(
            grid=[self._units(arguments), 1, 1],
            block=[self.tile.threads, 1, 1],
            stream=stream,
            use_pdl=self.architecture.overlaps_launches,
        )

    @cute.kernel
    def blockops_combine_attention(self, arguments: tuple) -> None:
        self._trace(arguments)

    def _trace(self, arguments: tuple) -> None:
        (tensors, call), block = self.problem.bind(arguments), Uint32(cute.arch.block_idx()[0])
        unit = Unit.of(self.problem, call, block)
        await_earlier_kernels(self.architecture)
        fits = Span.of(call, Span.counts(tensors, unit)).fits
        Combiner(self.layout, tensors, call, block, unit, fits).finish_from_scratch()
