"""FP8 with a scale for each 128 values of a row, for each 128 such rows, or for each whole row."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from cutlass import Float32, Int64, Uint8, Uint32, Uint64, cute

from cute_kernels.core import ptx
from cute_kernels.core.control import select, when
from cute_kernels.core.numbers import bytes_of, fragment_of, largest_magnitude, pairwise, widen
from cute_kernels.core.operands import Role, Rows, global_pointer
from cute_kernels.core.reduce import across_threads
from cute_kernels.core.stages import Produce
from cute_kernels.core.tile import Lane, ceil_div
from cute_kernels.formats import float8
from cute_kernels.formats.blocks import BlockDecoder, BlockEncoder, Encoded, larger_or_nan, zero_unless
from cute_kernels.formats.scale_layouts import ScaleArray
from cute_kernels.runtime.device import Architecture

BLOCK = 128
_LARGEST_FACTOR = float.fromhex("0x1.FEp127")


@dataclass(frozen=True)
class Encode(BlockEncoder):
    dtype: torch.dtype
    scale_layout: str
    scale_format: str
    block = BLOCK
    packing = 1
    scalar_types = (Float32,)

    def scale_array(self, scales: Rows, row_count: Any, width: Any) -> ScaleArray:
        return replace(super().scale_array(scales, row_count, width), packed=self.scale_format == "ue8m0")

    def encode(
        self, chunks: Sequence[cute.Tensor], largest: Sequence[Float32], architecture: Architecture, eps: Float32
    ) -> list[Encoded]:
        scalings = [self.scaling(own, eps) for own in largest]
        return [self.apply(chunk, scaling, architecture) for chunk, scaling in zip(chunks, scalings, strict=True)]

    def scaling(self, largest: Float32, eps: Float32) -> tuple[Float32, Any, Any]:
        """Return a block's factor, its scale as stored, and whether it is finite."""
        largest, finite = larger_or_nan(largest, eps), largest < math.inf
        factor = ptx.divide(float8.OF_DTYPE[self.dtype].largest, largest)
        factor = select(largest == 0.0, Float32(1.0), select(factor == math.inf, Float32(_LARGEST_FACTOR), factor))
        if self.scale_format == "fp32":
            return factor, select(finite, ptx.divide(1.0, factor), Float32(math.nan)), finite
        exponent = factor.bitcast(Uint32) >> 23
        byte = select(finite, 254 - exponent, Uint32(0xFF))
        scale = byte.to(Uint8) if self.scale_format == "ue8m0" else float8.decode_e8m0(byte)
        return (exponent << 23).bitcast(Float32), scale, finite

    def apply(self, chunk: cute.Tensor, scaling: tuple[Float32, Any, Any], architecture: Architecture) -> Encoded:
        factor, scale, finite = scaling
        return zero_unless(finite, float8.OF_DTYPE[self.dtype].encode(widen(chunk), factor, architecture)), scale


@dataclass(frozen=True)
class EncodeRows(Encode):
    """One scale for a whole row. A row that is too wide for registers is produced twice."""

    reduces = True

    def scale_array(self, scales: Rows, row_count: Any, width: Any) -> ScaleArray:
        return replace(super().scale_array(scales, row_count, width), columns=1)

    def consume(
        self, lane: Lane, produce: Produce, architecture: Architecture, data: Rows, scales: Rows, eps: Float32
    ) -> None:
        tile, own, held = lane.tile, fragment_of([Float32(0.0)], Float32), list[cute.Tensor]()

        def measure(part: Lane, chunks: Sequence[cute.Tensor]) -> None:
            own[0] = pairwise(larger_or_nan, [own[0], *(largest_magnitude(chunk, architecture) for chunk in chunks)])
            held.extend(chunks)

        def store(part: Lane, chunks: Sequence[cute.Tensor]) -> None:
            part.store(data, [bytes_of(self.apply(chunk, scaling, architecture)[0]) for chunk in chunks])

        produce(measure)
        scaling = self.scaling(across_threads(larger_or_nan, own[0], tile.threads, tile.rows), eps)
        if tile.spans == 1:
            store(lane, held)
        else:
            produce(store)
        array = self.scale_array(scales, lane.row_count, tile.width)
        when(lane.has_row & (lane.thread == 0), lambda: array.write(lane.row, 0, scaling[1]))


@dataclass(frozen=True)
class Decode(BlockDecoder):
    """Scales that lie as the data's rows do come as `rows`. Others are `[matrices, rows, columns]` with any strides,
    and have a row for each row of data (`column`) or for each 128 (`square`).
    """

    dtype: torch.dtype
    packed: bool
    arrangement: str
    whole_rows: bool
    block = BLOCK
    # The rows of data in a matrix, and the three strides.
    scalar_types = (Int64,) * 4

    def roles(self) -> tuple[Role, ...]:
        return Role.INPUT_ROWS, Role.INPUT_ROWS if self.arrangement == "rows" else Role.ADDRESS

    def scales_of_row(
        self, lane: Lane, scales: Rows, height: Int64, by_matrix: Int64, by_row: Int64, by_column: Int64
    ) -> cute.Tensor:
        row, columns = lane.readable_row, ceil_div(lane.tile.width, BLOCK)
        if self.arrangement == "rows":
            offset, by_column = scales.row_layout(row), 1
        elif self.arrangement == "column":
            offset = row * by_row
        else:
            matrix = Int64(Uint64(row) // Uint64(height))
            offset = matrix * by_matrix + (row - matrix * height >> 7) * by_row
        dtype, group = (Uint8, 4) if self.packed else (Float32, 1)
        pointer = global_pointer(dtype, scales.address + 4 * offset, 4)
        strides = (0, 0) if self.whole_rows else (1, group * by_column)
        return cute.make_tensor(pointer, cute.make_layout((group, columns + 1), stride=strides))

    def factor(self, scale: Any, *strides: Int64) -> Float32:
        return float8.decode_e8m0(scale.to(Uint32)) if self.packed else scale

    def values(self, word: Uint32, count: int) -> list[Float32]:
        return float8.OF_DTYPE[self.dtype].decode(word, count)
