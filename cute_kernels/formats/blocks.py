"""What the formats with a scale for each block of a row share."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from cutlass import Float32, Uint32, cute

from cute_kernels.core import ptx
from cute_kernels.core.control import select, when
from cute_kernels.core.numbers import bytes_of, largest_magnitude, narrow, words
from cute_kernels.core.operands import Role, Rows
from cute_kernels.core.reduce import across_threads
from cute_kernels.core.stages import Emit, Encoder, Producer
from cute_kernels.core.tile import Lane, ceil_div
from cute_kernels.formats.scale_layouts import SWIZZLED_ROWS, ScaleArray
from cute_kernels.runtime.device import Architecture

CHUNK = 16
larger_or_nan = functools.partial(ptx.larger, spread_nan=True)

# A chunk's codes, as words, and its block's scale.
Encoded = tuple[Sequence[Uint32], Any]


def block_maxima(lane: Lane, chunks: Sequence[cute.Tensor], block: int, architecture: Architecture) -> list[Float32]:
    """For each chunk, the largest magnitude of its block, or NaN. A block lies in neighbouring threads, then steps."""
    threads = min(block // CHUNK, lane.tile.threads)
    steps = block // CHUNK // threads
    own = [largest_magnitude(chunk, architecture) for chunk in chunks]
    by_block = [functools.reduce(larger_or_nan, own[start : start + steps]) for start in range(0, len(own), steps)]
    by_block = [across_threads(larger_or_nan, largest, threads) for largest in by_block]
    return [by_block[step // steps] for step in range(len(own))]


def zero_unless(condition: Any, codes: Sequence[Uint32]) -> list[Uint32]:
    return [select(condition, word, Uint32(0)) for word in codes]


class BlockEncoder(Encoder):
    """Its tensors are the data and the scales, and then any that `encode` takes."""

    chunk = CHUNK
    block: ClassVar[int]
    # Values to a byte of data.
    packing: int
    scale_layout: str

    def encode(
        self, chunks: Sequence[cute.Tensor], largest: Sequence[Float32], architecture: Architecture, *parameters: Any
    ) -> list[Encoded]:
        raise NotImplementedError

    def roles(self) -> tuple[Role, ...]:
        return Role.OUTPUT_ROWS, Role.ADDRESS

    def row_multiple(self) -> int:
        return SWIZZLED_ROWS if self.scale_layout == "swizzled" else 1

    def interleaves_rows(self) -> bool:
        return self.scale_layout != "row"

    def scale_array(self, scales: Rows, row_count: Any, width: Any) -> ScaleArray:
        return ScaleArray(scales, self.scale_layout, row_count, ceil_div(width, self.block))

    def pad(self, lane: Lane, data: Rows, scales: Rows, *parameters: Any) -> None:
        if self.scale_layout == "swizzled":
            self.scale_array(scales, lane.row_count, lane.tile.width).zero_swizzled_padding(lane)

    def emitter(self, architecture: Architecture, data: Rows, scales: Rows, *parameters: Any) -> Emit:
        # Loaded now, to arrive with the rows.
        parameters = tuple(each.first() if isinstance(each, Rows) else each for each in parameters)

        def emit(lane: Lane, chunks: Sequence[cute.Tensor]) -> None:
            largest = block_maxima(lane, chunks, self.block, architecture)
            encoded = self.encode(chunks, largest, architecture, *parameters)
            lane.store(data, [bytes_of(codes) for codes, _ in encoded], self.packing)
            self.store_scales(lane, self.scale_array(scales, lane.row_count, lane.tile.width), encoded)

        return emit

    def store_scales(self, lane: Lane, array: ScaleArray, encoded: Sequence[Encoded]) -> None:
        for step, (_, scale) in enumerate(encoded):
            column = lane.column(step)
            leads = self.block == CHUNK or column % self.block == 0
            write = functools.partial(array.write, lane.row, column // self.block, scale)
            when(lane.has_row & lane.within_row(step) & leads, write)


@dataclass(frozen=True)
class BlockDecoder(Producer):
    """Its tensors are the data and the scales. Its other arguments go to `scales_of_row` and `factor`."""

    decodes = True
    block: ClassVar[int]

    def scales_of_row(self, lane: Lane, scales: Rows, *parameters: Any) -> cute.Tensor:
        raise NotImplementedError

    def factor(self, scale: Any, *parameters: Any) -> Float32:
        raise NotImplementedError

    def prepared(self, *parameters: Any) -> tuple[Any, ...]:
        return parameters

    def values(self, word: Uint32, count: int) -> list[Float32]:
        raise NotImplementedError

    def prefetch(self, lane: Lane, ahead: int, data: Rows, *rest: Any) -> None:
        lane.prefetch(data, self.packing, ahead)

    def produce(self, lane: Lane, emit: Emit, dtype: Any, data: Rows, scales: Rows, *parameters: Any) -> None:
        parameters = self.prepared(*(each.first() if isinstance(each, Rows) else each for each in parameters))
        row, tile = self.scales_of_row(lane, scales, *parameters), lane.tile
        columns = [select(lane.within_row(step), lane.column(step), 0) for step in range(tile.steps)]
        own_scales = [row[column // self.block] for column in columns]
        fragments = []
        for codes, scale in zip(lane.load(data, self.packing), own_scales, strict=True):
            factor, count = self.factor(scale, *parameters), min(4 * self.packing, tile.chunk)
            values = [value * factor for word in words(codes) for value in self.values(word, count)]
            fragments.append(narrow(values, dtype))
        emit(lane, fragments)


@dataclass(frozen=True)
class ByteScaleDecoder(BlockDecoder):
    """For scale bytes that lie by row, with any row strides, or swizzled."""

    scale_layout: str

    def roles(self) -> tuple[Role, ...]:
        return Role.INPUT_ROWS, Role.INPUT_ROWS if self.scale_layout == "row" else Role.WHOLE

    def scales_of_row(self, lane: Lane, scales: Rows, *parameters: Any) -> cute.Tensor:
        columns = lane.tile.width // self.block
        if self.scale_layout == "row":
            return cute.make_tensor(scales.pointer(lane.readable_row), cute.make_layout(columns))
        return ScaleArray(scales, self.scale_layout, lane.row_count, columns).of_row(lane.readable_row)
