"""The weight is the tensor cores' wide operand, and is read once, in the layout in which it is stored."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from cutlass import Float32, GridConstant, Int32, Int64, Uint8, Uint32, cute
from cutlass.experimental.cuda.tensor_map import TensorMap

from cute_kernels.core import ptx
from cute_kernels.core.control import await_earlier_kernels, repeat, when
from cute_kernels.core.numbers import ELEMENT_TYPES, narrow, pairwise
from cute_kernels.core.tile import ceil_div, load_vector, store_vector
from cute_kernels.gemm.decode import SHORTFALL
from cute_kernels.gemm.pipelines import EnginePipeline, Pipeline, Source, ThreadPipeline
from cute_kernels.gemm.tile import PATTERN, ProductTile
from cute_kernels.gemm.warp import Warp
from cute_kernels.runtime.device import Architecture


class _Arguments(NamedTuple):
    rows: Int64
    outputs: Int64
    x: Int64
    data: Int64
    scales: Int64
    global_scale: Int64
    y: Int64
    bias: Any = None

    @staticmethod
    def of(arguments: Sequence[Int64]) -> "_Arguments":
        """The launcher takes the addresses first."""
        return _Arguments(*arguments[-2:], *arguments[:-2])


@dataclass(frozen=True)
class ProductKernel:
    architecture: Architecture
    tile: ProductTile
    dtype: torch.dtype
    bias_dtype: torch.dtype | None
    width: int
    # How many outputs one store takes: 4, or 1.
    vector: int
    inverse: bool

    def argument_types(self) -> list[Any]:
        return [Int64] * (len(_Arguments._fields) - (self.bias_dtype is None))

    @cute.jit
    def __call__(self, stream: Any, arguments: tuple) -> None:
        self._launch(stream, arguments)

    def _launch(self, stream: Any, arguments: tuple) -> None:
        call, tile = _Arguments.of(arguments), self.tile
        if tile.by_engine:
            maps = [source.tensor_map() for source in self._sources(call)]
            kernel = self.blockops_nvfp4_linear(arguments, *maps)
        else:
            kernel = self.blockops_nvfp4_linear_by_threads(arguments)
        kernel.launch(
            grid=[Int32(ceil_div(call.rows, tile.rows) * ceil_div(call.outputs, tile.outputs) * tile.parts), 1, 1],
            block=[tile.threads, 1, 1],
            cluster=[tile.parts, 1, 1] if tile.parts > 1 else None,
            smem=tile.shared_bytes,
            min_blocks_per_mp=1,
            stream=stream,
            use_pdl=self.architecture.overlaps_launches,
        )

    @cute.kernel
    def blockops_nvfp4_linear(
        self,
        arguments: tuple,
        data: GridConstant[TensorMap],
        scales: GridConstant[TensorMap],
        x: GridConstant[TensorMap],
    ) -> None:
        self._trace(_Arguments.of(arguments), (data, scales, x))

    @cute.kernel
    def blockops_nvfp4_linear_by_threads(self, arguments: tuple) -> None:
        self._trace(_Arguments.of(arguments), ())

    def _sources(self, call: _Arguments, first_row: Any = 0, first_output: Any = 0) -> list[Source]:
        (data, scales, x), width = self.tile.panels, self.width
        return [
            Source(data, call.data, call.outputs, width // 2, True, first_output),
            Source(scales, call.scales, call.outputs, width // 16, True, first_output),
            Source(x, call.x, call.rows, 2 * width, False, first_row),
        ]

    def _trace(self, call: _Arguments, maps: Sequence[TensorMap]) -> None:
        tile, block = self.tile, Uint32(cute.arch.block_idx()[0])
        # Blocks that read the same weights run together, so that all but one find them in L2.
        cluster, row_tiles = block // tile.parts, Uint32(call.rows + (tile.rows - 1)) // tile.rows
        first_row, first_output = Int64(cluster % row_tiles) * tile.rows, Int64(cluster // row_tiles) * tile.outputs
        sources = self._sources(call, first_row, first_output)
        common = tile, sources, Int32(cute.arch.get_dyn_smem(Uint8, PATTERN).toint()), Int32(block % tile.parts)
        addresses = [Int64(each.get_ptr().toint()) for each in maps]
        pipeline = EnginePipeline(*common, addresses) if tile.by_engine else ThreadPipeline(*common)
        warp = Warp(tile, ELEMENT_TYPES[self.dtype], self.architecture)
        if self.architecture.overlaps_launches:
            pipeline.prefetch_weights()
        pipeline.prepare()
        await_earlier_kernels(self.architecture)
        global_scale = load_vector(Float32, call.global_scale, 1)[0]
        global_scale = ptx.divide(1.0, global_scale) if self.inverse else global_scale
        pipeline.run(warp.take)
        cute.arch.barrier()
        when(warp.share < tile.along, lambda: warp.leave_sums(pipeline.shared))
        if tile.parts > 1:
            cute.arch.cluster_arrive()
            cute.arch.cluster_wait()
            self._finish(call, global_scale, pipeline)
            # A block's shared memory must outlast its readers.
            cute.arch.cluster_arrive_relaxed()
            cute.arch.cluster_wait()
        else:
            cute.arch.barrier()
            self._finish(call, global_scale, pipeline)

    def _finish(self, call: _Arguments, global_scale: Float32, pipeline: Pipeline) -> None:
        """Add the warps' and blocks' sums in a fixed order. A thread takes four neighbouring outputs at a time."""
        tile, (weight, _, x), shared = self.tile, pipeline.sources, pipeline.shared
        split, fours = tile.parts > 1, tile.outputs // 4
        blocks = [ptx.in_block_of_cluster(shared, rank) for rank in range(tile.parts)] if split else [shared]

        def write(index: Int32) -> None:
            row, output = Int32(Uint32(index) // fours), Int32(Uint32(index) % fours) * 4
            places = [block + tile.sum_place(share, row, output) for block in blocks for share in range(tile.along)]
            terms = zip(*(ptx.load_shared(place, 16, in_cluster=split) for place in places), strict=True)
            totals = [pairwise(operator.add, [word.bitcast(Float32) for word in each]) for each in terms]
            column, inside = weight.first_row + Int64(output), [output + at < weight.rows_left for at in range(4)]
            results = [
                ptx.fma(total * SHORTFALL, global_scale, self._bias(call, column + at, inside[at]))
                for at, total in enumerate(totals)
            ]
            target = call.y + ((x.first_row + Int64(row)) * call.outputs + column) * 2
            for at in range(0, 4, self.vector):
                fragment = narrow(results[at : at + self.vector], ELEMENT_TYPES[self.dtype])
                store_vector(fragment, target + 2 * at, inside[at])

        # Warps of the cluster's blocks take turns, so that all share even a little work.
        thread = cute.arch.thread_idx()[0]
        first = ((thread >> 5) * tile.parts + pipeline.part) * 32 + (thread & 31)
        repeat(first, x.rows_left * fours, tile.parts * tile.threads, write)

    def _bias(self, call: _Arguments, column: Int64, inside: Any) -> Float32:
        if self.bias_dtype is None:
            return Float32(0.0)
        address = call.bias + column * self.bias_dtype.itemsize
        return load_vector(ELEMENT_TYPES[self.bias_dtype], address, 1, inside)[0].to(Float32)
