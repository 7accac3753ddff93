"""Four-bit values with an fp32 scale for each block of the flattened tensor.

The number of values comes at run time. Only the one chunk that holds the end moves a value at a time.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import cutlass
import torch
from cutlass import Float32, Int32, Int64, Uint8, Uint32, cute

from cute_kernels.core import occupancy, ptx
from cute_kernels.core.control import await_earlier_kernels, keep_loads_together, repeat, select, when
from cute_kernels.core.numbers import (
    bytes_of,
    fragment_of,
    largest_magnitude,
    narrow,
    quotient,
    reciprocal_of_moderate,
    widen,
    words,
)
from cute_kernels.core.operands import Role, RowOperands, Rows, describe, global_pointer, is_contiguous, with_dense_rows
from cute_kernels.core.reduce import across_threads
from cute_kernels.core.tile import ceil_div
from cute_kernels.formats import e2m1
from cute_kernels.formats.blocks import CHUNK, larger_or_nan
from cute_kernels.runtime import cache, device

_SMALLEST_SCALE = 1e-12
_MOST_THREADS = 256
_DECODED_CHUNK, _DECODED_STEPS, _DECODING_THREADS = 8, 2, 128


def _move(flat: Rows, start: Int64, count: Int64, fragment: cute.Tensor, load: bool, width: int | None = None) -> None:
    """Load or store the elements from `start` that lie below `count`. With a `width`, `flat` has strided rows."""
    size, item_bytes = cute.size(fragment), flat.operand.dtype.itemsize

    def move_piece(offset: int, length: int) -> None:
        index = start + offset
        row, column = (0, index) if width is None else (index // width, index % width)
        pointer = global_pointer(flat.dtype, flat.pointer(row).toint() + column * item_bytes, length * item_bytes)
        pair = (
            cute.make_tensor(pointer, cute.make_layout(length)),
            cute.local_tile(fragment, (length,), (offset // length,)),
        )
        cute.autovec_copy(*(pair if load else reversed(pair)))

    def whole() -> None:
        length = math.gcd(flat.operand.alignment // item_bytes, size, width or size)
        for offset in range(0, size, length):
            move_piece(offset, length)

    def partial() -> None:
        for offset in range(size):
            when(start + offset < count, functools.partial(move_piece, offset, 1))

    when(start + size <= count, whole, lambda: when(start < count, partial))


def _load(flat: Rows, start: Int64, count: Int64, size: int, width: int | None = None) -> cute.Tensor:
    fragment = cute.make_rmem_tensor(size, flat.dtype)
    fragment.fill(0)
    _move(flat, start, count, fragment, True, width)
    return fragment


def _scale_at(scales: Rows, index: Int64) -> cute.Tensor:
    return cute.make_tensor(global_pointer(Float32, scales.address + 4 * index, 4), cute.make_layout(1))


@dataclass(frozen=True)
class _FlatKernel:
    """Its arguments are the operands' and the number of values."""

    architecture: device.Architecture
    operands: RowOperands
    block_size: int
    # Values to a byte: 2 for "e2m1" and 1 for "int".
    packing: int
    prefetches: bool

    def geometry(self) -> tuple[int, int]:
        """The threads of a block, and the values that they take."""
        raise NotImplementedError

    def trace(self, *arguments: Any) -> None:
        raise NotImplementedError

    def argument_types(self) -> list[Any]:
        return [Int64] * (self.operands.argument_count + 1)

    @cute.jit
    def __call__(self, stream: Any, arguments: tuple) -> None:
        threads, values = self.geometry()
        self.blockops_block_scaled(arguments).launch(
            grid=[Int32((arguments[-1] - 1) // Int64(values) + 1), 1, 1],
            block=[threads, 1, 1],
            stream=stream,
            use_pdl=self.architecture.overlaps_launches,
        )

    @cute.kernel
    def blockops_block_scaled(self, arguments: tuple) -> None:
        self._trace(arguments[-1], *self.operands.bind(iter(arguments)))

    def _trace(self, count: Int64, source: Any, *rest: Any) -> None:
        values, thread = Int64(self.geometry()[1]), cute.arch.thread_idx()[0]
        first = Int64(cute.arch.block_idx()[0]) * values
        if self.prefetches:
            bits = 8 // self.packing if source.dtype is Uint8 else source.dtype.width
            address, size = source.address + first * bits // 8, Int32(values * bits // 8)
            when((thread == 0) & (first + values <= count), lambda: ptx.prefetch_to_l2(address, size))
        await_earlier_kernels(self.architecture)
        self.trace(first, thread, count, source, *rest)


@dataclass(frozen=True)
class Quantize(_FlatKernel):
    # Of x's rows, unless it is contiguous.
    width: int | None

    def geometry(self) -> tuple[int, int]:
        threads = min(max(self.block_size // CHUNK, 128), _MOST_THREADS)
        return threads, max(threads * CHUNK, self.block_size)

    def trace(self, first: Int64, thread: Int32, count: Int64, x: Rows, data: Rows, scales: Rows) -> None:
        (threads, values), own = self.geometry(), first + thread * CHUNK
        block_size, sharing = Int64(self.block_size), min(self.block_size // CHUNK, threads)
        stop = first + cutlass.min(count - first, Int64(values))

        def load(start: Int64) -> cute.Tensor:
            return _load(x, start, count, CHUNK, self.width)

        if values == threads * CHUNK:
            chunk = load(own)
            largest = largest_magnitude(chunk, self.architecture)
        else:
            # Too large for registers, so the block is read twice.
            so_far = fragment_of([Float32(0.0)], Float32)

            def take(start: Int64) -> None:
                so_far[0] = larger_or_nan(so_far[0], largest_magnitude(load(start), self.architecture))

            repeat(own, stop, threads * CHUNK, take)
            largest = so_far[0]
        largest = across_threads(larger_or_nan, largest, sharing, threads // sharing)
        # Where this underflows, the smallest scale takes over.
        scale = ptx.larger(quotient(largest, e2m1.LARGEST, 1 / e2m1.LARGEST), _SMALLEST_SCALE)
        reciprocal, finite = reciprocal_of_moderate(scale), largest < math.inf

        def store(start: Int64, chunk: cute.Tensor) -> None:
            codes = self._encode([quotient(value, scale, reciprocal) for value in widen(chunk)], finite)
            _move(data, start // self.packing, ceil_div(count, self.packing), bytes_of(codes), load=False)

        if values == threads * CHUNK:
            store(own, chunk)
        else:
            repeat(own, stop, threads * CHUNK, lambda start: store(start, load(start)))
        target, stored = _scale_at(scales, own // block_size), select(finite, scale, Float32(math.nan))
        when((thread % sharing == 0) & (own < count), lambda: target.__setitem__(0, stored))

    def _encode(self, scaled: Sequence[Float32], finite: Any) -> list[Uint32]:
        """No quotient is more than a rounding error above 6."""
        if self.packing == 1:
            # Adding 2^23 rounds to an integer, and leaves it in the low byte.
            rounded = [ptx.fma(value, 1.0, 2.0**23 + 6).bitcast(Uint32) & 0xFF for value in scaled]
            codes = [sum((rounded[at + byte] << 8 * byte for byte in range(4)), Uint32(0)) for at in range(0, CHUNK, 4)]
        elif self.architecture.converts_fp8:
            codes = e2m1.encode_prescaled([ptx.multiply(value, e2m1.PRESCALE) for value in scaled])
        else:
            codes = e2m1.encode(scaled, Float32(1.0))
        return [select(finite, word, Uint32(0x06060606 if self.packing == 1 else 0)) for word in codes]


@dataclass(frozen=True)
class Dequantize(_FlatKernel):
    def geometry(self) -> tuple[int, int]:
        return _DECODING_THREADS, _DECODING_THREADS * _DECODED_STEPS * _DECODED_CHUNK

    def trace(self, first: Int64, thread: Int32, count: Int64, data: Rows, scales: Rows, result: Rows) -> None:
        starts = [first + (step * _DECODING_THREADS + thread) * _DECODED_CHUNK for step in range(_DECODED_STEPS)]
        shift, byte_count = self.block_size.bit_length() - 1, ceil_div(count, self.packing)
        factors = [_scale_at(scales, cutlass.min(start, count - 1) >> shift)[0] for start in starts]
        chunks = [_load(data, start // self.packing, byte_count, _DECODED_CHUNK // self.packing) for start in starts]
        keep_loads_together()
        for start, factor, chunk in zip(starts, factors, chunks, strict=True):
            values = [value * factor for word in words(chunk) for value in self._decode(word)]
            _move(result, start, count, narrow(values, result.dtype), load=False)

    def _decode(self, word: Uint32) -> list[Float32]:
        if self.packing == 2:
            return e2m1.decode(word, 8)
        return [(word >> 8 * byte & 0xFF | 0x4B000000).bitcast(Float32) - (2.0**23 + 6) for byte in range(4)]


@functools.lru_cache(maxsize=1024)
def _plan(
    geometries: tuple[Any, ...], block_size: int, encoding: str, decodes: bool, device_index: int
) -> tuple[Callable[..., None], list[int]]:
    strided = not is_contiguous(geometries[0])
    operands, arguments = RowOperands.plan(
        geometries, [Role.INPUT_ROWS if strided else Role.WHOLE, Role.WHOLE, Role.WHOLE]
    )
    architecture, (_, shape, _, misalignment) = device.architecture(device_index), geometries[0]
    wanted = decodes or (math.prod(shape) < occupancy.FEW_VALUES and block_size <= _MOST_THREADS * CHUNK)
    prefetches = wanted and architecture.overlaps_launches and not strided and not misalignment
    shared = architecture, operands, block_size, 1 if encoding == "int" else 2, prefetches
    kernel = Dequantize(*shared) if decodes else Quantize(*shared, shape[-1] if strided else None)
    return cache.load(kernel), arguments


def _launch(tensors: Sequence[torch.Tensor], count: int, *options: Any) -> device.Launch | None:
    if count == 0:
        return None
    function, arguments = _plan(describe(tensors), *options, tensors[0].get_device())
    return device.run(function, tensors, *arguments, count)


def quantize(
    x: torch.Tensor, data: torch.Tensor, scales: torch.Tensor, block_size: int, encoding: str
) -> device.Launch | None:
    return _launch((with_dense_rows(x), data, scales), x.numel(), block_size, encoding, False)


def dequantize(
    data: torch.Tensor, scales: torch.Tensor, result: torch.Tensor, block_size: int, encoding: str
) -> device.Launch | None:
    return _launch((data.contiguous(), scales.contiguous(), result), result.numel(), block_size, encoding, True)
