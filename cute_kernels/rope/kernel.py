"""A thread takes a few neighbouring pairs of one token in several heads, so it finds their angles once."""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from cutlass import Float32, Int32, Int64, Uint64, cute

from cute_kernels.core import ptx
from cute_kernels.core.control import await_earlier_kernels, keep_loads_together, repeat, select, when
from cute_kernels.core.numbers import ELEMENT_TYPES, narrow, widen
from cute_kernels.core.operands import VECTOR_BYTES, global_pointer
from cute_kernels.core.tile import ceil_div, shaped_like
from cute_kernels.rope.angles import Angles, Computed, Table, Token, position_of
from cute_kernels.runtime.device import Architecture

_BLOCK_THREADS = 128


class _Arguments(NamedTuple):
    """The launcher's arguments in their order. Addresses and strides are those of q, k and their two outputs."""

    addresses: Sequence[Int64]
    position_address: Sequence[Int64]
    angle_addresses: Sequence[Int64]
    # In bytes: by batch, token, head and column.
    strides: Sequence[Int64]
    # In elements: by batch and token.
    position_strides: Sequence[Int64]
    # Tokens in a sequence, and in all.
    counts: Sequence[Int64]
    angle_arguments: Sequence[Any]


class _Head(NamedTuple):
    """One head of one token in one tensor."""

    address: Int64
    column_bytes: Int64 | int


