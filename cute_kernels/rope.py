"""Rotary embedding of q and k in one launch.

A thread takes a few neighbouring pairs of one token in several heads, so it finds their angles once.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from cutlass import Float32, Int32, Int64, cute

from cute_kernels import tiling
from cute_kernels.core import ptx
from cute_kernels.core.angles import Angles, Computed, Table, Token
from cute_kernels.core.control import await_earlier_kernels, repeat, select, when
from cute_kernels.core.numbers import ELEMENT_TYPES, narrow, widen
from cute_kernels.core.operands import VECTOR_BYTES, alignment, describe, global_pointer, has_dense_rows
from cute_kernels.core.tile import ceil_div, shaped_like
from cute_kernels.runtime import cache, device


@dataclass(frozen=True)
class RopeKernel:
    """Its arguments are the addresses of q, k, their outputs and the positions; the batch, head, token and column
    strides of those four tensors; the batch and token strides of the positions; the length of a sequence; the number
    of tokens; and those of the angles.
    """

    architecture: device.Architecture
    dtype: torch.dtype
    q_heads: int
    k_heads: int
    head_dim: int
    pairs: int
    interleaved: bool
    in_place: bool
    # Elements in one access. At 1 the columns may have any stride.
    vector: int
    position_dtype: torch.dtype | None
    source: Table | Computed
    heads_per_thread: int
    block_threads: int
    prefetch: bool

    @property
    def pairs_per_thread(self) -> int:
        return max(self.vector // 2, 1) if self.interleaved else self.vector

    @property
    def lanes(self) -> int:
        """Threads that share a head."""
        return self.pairs // self.pairs_per_thread

    @property
    def head_groups(self) -> int:
        return ceil_div(self.q_heads + self.k_heads, self.heads_per_thread)

    def argument_types(self) -> list[Any]:
        return [Int64] * 25 + self.source.argument_types()

    @cute.jit
    def __call__(self, stream: Any, arguments: tuple) -> None:
        blocks = ceil_div(arguments[24] * (self.lanes * self.head_groups), self.block_threads)
        self.blockops_rope(arguments).launch(
            grid=[Int32(blocks), 1, 1],
            block=[self.block_threads, 1, 1],
            stream=stream,
            use_pdl=self.architecture.overlaps_launches,
        )

    @cute.kernel
    def blockops_rope(self, arguments: tuple) -> None:
        self._trace(arguments)

    def _trace(self, arguments: Sequence[Any]) -> None:
        addresses, position_address = arguments[:4], arguments[4]
        strides = [arguments[start : start + 4] for start in range(5, 21, 4)]
        *position_strides, length, token_count = arguments[21:25]
        thread = Int64(cute.arch.block_idx()[0]) * self.block_threads + cute.arch.thread_idx()[0]
        token, within_token = thread // (self.lanes * self.head_groups), Int32(thread % (self.lanes * self.head_groups))
        batch, index, lane = token // length, token % length, within_token % self.lanes
        q, k, q_out, k_out = (
            _Heads(address + (batch * by_batch + index * by_token) * self.dtype.itemsize, by_head, by_column)
            for address, (by_batch, by_head, by_token, by_column) in zip(addresses, strides, strict=True)
        )
        heads = [_Head(self, step, within_token // self.lanes) for step in range(self.heads_per_thread)]

        def work() -> None:
            position = None
            if self.position_dtype is not None:
                pointer = global_pointer(ELEMENT_TYPES[self.position_dtype], position_address, self.position_dtype.itemsize)
                layout = cute.make_layout((token_count, length), stride=tuple(position_strides))
                position = Int64(cute.make_tensor(pointer, layout)[batch, index])
            sources = [head.of(q, k) for head in heads]
            targets = sources if self.in_place else [head.of(q_out, k_out) for head in heads]
            fragments = [self._load_pairs(head, source, lane) for head, source in zip(heads, sources, strict=True)]
            count = self.pairs_per_thread
            angles = self.source.angles(arguments[25:], Token(batch, index, position), lane * count, count, self.pairs)
            angles = angles._replace(cos=[select(angles.known, cos, Float32(math.nan)) for cos in angles.cos])
            for head, source, target, fragment in zip(heads, sources, targets, fragments, strict=True):
                when(head.exists, functools.partial(self._finish_head, source, target, lane, fragment, angles))

        def prefetch() -> None:
            for head in heads:
                when(head.exists, lambda head=head: ptx.prefetch_to_l2(head.of(q, k)[0], Int32(self.head_dim * self.dtype.itemsize)))

        if self.prefetch:
            when((token < token_count) & (lane == 0), prefetch)
        await_earlier_kernels(self.architecture)
        when(token < token_count, work)

    def _columns(self, head: tuple[Int64, Any], first: Any, shape: Any, stride: Any) -> cute.Tensor:
        """View some columns of a head. `first` is a multiple of the vector, and `stride` counts columns."""
        address, step = head
        pointer = global_pointer(
            ELEMENT_TYPES[self.dtype], address + Int64(first) * step * self.dtype.itemsize, self.vector * self.dtype.itemsize
        )
        return cute.make_tensor(pointer, cute.make_layout(shape, stride=tuple(each * step for each in stride)))

    def _own_pairs(self, head: tuple[Int64, Any], lane: Int32) -> cute.Tensor:
        count = self.pairs_per_thread
        if self.interleaved:
            return self._columns(head, lane * (2 * count), (2, count), (1, 2))
        return self._columns(head, lane * count, (count, 2), (1, self.pairs))

    def _load_pairs(self, head: "_Head", source: tuple[Int64, Any], lane: Int32) -> cute.Tensor:
        pairs = self._own_pairs(source, lane)
        fragment = cute.make_rmem_tensor(cute.size(pairs), pairs.element_type)
        when(head.exists, lambda: cute.autovec_copy(pairs, shaped_like(fragment, pairs)))
        return fragment

    def _finish_head(
        self, source: tuple[Int64, Any], target: tuple[Int64, Any], lane: Int32, fragment: cute.Tensor, angles: Angles
    ) -> None:
        values, count = widen(fragment), self.pairs_per_thread
        for pair, (cos, sin) in enumerate(zip(angles.cos, angles.sin, strict=True)):
            first, second = (2 * pair, 2 * pair + 1) if self.interleaved else (pair, pair + count)
            u, v = values[first], values[second]
            values[first], values[second] = ptx.fma(u, cos, -(v * sin)), ptx.fma(v, cos, u * sin)
        pairs = self._own_pairs(target, lane)
        cute.autovec_copy(shaped_like(narrow(values, fragment.element_type), pairs), pairs)

        def pass_through(column: Int32) -> None:
            rest = cute.make_rmem_tensor((self.vector,), fragment.element_type)
            old, new = (self._columns(head, column, (self.vector,), (1,)) for head in (source, target))
            when(angles.known, lambda: cute.autovec_copy(old, rest), lambda: rest.fill(math.nan))
            cute.autovec_copy(rest, new)

        if 2 * self.pairs < self.head_dim:
            start, step = 2 * self.pairs + lane * self.vector, self.lanes * self.vector
            needed = not self.in_place or angles.known == False  # noqa: E712  (it may be a run-time value)
            when(needed, lambda: repeat(start, self.head_dim, step, pass_through))


@dataclass(frozen=True)
class _Heads:
    """One token's heads in one tensor."""

    address: Int64
    by_head: Int64
    by_column: Int64


