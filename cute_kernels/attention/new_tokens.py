"""The prologue: a warp to a row normalizes and rotates the queries and the new keys, and stores keys and values."""

import functools
import operator
from typing import Any, NamedTuple

from cutlass import Float32, Int32, Uint32, cute

from cute_kernels.attention.problem import Scalars, SharedLayout, Strided, Tensors
from cute_kernels.attention.unit import Span, Unit
from cute_kernels.core import ptx
from cute_kernels.core.control import select, when
from cute_kernels.core.numbers import fragment_of, pairwise, words
from cute_kernels.core.tile import store_vector


class _Row(NamedTuple):
    """A lane's share of one head of one token: two values for each of its pairs."""

    index: Int32
    values: list[Any]
    weights: list[Any]
    angles: list[tuple[Any, Any]]


class NewTokens:
    """Making it starts all its loads, so that they share one wait for memory."""

    def __init__(
        self, layout: SharedLayout, tensors: Tensors, call: Scalars, unit: Unit, warp: Int32, takes_keys: Any
    ) -> None:
        self._layout, self._tensors, self._call, self._unit = layout, tensors, call, unit
        problem, lane = layout.problem, cute.arch.thread_idx()[0] & 31
        half, rotated = problem.head_dim // 2, problem.rotary_pairs

        def below(first: int, end: int) -> Any:
            return first + 32 <= end or (first < end and lane < end - first)

        self._pairs = [(first + lane, below(first, rotated)) for first in range(0, half, 32)]
        # Each value's column, and whether it exists. Those that do not rotate are paired with their neighbours.
        self._columns: list[tuple[Int32, Any]] = []
        for first, (pair, rotates) in zip(range(0, half, 32), self._pairs, strict=True):
            is_apart = not problem.interleaved and rotates
            columns = select(is_apart, pair, 2 * pair), select(is_apart, pair + rotated, 2 * pair + 1)
            self._columns += [(column, below(first, half)) for column in columns]
        queries, tokens = (
            [first + warp for first in range(0, count, layout.tile.warps)]
            for count in (problem.rows, problem.most_tokens)
        )
        self._queries = [
            self._load(tensors.q, row, unit.head(row), unit.token(row), True, tensors.q_weight) for row in queries
        ]
        self._keys = [self._load(tensors.k, row, unit.kv_head, row, takes_keys, tensors.k_weight) for row in tokens]
        self._values = [self._load(tensors.v, row, unit.kv_head, row, takes_keys, None, False) for row in tokens]
        self._takes_keys = takes_keys

    def _load(
        self, source: Strided, index: Int32, head: Int32, token: Int32, wanted: Any, weight: Any, turns: bool = True
    ) -> _Row:
        sequence, wanted, tables = self._unit.sequence, (token < self._call.tokens) & wanted, self._tensors
        values = [source.load(sequence, head, token, at, inside=wanted & exists) for at, exists in self._columns]
        weights = [weight.load(at, inside=wanted & exists) for at, exists in self._columns if weight is not None]
        angles = [
            tuple(each.load(sequence, token, pair, inside=wanted & rotates) for each in (tables.cos, tables.sin))
            for pair, rotates in self._pairs
            if turns and rotates is not False
        ]
        return _Row(index, values, weights, angles)

    def _positioned(self, row: _Row) -> list[Any]:
        """Rounded after the norm and after the rotation, as the unfused ops are."""
        dtype, call, values = self._layout.problem.dtype, self._call, list(row.values)
        if row.weights:
            wide = [value.to(Float32) for value in values]
            total = pairwise(operator.add, [value * value for value in wide])
            for distance in (1, 2, 4, 8, 16):
                total += cute.arch.shuffle_sync_bfly(total, distance)
            factor = ptx.rsqrt(ptx.fma(total, 1 / self._layout.problem.head_dim, call.eps))
            weights = [weight.to(Float32) + call.weight_offset for weight in row.weights]
            values = [(value * factor * weight).to(dtype) for value, weight in zip(wide, weights, strict=True)]
        for at, angle in enumerate(row.angles):
            cos, sin, u, v = (each.to(Float32) for each in (*angle, *values[2 * at : 2 * at + 2]))
            turned = ptx.fma(u, cos, -ptx.multiply(v, sin)), ptx.fma(u, sin, ptx.multiply(v, cos))
            values[2 * at : 2 * at + 2] = [
                select(self._pairs[at][1], new, old).to(dtype) for new, old in zip(turned, (u, v), strict=True)
            ]
        return values

    def _leave(self, start: Int32, row: _Row, values: list[Any], kept: Any = True) -> None:
        for (column, exists), value in zip(self._columns, values, strict=True):
            bits = select(kept, words(fragment_of([value], type(value)))[0], 0)
            when(
                exists,
                functools.partial(ptx.store_shared, start + row.index * self._layout.pitch + 2 * column, bits, 2),
            )

    def _append(self, cache: Strided, span: Span, row: _Row, values: list[Any]) -> None:
        unit, slot = self._unit, Int32(Uint32(span.length + row.index) % Uint32(self._call.slots))
        for (column, exists), value in zip(self._columns, values, strict=True):
            address = cache.at(unit.sequence, unit.kv_head, slot, column)
            store_vector(fragment_of([value], type(value)), address, span.fits & (unit.first_row == 0) & exists)

    def store(self, shared: Int32, span: Span) -> None:
        """The slots that it writes are read by no CTA of this launch."""
        layout = self._layout

        def query(row: _Row) -> None:
            self._leave(shared + layout.queries, row, self._positioned(row))

        def key_and_value(key: _Row, value: _Row) -> None:
            positioned = self._positioned(key)
            self._leave(shared + layout.new_keys, key, positioned)
            self._leave(shared + layout.new_values, value, value.values, span.length + value.index >= span.start)
            self._append(self._tensors.key_cache, span, key, positioned)
            self._append(self._tensors.value_cache, span, value, value.values)

        for row in self._queries:
            when(row.index < layout.problem.rows, functools.partial(query, row))
        for key, value in zip(self._keys, self._values, strict=True):
            when(self._takes_keys & (key.index < self._call.tokens), functools.partial(key_and_value, key, value))
