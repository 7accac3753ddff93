"""FP8 of matrices, of their transposes, or both. A block of threads produces one tile of 128 x 128.

The transpose goes through shared memory, after which a thread holds 16 neighbouring values of a row of it, just as it
does of the matrix. So both take the row kernel's encoder, and both are stored in whole lines.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from cutlass import Float32, Int32, Int64, Uint8, cute

from cute_kernels.core.control import await_earlier_kernels, keep_loads_together, pick, when
from cute_kernels.core.numbers import ELEMENT_TYPES, bytes_of, elements, fragment_of, largest_magnitude
from cute_kernels.core.operands import Role, RowOperands, Rows, global_pointer
from cute_kernels.core.reduce import across_threads
from cute_kernels.core.stages import SpanProducer
from cute_kernels.core.tile import Lane, Tile, ceil_div, copy_where
from cute_kernels.formats import fp8
from cute_kernels.formats.blocks import CHUNK, Encoded, block_maxima, larger_or_nan
from cute_kernels.runtime import device

_SIDE = fp8.BLOCK
_THREADS_IN_ROW, _THREADS = _SIDE // CHUNK, 256
_ROWS_AT_ONCE = _THREADS // _THREADS_IN_ROW
_PASSES = _SIDE // _ROWS_AT_ONCE
# Each group of 16 rows starts 8 values later, so that the threads that read a column meet in no bank.
_GROUP_PITCH = CHUNK * _SIDE + 8
OUTPUT_ROLES = Role.OUTPUT_ROWS, Role.ADDRESS, Role.ADDRESS, Role.ADDRESS


class _Place(NamedTuple):
    """Where a tile lies in a batch of matrices, or in that of their transposes."""

    matrices: Int64
    matrix: Int64
    height: Any
    width: Any
    down: Int64
    across: Int64

    def transposed(self) -> "_Place":
        return _Place(self.matrices, self.matrix, self.width, self.height, self.across, self.down)

    def row(self, within_tile: Any) -> Int64:
        return self.matrix * self.height + self.down * _SIDE + within_tile

    def has_row(self, within_tile: Any) -> Any:
        return self.down * _SIDE + within_tile < self.height


@dataclass(frozen=True)
class TileKernel:
    """Its arguments are the operands', the producer's scalars, the number of matrices, their height, and eps."""

    architecture: device.Architecture
    producer: SpanProducer
    dtype: torch.dtype
    encoder: fp8.Encode
    square: bool
    operands: RowOperands
    width: int
    # Bytes in one store to the transpose, which its rows' length decides. None without a transpose.
    transposed_access: int | None
    # Whether it prefetches its own tile, and how many bands of 128 rows ahead it prefetches, if any.
    prefetches: bool
    bands_ahead: int
    # Whether the scales stay in L2 for `ScaleTransposeKernel`. They then have no padding.
    scales_linger: bool
    # Whether it loads two tiles, which fill its registers. It must then have a transpose.
    is_crowded: bool

    def argument_types(self) -> list[Any]:
        return [*[Int64] * self.operands.argument_count, *self.producer.scalar_types, Int64, Int64, Float32]

    @property
    def _shared_bytes(self) -> int | None:
        return self.transposed_access and _SIDE // CHUNK * _GROUP_PITCH * self.dtype.itemsize

    @property
    def _is_squeezed(self) -> bool:
        """Left alone, the assembler takes a few registers too many for a third block on each multiprocessor."""
        return self.is_crowded and self.dtype.itemsize == 2 and self.architecture.capability == 90

    @cute.jit
    def __call__(self, stream: Any, arguments: tuple) -> None:
        tiles = arguments[-3] * ceil_div(arguments[-2], _SIDE) * ceil_div(self.width, _SIDE)
        self.blockops_fp8_tiles(arguments).launch(
            grid=[Int32(tiles), 1, 1],
            block=[_THREADS, 1, 1],
            smem=self._shared_bytes,
            stream=stream,
            min_blocks_per_mp=3 if self._is_squeezed else 0,
            # A percentage that fits three blocks, and leaves the rest to L1.
            preferred_smem_carveout=50 if self._is_squeezed else None,
            use_pdl=self.architecture.overlaps_launches,
        )

    @cute.kernel
    def blockops_fp8_tiles(self, arguments: tuple) -> None:
        self._trace(arguments)

    def _trace(self, arguments: Sequence[Any]) -> None:
        remaining = iter(arguments)
        tensors: list[Any] = self.operands.bind(remaining)
        *inputs, data, scales, data_t, scales_t = tensors
        *scalars, matrices, height, eps = remaining
        inputs, dtype = inputs + scalars, ELEMENT_TYPES[self.dtype]
        block, thread, spans = cute.arch.block_idx()[0], cute.arch.thread_idx()[0], ceil_div(self.width, _SIDE)
        band, bands = block // spans, Int32(ceil_div(height, _SIDE))
        place = _Place(matrices, Int64(band // bands), height, self.width, Int64(band % bands), Int64(block % spans))
        in_row, slot = thread % _THREADS_IN_ROW, thread // _THREADS_IN_ROW
        rows = [slot * _PASSES + index for index in range(_PASSES)]
        # Past its matrix's end a lane reads the last row again, which changes no maximum.
        tile, end = Tile(self.width, CHUNK, _THREADS_IN_ROW, 1, _ROWS_AT_ONCE), (place.matrix + 1) * height
        lanes = [Lane(tile, in_row, slot, place.row(row), end, 0).at_span(place.across) for row in rows]

        if self.prefetches and self.architecture.overlaps_launches:
            for lane in lanes:
                self.producer.prefetch(lane, 0, *inputs)
        if self.bands_ahead and self.architecture.overlaps_launches:
            self._prefetch_later_band(inputs, place, thread)
        await_earlier_kernels(self.architecture)
        loaded = [self.producer.load(lane, *inputs) for lane in lanes]
        if self.is_crowded:
            shared = _shared_tile(dtype)
            chunks = self._compute_into_shared(loaded, [_chunk_at(shared, row, in_row) for row in rows])
        else:
            chunks = [self.producer.compute(each, dtype)[0] for each in loaded]
            if data_t is not None:
                shared = _shared_tile(dtype)
                for row, chunk in zip(rows, chunks, strict=True):
                    cute.autovec_copy(chunk, _chunk_at(shared, row, in_row))
        shared_scaling = None
        if self.square:
            largest = functools.reduce(larger_or_nan, [largest_magnitude(chunk, self.architecture) for chunk in chunks])
            shared_scaling = self.encoder.scaling(across_threads(larger_or_nan, largest, _THREADS), eps)
        elif data_t is not None and not self.is_crowded:
            cute.arch.barrier()

        def encode(chunk: cute.Tensor) -> Encoded:
            scaling = shared_scaling
            if scaling is None:
                (largest,) = block_maxima(lanes[0], [chunk], _SIDE, self.architecture)
                scaling = self.encoder.scaling(largest, eps)
            return self.encoder.apply(chunk, scaling, self.architecture)

        if data is not None:
            encoded = [encode(chunk) for chunk in chunks]
            for lane, (codes, _) in zip(lanes, encoded, strict=True):
                lane.store(data, [bytes_of(codes)])
            self._store_scales(scales, place, rows, encoded)
        if data_t is not None:
            columns, chunks = _read_columns(shared, in_row, slot)
            encoded = [encode(chunk) for chunk in chunks]
            for column, (codes, _) in zip(columns, encoded, strict=True):
                self._store_transposed(data_t, place.transposed(), column, in_row, bytes_of(codes))
            self._store_scales(scales_t, place.transposed(), columns, encoded)

    def _compute_into_shared(self, loaded: Sequence[Any], targets: Sequence[cute.Tensor]) -> list[cute.Tensor]:
        """Return the chunks as read back after the barrier, so that no result takes registers beside the loads."""
        dtype = ELEMENT_TYPES[self.dtype]

        def compute() -> None:
            for each, target in zip(loaded, targets, strict=True):
                cute.autovec_copy(self.producer.compute(each, dtype)[0], target)

        # The branch is always taken. Without it the assembler issues half the loads late, between the sigmoids.
        keep_loads_together()
        when(cute.arch.block_idx()[1] == 0, compute)
        cute.arch.barrier()
        chunks = [cute.make_rmem_tensor(CHUNK, dtype) for _ in targets]
        for target, chunk in zip(targets, chunks, strict=True):
            cute.autovec_copy(target, chunk)
        return chunks

    def _prefetch_later_band(self, inputs: Sequence[Any], place: _Place, thread: Int32) -> None:
        """The tiles of a band of 128 rows share out the whole rows of a later band."""
        share = ceil_div(_SIDE, ceil_div(self.width, _SIDE))
        row, whole_row = place.across * share + thread, Tile(self.width, self.width, 1, 1, 1)
        lane = Lane(whole_row, Int32(0), 0, place.row(row), place.matrices * place.height, 0)
        when((thread < share) & (row < _SIDE), lambda: self.producer.prefetch(lane, self.bands_ahead * _SIDE, *inputs))

    def _store_transposed(self, data: Rows, place: _Place, row: Int32, in_row: Int32, codes: cute.Tensor) -> None:
        assert self.transposed_access is not None
        access, first = self.transposed_access, place.across * _SIDE + in_row * CHUNK
        layout = cute.make_layout((access, CHUNK // access))
        target = global_pointer(Uint8, data.address + place.row(row) * place.width + first, access)
        inside = [place.has_row(row) & (first + offset < place.width) for offset in range(0, CHUNK, access)]
        atom = cute.make_copy_atom(cute.nvgpu.CopyUniversalOp(), Uint8, num_bits_per_copy=8 * access)
        source, target = (cute.group_modes(cute.make_tensor(at, layout), 0, 2) for at in (codes.iterator, target))
        copy_where(atom, source, target, inside)

    def _store_scales(self, scales: Rows, place: _Place, rows: Sequence[Int32], encoded: Sequence[Encoded]) -> None:
        thread = cute.arch.thread_idx()[0]
        array = self.encoder.scale_array(scales, place.matrices * place.height, place.width)
        if self.square and not array.packed:
            shape = ceil_div(place.height, _SIDE), ceil_div(place.width, _SIDE)
            by_down, by_across = (shape[1], 1) if self.encoder.scale_layout == "row" else (1, shape[0])
            offset = place.matrix * shape[0] * shape[1] + place.down * by_down + place.across * by_across
            target = cute.make_tensor(global_pointer(Float32, scales.address, 4) + offset, cute.make_layout(1))
            when(thread == 0, lambda: target.__setitem__(0, encoded[0][1]))
            return
        # A row's threads all know its scale, so each of them writes for another pass, in one instruction.
        own = thread % _THREADS_IN_ROW
        row, scale = (pick(own, values) for values in (rows, [scale for _, scale in encoded]))
        write = array.write_lingering if self.scales_linger else array.write
        when((own < len(rows)) & place.has_row(row), lambda: write(place.row(row), place.across, scale))


def _shared_tile(dtype: Any) -> cute.Tensor:
    layout = cute.make_layout(((CHUNK, _SIDE // CHUNK), _SIDE), stride=((_SIDE, _GROUP_PITCH), 1))
    return cute.make_tensor(cute.arch.get_dyn_smem(dtype, 16), layout)


def _chunk_at(shared: cute.Tensor, row: Int32, in_row: Int32) -> cute.Tensor:
    return cute.local_tile(shared[row, None], (CHUNK,), (in_row,))


def _read_columns(shared: cute.Tensor, group: Int32, slot: Int32) -> tuple[list[Int32], list[cute.Tensor]]:
    """Return this thread's columns of the tile, and its 16 values of each. It reads two columns at a time."""
    columns, chunks = [], []
    for pair in (slot, slot + _ROWS_AT_ONCE):
        source = cute.local_tile(shared[(None, group), None], (CHUNK, 2), (0, pair))
        both = cute.make_rmem_tensor(cute.make_layout((CHUNK, 2), stride=(2, 1)), shared.element_type)
        cute.autovec_copy(source, both)
        columns += [2 * pair, 2 * pair + 1]
        chunks += [fragment_of(elements(both[None, side]), shared.element_type) for side in (0, 1)]
    return columns, chunks
