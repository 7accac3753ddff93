"""The weight is the tensor cores' wide operand, and is read once, in the layout in which it is stored.

A product does not care in which order K is walked. So a thread decodes whatever 32 codes lie side by side, and loads
the values of x that go with them.
"""

import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import cutlass
import torch
from cutlass import Float32, Int32, Int64, Uint8, Uint32, cute

from cute_kernels.core import ptx
from cute_kernels.core.control import await_earlier_kernels, repeat, when
from cute_kernels.core.numbers import ELEMENT_TYPES, elements, fragment_of, narrow, pairwise
from cute_kernels.core.tile import ceil_div, load_vector, store_vector
from cute_kernels.nvfp4_linear import decode
from cute_kernels.nvfp4_linear.staging import Feed
from cute_kernels.nvfp4_linear.tile import BAND, GROUP, STEP, ProductTile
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
        return _Arguments(*arguments[-2:], *arguments[:-2])


class _Thread(NamedTuple):
    # Its warp's first row of the weight in the block, and its warp's place along K.
    first_output: Int32
    share: Int32
    # Its row in a band or group, and its place among that row's four threads.
    row: Int32
    quarter: Int32


@dataclass(frozen=True)
class ProductKernel:
    architecture: Architecture
    tile: ProductTile
    dtype: torch.dtype
    bias_dtype: torch.dtype | None
    width: int
    # Of the rows of the codes, the scales and x.
    alignments: tuple[int, ...]
    # How many outputs one store takes: 4, or 1.
    vector: int

    def argument_types(self) -> list[Any]:
        return [Int64] * (len(_Arguments._fields) - (self.bias_dtype is None))

    @cute.jit
    def __call__(self, stream: Any, arguments: tuple) -> None:
        self.blockops_nvfp4_linear(arguments).launch(
            grid=[self._blocks(arguments), 1, 1],
            block=[self.tile.threads, 1, 1],
            cluster=self._cluster(),
            smem=self.tile.shared_bytes,
            min_blocks_per_mp=self.tile.blocks,
            stream=stream,
            use_pdl=self.architecture.overlaps_launches,
        )

    @cute.kernel
    def blockops_nvfp4_linear(self, arguments: tuple) -> None:
        self._trace(_Arguments.of(arguments))

    def _cluster(self) -> list[int] | None:
        return [self.tile.parts, 1, 1] if self.tile.parts > 1 else None

    def _blocks(self, arguments: Sequence[Int64]) -> Int32:
        call, tile = _Arguments.of(arguments), self.tile
        return Int32(ceil_div(call.rows, tile.rows) * ceil_div(call.outputs, tile.outputs) * tile.parts)

    def _trace(self, call: _Arguments) -> None:
        tile, thread, block = self.tile, Uint32(cute.arch.thread_idx()[0]), Uint32(cute.arch.block_idx()[0])
        warp = thread // 32
        own = _Thread(
            *map(Int32, (warp % tile.across * (tile.bands * BAND), warp // tile.across, thread % 32 // 4, thread % 4))
        )
        # Blocks that read the same weights run together, so that all but one find them in L2.
        part, row_tiles = Int32(block % tile.parts), ceil_div(Uint32(call.rows), tile.rows)
        first_row = Int64(block // tile.parts % row_tiles) * tile.rows
        first_output = Int64(block // tile.parts // row_tiles) * tile.outputs
        outputs, rows = (first_output, Int32(call.outputs - first_output)), (first_row, Int32(call.rows - first_row))
        feeds = [
            Feed(panel, tile.threads, address + first * row_bytes, row_bytes, alignment, left, hint)
            for panel, address, row_bytes, alignment, (first, left), hint in zip(
                tile.panels,
                (call.data, call.scales, call.x),
                (self.width // 2, self.width // 16, self.width * 2),
                self.alignments,
                (outputs, outputs, rows),
                (tile.hint, tile.hint, ""),
                strict=True,
            )
        ]
        shared = Int32(cute.arch.get_dyn_smem(Uint8, 128).toint())
        for feed in feeds[:2] if self.architecture.overlaps_launches else ():
            feed.prefetch(ceil_div(tile.prefetch, tile.depth), part, tile.parts)
        await_earlier_kernels(self.architecture)
        global_scale = load_vector(Float32, call.global_scale, 1)[0]
        sums = self._sums(own, feeds, shared, part)
        self._share(own, sums, shared)
        self._finish(call, global_scale, shared, part, rows, outputs)

    def _sums(self, own: _Thread, feeds: Sequence[Feed], shared: Int32, part: Int32) -> list[list[cute.Tensor]]:
        tile, stages = self.tile, ceil_div(self.width, self.tile.depth)
        turns = stages // tile.parts if stages % tile.parts == 0 else ceil_div(stages - part, tile.parts)
        sums = [[fragment_of([Float32(0.0)] * 4, Float32) for _ in range(tile.groups)] for _ in range(tile.bands)]

        def slot(turn: Any) -> Int32:
            return shared + Int32(Uint32(turn) % tile.stages) * tile.stage_bytes

        def fetch(turn: Any) -> None:
            def each_operand() -> None:
                for feed in feeds:
                    feed.fetch(part + turn * tile.parts, slot(turn))

            when(turn < turns, each_operand)
            cute.arch.cp_async_commit_group()

        def take(turn: Int32) -> None:
            cute.arch.cp_async_wait_group(tile.stages - 2)
            cute.arch.barrier()
            fetch(turn + (tile.stages - 1))
            for step in range(tile.steps):
                self._step(own, slot(turn), step, sums)

        repeat(Int32(0), tile.stages - 1, 1, fetch)
        repeat(Int32(0), turns, 1, take)
        return sums

    def _step(self, own: _Thread, slot: Int32, step: int, sums: list[list[cute.Tensor]]) -> None:
        tile, dtype, (data, scales, x) = self.tile, ELEMENT_TYPES[self.dtype], self.tile.panels
        row, value, more = own.first_output + own.row, own.share * STEP + own.quarter * 32, step * tile.along * STEP
        halves = range(0, tile.bands * BAND, BAND // 2)
        codes = [ptx.load_shared(slot + data.place(row, value >> 1, half, more // 2), 16) for half in halves]
        packed = [ptx.load_shared(slot + scales.place(row, value >> 4, half, more // 16), 2)[0] for half in halves]
        factors = [decode.scale_pair(each, dtype, self.architecture) for each in packed]
        x_row = own.row & tile.rows - 1 if tile.rows < GROUP else own.row

        def weights(half: int, word: int) -> list[Uint32]:
            pairs = decode.code_pairs(codes[half][word], dtype, tile.neighbours)
            return [ptx.scale_pair(pair, factors[half], word // 2, dtype) for pair in pairs]

        for word in range(4):
            places = (x.place(x_row, 2 * value, group * GROUP, 2 * more + 16 * word) for group in range(tile.groups))
            values = [ptx.load_shared(slot + place, 16) for place in places]
            values = values if tile.neighbours else list(map(decode.four_apart, values))
            for band, band_sums in enumerate(sums):
                upper, lower = weights(2 * band, word), weights(2 * band + 1, word)
                for at in (0, 2):
                    wide = upper[at], lower[at], upper[at + 1], lower[at + 1]
                    for narrow_operand, four in zip(values, band_sums, strict=True):
                        results = ptx.multiply_tiles(wide, narrow_operand[at : at + 2], elements(four), dtype)
                        for index, result in enumerate(results):
                            four[index] = result

    def _share(self, own: _Thread, sums: list[list[cute.Tensor]], shared: Int32) -> None:
        tile = self.tile
        start = shared + tile.sum_place(own.share, 2 * own.quarter, own.first_output + own.row)
        cute.arch.barrier()
        for band, band_sums in enumerate(sums):
            for group, four in enumerate(band_sums):
                for index, value in enumerate(elements(four)):
                    place = start + tile.sum_place(0, group * GROUP + index % 2, band * BAND + index // 2 * (BAND // 2))
                    store = functools.partial(ptx.store_shared, place, value.bitcast(Uint32))
                    when(tile.rows >= GROUP or 2 * own.quarter + index % 2 < tile.rows, store)
        self._meet()

    def _meet(self) -> None:
        if self.tile.parts > 1:
            cute.arch.cluster_arrive()
            cute.arch.cluster_wait()
        else:
            cute.arch.barrier()

    def _finish(
        self, call: _Arguments, global_scale: Float32, shared: Int32, part: Int32, rows: Any, outputs: Any
    ) -> None:
        """Add the warps' and blocks' sums in a fixed order. A thread takes four neighbouring outputs at a time."""
        tile, (first_row, rows_left), (first_output, outputs_left) = self.tile, rows, outputs
        split, fours = tile.parts > 1, tile.outputs // 4
        blocks = [ptx.in_block_of_cluster(shared, rank) for rank in range(tile.parts)] if split else [shared]

        def write(index: Int32) -> None:
            row, output = Int32(Uint32(index) // fours), Int32(Uint32(index) % fours) * 4
            places = [block + tile.sum_place(share, row, output) for block in blocks for share in range(tile.along)]
            terms = zip(*(ptx.load_shared(place, 16, in_cluster=split) for place in places), strict=True)
            totals = [pairwise(operator.add, [word.bitcast(Float32) for word in each]) for each in terms]
            column, results = first_output + Int64(output), []
            for place, total in enumerate(totals):
                bias = self._bias(call, column + place, output + place < outputs_left)
                results.append(ptx.fma(total * decode.SHORTFALL, global_scale, bias))
            target = call.y + ((first_row + Int64(row)) * call.outputs + column) * 2
            for place in range(0, 4, self.vector):
                fragment = narrow(results[place : place + self.vector], ELEMENT_TYPES[self.dtype])
                store_vector(fragment, target + 2 * place, output + place < outputs_left)

        # Warps of the cluster's blocks take turns, so that all share even a little work.
        thread = cute.arch.thread_idx()[0]
        first = ((thread >> 5) * tile.parts + part) * 32 + (thread & 31)
        repeat(first, cutlass.min(rows_left, tile.rows) * fours, tile.parts * tile.threads, write)
        if split:
            # A block's shared memory must outlast its readers.
            cute.arch.cluster_arrive_relaxed()
            cute.arch.cluster_wait()

    def _bias(self, call: _Arguments, column: Int64, inside: Any) -> Float32:
        if self.bias_dtype is None:
            return Float32(0.0)
        address = call.bias + column * self.bias_dtype.itemsize
        return load_vector(ELEMENT_TYPES[self.bias_dtype], address, 1, inside)[0].to(Float32)