@dataclass(frozen=True)
class RopeKernel:
    architecture: Architecture
    dtype: torch.dtype
    q_heads: int
    k_heads: int
    head_dim: int
    pairs: int
    interleaved: bool
    # By the opposite angle, as gradients do.
    turns_back: bool
    in_place: bool
    # Elements in one access. At 1 the columns may have any stride.
    vector: int
    position_dtype: torch.dtype | None
    source: Table | Computed
    heads_per_thread: int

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

    def _group_sizes(self) -> tuple[int, ...]:
        return 4, int(self.position_dtype is not None), self.source.tensor_count, 16, 2, 2

    def argument_types(self) -> list[Any]:
        return [Int64] * sum(self._group_sizes()) + self.source.argument_types()

    def _named(self, arguments: Sequence[Any]) -> _Arguments:
        edges = [0, *itertools.accumulate(self._group_sizes()), len(arguments)]
        return _Arguments(*(arguments[start:stop] for start, stop in itertools.pairwise(edges)))

    @cute.jit
    def __call__(self, stream: Any, arguments: tuple) -> None:
        threads = self._named(arguments).counts[1] * (self.lanes * self.head_groups)
        self.blockops_rope(arguments).launch(
            grid=[Int32(ceil_div(threads, _BLOCK_THREADS)), 1, 1],
            block=[_BLOCK_THREADS, 1, 1],
            stream=stream,
            use_pdl=self.architecture.overlaps_launches,
        )

    @cute.kernel
    def blockops_rope(self, arguments: tuple) -> None:
        self._trace(self._named(arguments))

    def _trace(self, given: _Arguments) -> None:
        length, token_count = given.counts
        thread = Int64(cute.arch.block_idx()[0]) * _BLOCK_THREADS + cute.arch.thread_idx()[0]
        threads_per_token = self.lanes * self.head_groups
        flat_token, within_token = thread // threads_per_token, Int32(thread % threads_per_token)
        group, lane = within_token // self.lanes, within_token % self.lanes
        batch = Int64(Uint64(flat_token) // Uint64(length))
        index = flat_token - batch * length
        steps = range(self.heads_per_thread)
        exists = [self._is_below(step, group, self.q_heads + self.k_heads) for step in steps]
        sources = [self._head(given, 0, batch, index, step, group) for step in steps]

        def prefetch() -> None:
            size = Int32((2 * self.pairs if self.in_place else self.head_dim) * self.dtype.itemsize)
            for step in steps:
                when(exists[step], functools.partial(ptx.prefetch_to_l2, sources[step].address, size))

        def work() -> None:
            token = Token(batch, index, None)
            position = position_of(self.position_dtype, given.position_address, given.position_strides, token)
            fragments = [self._load(exists[step], sources[step], lane) for step in steps]
            keep_loads_together()
            count, angle_arguments = self.pairs_per_thread, (*given.angle_addresses, *given.angle_arguments)
            angles = self.source.angles(
                angle_arguments, token._replace(position=position), lane * count, count, self.pairs
            )
            angles = angles._replace(cos=[select(angles.known, cos, Float32(math.nan)) for cos in angles.cos])
            if self.turns_back:
                angles = angles._replace(sin=[-sin for sin in angles.sin])
            for step in steps:
                target = sources[step] if self.in_place else self._head(given, 2, batch, index, step, group)
                when(exists[step], functools.partial(self._store_turned, fragments[step], angles, target, lane))
                if 2 * self.pairs < self.head_dim:
                    when(exists[step], functools.partial(self._pass_rest, sources[step], angles.known, target, lane))

        if self.architecture.overlaps_launches and self.vector * self.dtype.itemsize == VECTOR_BYTES:
            when((flat_token < token_count) & (lane == 0), prefetch)
        await_earlier_kernels(self.architecture)
        when(flat_token < token_count, work)

    def _is_below(self, step: int, group: Int32, limit: int) -> Any:
        """Compare a head's number, counted through q and then k. It is a Python bool where all threads agree."""
        first = step * self.head_groups
        return first + group < limit if first < limit < first + self.head_groups else first < limit

    def _head(self, given: _Arguments, q_place: int, batch: Int64, index: Int64, step: int, group: Int32) -> _Head:
        def head_in(place: int, number: Int32) -> _Head:
            by_batch, by_token, by_head, by_column = given.strides[4 * place : 4 * place + 4]
            address = given.addresses[place] + batch * by_batch + index * by_token + by_head * number
            return _Head(address, by_column)

        number, in_q = step * self.head_groups + group, self._is_below(step, group, self.q_heads)
        q, k = head_in(q_place, number), head_in(q_place + 1, number - self.q_heads)
        column_bytes = select(in_q, q.column_bytes, k.column_bytes) if self.vector == 1 else self.dtype.itemsize
        return _Head(select(in_q, q.address, k.address), column_bytes)

    def _columns(self, head: _Head, first: Int32, shape: tuple[int, ...], stride: tuple[int, ...]) -> cute.Tensor:
        """`first` is a multiple of the vector, and `stride` counts columns."""
        size = self.dtype.itemsize
        address = head.address + Int64(first) * head.column_bytes
        layout = cute.make_layout(shape, stride=tuple(each * (head.column_bytes // size) for each in stride))
        return cute.make_tensor(global_pointer(ELEMENT_TYPES[self.dtype], address, self.vector * size), layout)

    def _own_pairs(self, head: _Head, lane: Int32) -> cute.Tensor:
        count = self.pairs_per_thread
        if self.interleaved:
            return self._columns(head, lane * (2 * count), (2, count), (1, 2))
        return self._columns(head, lane * count, (count, 2), (1, self.pairs))

    def _load(self, exists: Any, source: _Head, lane: Int32) -> cute.Tensor:
        pairs = self._own_pairs(source, lane)
        fragment = cute.make_rmem_tensor(cute.size(pairs), pairs.element_type)
        when(exists, lambda: cute.autovec_copy(pairs, shaped_like(fragment, pairs)))
        return fragment

    def _store_turned(self, fragment: cute.Tensor, angles: Angles, target: _Head, lane: Int32) -> None:
        values = widen(fragment)
        for pair, (cos, sin) in enumerate(zip(angles.cos, angles.sin, strict=True)):
            first, second = (2 * pair, 2 * pair + 1) if self.interleaved else (pair, pair + self.pairs_per_thread)
            u, v = values[first], values[second]
            values[first], values[second] = ptx.fma(u, cos, -(v * sin)), ptx.fma(v, cos, u * sin)
        pairs = self._own_pairs(target, lane)
        cute.autovec_copy(shaped_like(narrow(values, fragment.element_type), pairs), pairs)

    def _pass_rest(self, source: _Head, known: Any, target: _Head, lane: Int32) -> None:
        """Copy the columns past the rotary width, or make them NaN with the rest of their token."""

        def pass_vector(column: Int32) -> None:
            values = cute.make_rmem_tensor((self.vector,), ELEMENT_TYPES[self.dtype])
            old, new = (self._columns(head, column, (self.vector,), (1,)) for head in (source, target))
            when(known, lambda: cute.autovec_copy(old, values), lambda: values.fill(math.nan))
            cute.autovec_copy(values, new)

        def pass_all() -> None:
            repeat(2 * self.pairs + lane * self.vector, self.head_dim, self.lanes * self.vector, pass_vector)

        when(self.in_place and known, lambda: None, pass_all)
