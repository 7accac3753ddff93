"""How the threads of a block share rows, and one thread's loads and stores."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import cutlass
from cutlass import Int32, Int64, Uint32, cute

from cute_kernels.core import ptx
from cute_kernels.core.control import repeat, select, when
from cute_kernels.core.numbers import fragment_of, words
from cute_kernels.core.operands import VECTOR_BYTES, Rows, global_pointer


def ceil_div(count: Any, size: Any) -> Any:
    return (count + (size - 1)) // size


def power_of_two_at_least(count: int) -> int:
    return 1 << (count - 1).bit_length()


@dataclass(frozen=True)
class Tile:
    """A block takes `rows` rows with `threads` threads each, and a thread takes `steps` chunks of `chunk` values.

    Neighbouring threads take neighbouring chunks. A row wider than one such span is cut into several.
    """

    width: int
    chunk: int
    threads: int
    steps: int
    rows: int

    @property
    def span(self) -> int:
        return self.chunk * self.threads * self.steps

    @property
    def spans(self) -> int:
        return ceil_div(self.width, self.span)

    @property
    def block_threads(self) -> int:
        return self.threads * self.rows


@dataclass(frozen=True)
class Lane:
    """One thread's share of one span of one row."""

    tile: Tile
    thread: Int32
    row_in_block: Int32 | int
    row: Int64
    row_count: Int64
    span: Int32 | Int64 | int

    @staticmethod
    def of_block(tile: Tile, block: Int32 | Int64, row_count: Int64, spans_in_grid: int) -> "Lane":
        thread = cute.arch.thread_idx()[0]
        row_in_block = thread // tile.threads if tile.rows > 1 else 0
        row = Int64(block // spans_in_grid) * tile.rows + row_in_block
        lane = Lane(tile, thread % tile.threads, row_in_block, row, row_count, 0)
        return lane.at_span(block % spans_in_grid) if spans_in_grid > 1 else lane

    def at_span(self, span: Int32 | Int64) -> "Lane":
        # Offsets of swizzled scales reach eight times the column.
        return replace(self, span=Int32(span) if self.tile.width < 2**27 else Int64(span))

    def at_row(self, row: Int64, row_count: Int64) -> "Lane":
        return replace(self, row=row, row_count=row_count)

    def each_span(self, body: Callable[["Lane"], None]) -> None:
        repeat(Int32(0), self.tile.spans, 1, lambda span: body(self.at_span(span)))

    def in_two_passes(
        self,
        load: Callable[["Lane"], Any],
        first: Callable[[Any], None],
        between: Callable[[], Any],
        second: Callable[["Lane", Any, Any], None],
    ) -> None:
        """Go over the row twice, loading it again only if it is too wide for registers."""
        if self.tile.spans == 1:
            loaded = load(self)
            first(loaded)
            second(self, loaded, between())
        else:
            self.each_span(lambda part: first(load(part)))
            found = between()
            self.each_span(lambda part: second(part, load(part), found))

    @property
    def has_row(self) -> Any:
        """Only blocks that begin with a real row do any work."""
        return self.tile.rows == 1 or self.row < self.row_count

    @property
    def readable_row(self) -> Int64:
        """Threads past the last row read that one, so that they take part in barriers without a predicate."""
        return select(self.has_row, self.row, self.row_count - 1)

    def column(self, step: int) -> Any:
        tile = self.tile
        return self.span * tile.span + (step * tile.threads + self.thread) * tile.chunk

    def within_row(self, step: int, offset: int = 0) -> Any:
        tile = self.tile
        last_span_start = (tile.spans - 1) * tile.span
        if last_span_start + (step + 1) * tile.threads * tile.chunk <= tile.width:
            return True
        return self.column(step) + offset < tile.width

    def load(self, rows: Rows, packing: int = 1) -> list[cute.Tensor]:
        """Return a fragment for each step, with zeros past the row's end. An element holds `packing` values."""
        atom, source, inside = self._partition(rows, self.readable_row, packing)
        fragments = []
        for step in range(self.tile.steps):
            fragment = cute.make_rmem_tensor(self.tile.chunk // packing, rows.dtype)
            fragment.fill(0)
            copy_where(atom, source[None, step], shaped_like(fragment, source[None, step]), inside[step])
            fragments.append(fragment)
        return fragments

    def store(self, rows: Rows, fragments: Sequence[cute.Tensor], packing: int = 1) -> None:
        tile, chunk_bytes = self.tile, cute.size(fragments[0]) * rows.operand.dtype.itemsize
        whole_vectors = rows.operand.alignment == VECTOR_BYTES and tile.width % tile.chunk == 0
        if chunk_bytes > VECTOR_BYTES and whole_vectors and tile.threads > 1:
            self._store_whole_sectors(rows, fragments)
            return

        def write() -> None:
            atom, target, inside = self._partition(rows, self.row, packing)
            for step, fragment in enumerate(fragments):
                copy_where(atom, shaped_like(fragment, target[None, step]), target[None, step], inside[step])

        when(self.has_row, write)

    def _store_whole_sectors(self, rows: Rows, fragments: Sequence[cute.Tensor]) -> None:
        """Neighbouring threads swap vectors, so that one instruction writes both halves of each 32-byte sector.

        Half-written sectors cost L2 up to a quarter of the bandwidth.
        """
        parity, item_bytes = self.thread % 2, rows.operand.dtype.itemsize
        odd = parity == 1
        for step, fragment in enumerate(fragments):
            own, pair_start = words(fragment), self.column(step) - parity * self.tile.chunk
            for sector in range(len(own) // 8):
                halves = list(zip(own[8 * sector : 8 * sector + 4], own[8 * sector + 4 : 8 * sector + 8], strict=True))
                swapped = [cute.arch.shuffle_sync_bfly(select(odd, low, high), 1) for low, high in halves]
                of_even = [select(odd, other, low) for (low, _), other in zip(halves, swapped, strict=True)]
                of_odd = [select(odd, high, other) for (_, high), other in zip(halves, swapped, strict=True)]
                for owner, vector in enumerate((of_even, of_odd)):
                    column = pair_start + owner * self.tile.chunk
                    offset = Int64(column) * item_bytes + (2 * sector + parity) * VECTOR_BYTES
                    pointer = global_pointer(Uint32, rows.pointer(self.row).toint() + offset, VECTOR_BYTES)
                    target = cute.make_tensor(pointer, cute.make_layout(4))
                    inside = self.within_row(step) is True or column < self.tile.width
                    when(
                        self.has_row & inside, functools.partial(cute.autovec_copy, fragment_of(vector, Uint32), target)
                    )

    def prefetch(self, rows: Rows, packing: int = 1, ahead: Any = 0) -> None:
        """Start this span on its way to L2. That is safe while an earlier kernel may still write it."""
        item_bytes = rows.operand.dtype.itemsize
        span_bytes, row_bytes = (count // packing * item_bytes for count in (self.tile.span, self.tile.width))
        if math.gcd(rows.operand.alignment, span_bytes, row_bytes) == VECTOR_BYTES:
            start = Int64(self.span * span_bytes)
            size = Int32(cutlass.min(row_bytes - start, span_bytes))
            wanted = (self.thread == 0) & (self.row + ahead < self.row_count)
            when(wanted, lambda: ptx.prefetch_to_l2(rows.pointer(self.row + ahead).toint() + start, size))

    def _partition(self, rows: Rows, row: Int64, packing: int) -> tuple[cute.CopyAtom, cute.Tensor, list[list[Any]]]:
        """Return the widest aligned copy, this thread's `((vector, vectors), steps)`, and which vectors exist."""
        tile, item_bytes = self.tile, rows.operand.dtype.itemsize
        chunk, span, width = (count // packing for count in (tile.chunk, tile.span, tile.width))
        access_bytes = math.gcd(rows.operand.alignment, chunk * item_bytes, width * item_bytes)
        start = rows.pointer(row).toint() + Int64(self.span) * (span * item_bytes)
        tensor = cute.make_tensor(global_pointer(rows.dtype, start, access_bytes), cute.make_layout(span))
        atom = cute.make_copy_atom(cute.nvgpu.CopyUniversalOp(), rows.dtype, num_bits_per_copy=8 * access_bytes)
        tiled = cute.make_tiled_copy_tv(atom, cute.make_layout(tile.threads), cute.make_layout(chunk))
        offsets = range(0, tile.chunk, access_bytes // item_bytes * packing)
        # A row that ends on a chunk's edge needs one test a chunk.
        ragged = tile.width % tile.chunk != 0
        inside = [[self.within_row(step, offset * ragged) for offset in offsets] for step in range(tile.steps)]
        return atom, tiled.get_slice(self.thread).partition_S(tensor), inside


def shaped_like(fragment: cute.Tensor, other: cute.Tensor) -> cute.Tensor:
    return cute.make_tensor(fragment.iterator, cute.make_layout(other.shape))


def copy_where(atom: cute.CopyAtom, source: cute.Tensor, target: cute.Tensor, inside: Sequence[Any]) -> None:
    predicate = cute.make_rmem_tensor(len(inside), cutlass.Boolean)
    for index, flag in enumerate(inside):
        predicate[index] = cutlass.Boolean(flag)
    cute.copy(atom, source, target, pred=predicate)


def _copy_vector(fragment: cute.Tensor, address: Int64, inside: Any, *, stores: bool) -> None:
    dtype, count = fragment.element_type, cute.size(fragment)
    access_bytes = min(count * dtype.width // 8, VECTOR_BYTES)
    accesses = count * dtype.width // (8 * access_bytes)
    atom = cute.make_copy_atom(cute.nvgpu.CopyUniversalOp(), dtype, num_bits_per_copy=8 * access_bytes)
    layout = cute.make_layout(((count // accesses, accesses),))
    memory = cute.make_tensor(global_pointer(dtype, address, access_bytes), layout)
    registers = shaped_like(fragment, memory)
    copy_where(atom, *((registers, memory) if stores else (memory, registers)), [inside] * accesses)


def load_vector(dtype: Any, address: Int64, count: int, inside: Any = True, padding: float = 0.0) -> cute.Tensor:
    """`count` is a power of two, and the address is aligned to those values' size or to 16 bytes."""
    fragment = cute.make_rmem_tensor(count, dtype)
    fragment.fill(padding)
    _copy_vector(fragment, address, inside, stores=False)
    return fragment


def store_vector(fragment: cute.Tensor, address: Int64, inside: Any = True) -> None:
    _copy_vector(fragment, address, inside, stores=True)