class _Head:
    """One of a thread's heads, counted through q and then k. What is the same for all threads is a Python bool."""

    def __init__(self, kernel: RopeKernel, step: int, group: Int32) -> None:
        self.kernel, self.first = kernel, step * kernel.head_groups
        self.number = self.first + group
        self.exists, self.in_q = self._is_below(kernel.q_heads + kernel.k_heads), self._is_below(kernel.q_heads)

    def _is_below(self, limit: int) -> Any:
        return self.number < limit if self.first < limit < self.first + self.kernel.head_groups else self.first < limit

    def of(self, q: _Heads, k: _Heads) -> tuple[Int64, Any]:
        """Return its address and the stride of its columns."""
        size = self.kernel.dtype.itemsize
        in_q = q.address + q.by_head * size * self.number
        in_k = k.address + k.by_head * size * (self.number - self.kernel.q_heads)
        return select(self.in_q, in_q, in_k), select(self.in_q, q.by_column, k.by_column) if self.kernel.vector == 1 else 1


@functools.lru_cache(maxsize=4096)
def _plan(
    geometries: tuple[Any, ...], source_name: str, pairs: int, interleaved: bool, in_place: bool, device_index: int
) -> tuple[Callable[..., None] | None, list[int], list[int]]:
    """Return the launcher, if there is any work, and the integer arguments before and after the angles' addresses."""
    heads, positions, tables = geometries[:4], geometries[4], geometries[5:]
    dtype, shape = heads[0][:2]
    batch, length = (shape[0], shape[2]) if len(shape) == 4 else (1, shape[0])
    q_heads, k_heads, head_dim = shape[1], heads[1][1][1], shape[-1]
    values = batch * length * (q_heads + k_heads) * head_dim
    if values == 0:
        return None, [], []

    arguments = [stride for _, _, s, _ in heads for stride in (s if len(s) == 4 else (0, s[1], s[0], s[2]))]
    arguments += [*(_token_strides(*positions[1:3], length) if positions else (0, 0)), length, batch * length]
    source: Table | Computed
    table_arguments = []
    if source_name == "table":
        source = Table(tables[0][0], min(map(alignment, tables)))
        for _, sizes, strides, _ in tables:
            table_arguments += [strides[0] if len(sizes) == 3 and sizes[0] > 1 else 0, strides[-2]]
        table_arguments.append(tables[0][1][-2])
    else:
        source = Computed(tables[0][0], alignment(tables[0])) if tables[0] else Computed(None, VECTOR_BYTES)

    present = [geometry for geometry in heads if 0 not in geometry[1]]
    vector = math.gcd(min(map(alignment, present)) // dtype.itemsize, head_dim, 2 * pairs if interleaved else pairs)
    vector = vector if all(map(has_dense_rows, present)) else 1
    architecture = device.architecture(device_index)
    per_thread, threads, prefetch = tiling.for_rope(q_heads + k_heads, interleaved, values < tiling.FEW_VALUES)
    kernel = RopeKernel(
        architecture, dtype, q_heads, k_heads, head_dim, pairs, interleaved, in_place, vector,
        positions and positions[0], source, per_thread, threads,
        prefetch and architecture.overlaps_launches and vector * dtype.itemsize == VECTOR_BYTES,
    )  # fmt: skip
    return cache.load(kernel), arguments, table_arguments


def _token_strides(shape: Sequence[int], strides: Sequence[int], length: int) -> tuple[int, int]:
    if len(shape) == 2:
        return strides[0] if shape[0] > 1 else 0, strides[1]
    return 0 if shape[0] == length else length * strides[0], strides[0]


def launch(
    inputs: tuple[torch.Tensor, torch.Tensor],
    outputs: Any,
    positions: torch.Tensor | None,
    interleaved: bool,
    angles: tuple[str, int, tuple[Any, ...], tuple[float, ...]],
) -> None:
    """Without `outputs`, work in place.

    `angles` is `("table", pairs, (cos, sin), ())` or `("computed", pairs, (inv_freq,), (base, scale))`.
    """
    source_name, pairs, tables, scalars = angles
    if source_name == "table" and tables[0].numel() == 0:
        # Every position lies outside an empty table, and the kernel has no row to read instead.
        for tensor in outputs or inputs:
            tensor.fill_(math.nan)
        return
    tables = tuple(table if table is None or table.stride(-1) == 1 else table.contiguous() for table in tables)
    geometries, addresses = describe((*inputs, *(outputs or inputs), positions, *tables))
    if positions is None:
        addresses.insert(4, 0)
    device_index = inputs[0].get_device()
    function, arguments, table_arguments = _plan(geometries, source_name, pairs, interleaved, not outputs, device_index)
    if function is not None:
        if scalars:
            scalars = scalars[0] ** (-1 / pairs), scalars[1]
        device.call(function, device_index, *addresses[:5], *arguments, *addresses[5:], *table_arguments, *scalars)
