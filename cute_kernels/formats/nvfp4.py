"""NVFP4: blocks of 16 E2M1 codes with an E4M3 scale, under one fp32 global scale."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from cutlass import Float32, Uint8, Uint16, Uint32, cute

from cute_kernels.core import ptx
from cute_kernels.core.control import select, when
from cute_kernels.core.numbers import elements, largest_magnitude, narrow, widen
from cute_kernels.core.operands import Role, Rows
from cute_kernels.core.stages import Emit, Encoder, Producer
from cute_kernels.core.tile import Lane
from cute_kernels.formats import e2m1, e4m3, scale_layouts
from cute_kernels.runtime.device import Architecture

BLOCK = 16


def global_scale_of(largest: Float32) -> Float32:
    scale = ptx.larger(ptx.divide(largest, e2m1.LARGEST * e4m3.LARGEST), 2.0**-120)
    return select(largest != 0.0, scale, Float32(1.0))


def _quotient(a: Float32, b: Float32 | float, reciprocal: Float32 | float) -> Float32:
    """The correctly rounded `a / b` in three instructions, while nothing overflows or underflows.

    `reciprocal` is `1 / b` correctly rounded, or merely within a few ulps if `b` has only a few significant bits.
    """
    estimate = ptx.multiply(a, reciprocal)
    return ptx.fma(ptx.fma(estimate, -b, a), reciprocal, estimate)


def _encode(block: cute.Tensor, largest: Float32, g: Float32, inverse_g: Float32) -> tuple[Uint32, Uint32, Uint32]:
    """Return two words of codes and the scale byte. This is the format's definition, step by step."""
    wanted = ptx.divide(ptx.divide(largest, e2m1.LARGEST), g)
    scale = e4m3.round_normal(ptx.smaller(ptx.larger(wanted, e4m3.SMALLEST_NORMAL), e4m3.LARGEST))
    factor, values, finite = ptx.divide(inverse_g, scale), widen(block), largest < math.inf
    low, high = (select(finite, e2m1.encode(half, factor), Uint32(0)) for half in (values[:8], values[8:]))
    return low, high, select(finite, e4m3.byte_of_normal(scale), Uint32(e4m3.NAN_BYTE))


def _is_ordinary(largest: Float32, g: Float32) -> Any:
    """Whether neither the scale (464 rounds down to 448) nor a code saturates, and no step can underflow."""
    return (largest <= g * (e2m1.LARGEST * 463)) & (g > 2.0**-80) & (g < 2.0**80)


def _encode_ordinary(
    block: cute.Tensor, largest: Float32, g: Float32, inverse_g: Float32
) -> tuple[Uint32, Uint32, Uint32]:
    """The same bytes in well under half the instructions, which is what lets a fused norm keep up with memory."""
    wanted = _quotient(_quotient(largest, e2m1.LARGEST, 1 / e2m1.LARGEST), g, inverse_g)
    scale = e4m3.round_normal(ptx.larger(wanted, e4m3.SMALLEST_NORMAL))
    factor = _quotient(ptx.multiply(inverse_g, e2m1.PRESCALE), scale, ptx.approximate("rcp", scale))
    values = widen(block)
    low, high = (e2m1.encode_in_range(half, factor) for half in (values[:8], values[8:]))
    return low, high, e4m3.byte_of_normal(scale)


def _encode_blocks(
    blocks: Sequence[cute.Tensor], g: Float32, architecture: Architecture
) -> tuple[list[cute.Tensor], list[Uint8]]:
    """Return each block's 8 bytes of codes and its scale byte."""
    inverse_g, largest = ptx.divide(1.0, g), [largest_magnitude(block, architecture) for block in blocks]
    codes = [cute.make_rmem_tensor(2, Uint32) for _ in blocks]
    scale_bytes = cute.make_rmem_tensor(len(blocks), Uint32)

    def encode_with(encode: Callable[..., tuple[Uint32, Uint32, Uint32]]) -> None:
        for step, block in enumerate(blocks):
            codes[step][0], codes[step][1], scale_bytes[step] = encode(block, largest[step], g, inverse_g)

    overall = functools.reduce(functools.partial(ptx.larger, spread_nan=True), largest)
    ordinary = architecture.converts_fp8 and _is_ordinary(overall, g)
    when(ordinary, lambda: encode_with(_encode_ordinary), lambda: encode_with(_encode))
    return [cute.recast_tensor(pair, Uint8) for pair in codes], [byte.to(Uint8) for byte in elements(scale_bytes)]


@dataclass(frozen=True)
class Encode(Encoder):
    scale_layout: str
    chunk = BLOCK

    def roles(self) -> tuple[Role, ...]:
        return Role.OUTPUT_ROWS, scale_layouts.role(self.scale_layout, Role.OUTPUT_ROWS), Role.WHOLE

    def row_multiple(self) -> int:
        return scale_layouts.SWIZZLED_ROWS if self.scale_layout == "swizzled" else 1

    def pad(self, lane: Lane, data: Rows, scales: Rows, global_scale: Rows) -> None:
        if self.scale_layout == "swizzled":
            scale_layouts.zero_swizzled_padding(lane, scales, lane.tile.width // BLOCK)

    def emitter(self, architecture: Architecture, data: Rows, scales: Rows, global_scale: Rows) -> Emit:
        g = global_scale.first()

        def emit(lane: Lane, blocks: Sequence[cute.Tensor]) -> None:
            codes, scale_bytes = _encode_blocks(blocks, g, architecture)
            lane.store(data, codes, packing=2)
            row = scale_layouts.scales_of_row(scales, self.scale_layout, lane.row, lane.tile.width // BLOCK)
            for step, byte in enumerate(scale_bytes):
                write = functools.partial(row.__setitem__, lane.column(step) // BLOCK, byte)
                when(lane.has_row & lane.within_row(step), write)

        return emit


@dataclass(frozen=True)
class Decode(Producer):
    scale_layout: str
    packing = 2

    def roles(self) -> tuple[Role, ...]:
        return Role.INPUT_ROWS, scale_layouts.role(self.scale_layout, Role.INPUT_ROWS), Role.WHOLE

    def prefetch(self, lane: Lane, ahead: int, data: Rows, *rest: Any) -> None:
        lane.prefetch(data, packing=2, ahead=ahead)

    def produce(self, lane: Lane, emit: Emit, dtype: Any, data: Rows, scales: Rows, global_scale: Rows) -> None:
        tile, g = lane.tile, global_scale.first()
        row = scale_layouts.scales_of_row(scales, self.scale_layout, lane.readable_row, tile.width // BLOCK)
        columns = [select(lane.within_row(step), lane.column(step), 0) for step in range(tile.steps)]
        scale_bytes = [row[column // BLOCK] for column in columns]
        fragments = []
        for codes, byte in zip(lane.load(data, packing=2), scale_bytes, strict=True):
            word = cute.recast_tensor(codes, Uint32 if tile.chunk == 8 else Uint16)[0].to(Uint32)
            factor = ptx.multiply(e4m3.decode(byte.to(Uint32)), g)
            fragments.append(narrow([value * factor for value in e2m1.decode(word, tile.chunk)], dtype))
        emit(lane, fragments)
