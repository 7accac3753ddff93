"""A block takes a few heads of q or of k, for several tokens. In the backward it loops over more tokens."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from cutlass import Float32, Int32, Int64, Uint64, cute

from cute_kernels.core import occupancy
from cute_kernels.core.control import await_earlier_kernels, keep_loads_together, repeat, when
from cute_kernels.core.numbers import ELEMENT_TYPES
from cute_kernels.core.operands import VECTOR_BYTES, Operand, Rows
from cute_kernels.core.reduce import RowSums
from cute_kernels.core.tile import Lane, Tile, ceil_div
from cute_kernels.qk_norm_rope.rotation import Rotation, exchange_buffer
from cute_kernels.rope.angles import Table, Token, position_of
from cute_kernels.rowwise.producers import norm
from cute_kernels.rowwise.producers.norm_gradient import RowGradient, Span, store_weight_sums, zero_weight_sums
from cute_kernels.runtime.device import Architecture


@dataclass(frozen=True)
class Side:
    """q or k."""

    groups: int
    heads_per_group: int
    # The input and the output, and in the backward the gradient of the rotated heads.
    heads: tuple[Operand, ...]
    weight: Operand


class _Heads(NamedTuple):
    operand: Operand
    address: Int64
    # In bytes: by batch, token and head.
    strides: Sequence[Int64]

    def of(self, token: Token, head: Int32) -> Rows:
        by_batch, by_token, by_head = self.strides
        address = self.address + token.batch * by_batch + token.index * by_token + by_head * head
        return Rows(self.operand, address, lambda row: 0)


class _Common(NamedTuple):
    position_address: Sequence[Int64]
    table_addresses: Sequence[Int64]
    position_strides: Sequence[Int64]
    table_arguments: Sequence[Int64]
    length: Int64
    token_count: Int64
    # How many blocks share the tokens of one group of heads.
    slots: Int64
    eps: Float32
    offset: Float32
    exchange: cute.Pointer


def _take(arguments: Iterator[Any], count: int) -> list[Any]:
    return list(itertools.islice(arguments, count))


@dataclass(frozen=True)
class QkNormRopeKernel:
    architecture: Architecture
    sides: tuple[Side, ...]
    tile: Tile
    pairs: int
    interleaved: bool
    has_offset: bool
    position_dtype: torch.dtype | None
    table: Table
    backward: bool
    prefetches: bool

    @property
    def _side_addresses(self) -> int:
        """Of its heads, its weight, and in the backward the blocks' sums for the weight."""
        return 5 if self.backward else 3

    def argument_types(self) -> list[Any]:
        """Each side's addresses, `_Common`'s addresses, each side's strides, and the rest of `_Common`."""
        sides = sum(self._side_addresses + 3 * len(side.heads) for side in self.sides)
        common = (self.position_dtype is not None) + 4 + len(self.table.argument_types()) + 3
        return [*[Int64] * (sides + common), Float32, Float32]

    @cute.jit
    def __call__(self, stream: Any, arguments: tuple) -> None:
        self.blockops_qk_norm_rope(arguments).launch(
            grid=[Int32(arguments[-3] * self._groups), 1, 1],
            block=[self.tile.block_threads, 1, 1],
            max_number_threads=[occupancy.ROOMY_THREADS, 1, 1],
            min_blocks_per_mp=int(self.backward),
            stream=stream,
            use_pdl=self.architecture.overlaps_launches,
        )

    @property
    def _groups(self) -> int:
        return sum(side.groups for side in self.sides)

    @cute.kernel
    def blockops_qk_norm_rope(self, arguments: tuple) -> None:
        self._trace(iter(arguments))

    def _trace(self, arguments: Iterator[Any]) -> None:
        addresses = [_take(arguments, self._side_addresses) for _ in self.sides]
        angle_addresses = _take(arguments, self.position_dtype is not None), _take(arguments, 2)
        heads = [
            [_Heads(operand, at, _take(arguments, 3)) for operand, at in zip(side.heads, own, strict=False)]
            for side, own in zip(self.sides, addresses, strict=True)
        ]
        table_count = len(self.table.argument_types())
        given = *angle_addresses, _take(arguments, 2), _take(arguments, table_count), *arguments
        common = _Common._make((*given, exchange_buffer(self.tile, ELEMENT_TYPES[self.sides[0].heads[0].dtype])))
        block = cute.arch.block_idx()[0]
        slot, group = block // self._groups, block % self._groups

        def work(which: int) -> None:
            side, own_group = self.sides[which], group - which * self.sides[0].groups
            numbers = [own_group * side.heads_per_group + head for head in range(side.heads_per_group)]
            weight = Rows(side.weight, addresses[which][len(side.heads)], lambda row: 0)
            if not self.backward:
                self._forward(common, slot, numbers, weight, *heads[which])
                return
            width, sums = self.tile.width, self._backward(common, slot, numbers, weight, *heads[which])
            operand = Operand(torch.float32, VECTOR_BYTES if width % 4 == 0 else 4, width)
            partials = Rows(operand, addresses[which][-1], lambda row: row * width)
            lane = Lane.of_block(self.tile, slot, common.token_count, 1)
            store_weight_sums(lane, sums, partials, Int64(slot) * side.groups + own_group)

        when(len(self.sides) == 1 or group < self.sides[0].groups, lambda: work(0), lambda: work(1))

    def _token(self, common: _Common, lane: Lane) -> Token:
        batch = Int64(Uint64(lane.readable_row) // Uint64(common.length))
        return Token(batch, lane.readable_row - batch * common.length, None)

    def _rotation(self, common: _Common, lane: Lane, token: Token) -> Rotation:
        position = position_of(self.position_dtype, common.position_address, common.position_strides, token)
        arguments, token = (*common.table_addresses, *common.table_arguments), token._replace(position=position)
        look_up = functools.partial(self.table.angles, arguments, token, pairs=self.pairs)
        return Rotation(lane, self.pairs, self.interleaved, self.backward, look_up, common.exchange)

    def _forward(self, common: _Common, slot: Int32, numbers: Sequence[Int32], weight: Rows, *heads: _Heads) -> None:
        lane, (x, y) = Lane.of_block(self.tile, slot, common.token_count, 1), heads
        token, offset = self._token(common, lane), common.offset if self.has_offset else None
        sources = [x.of(token, number) for number in numbers]
        for rows in sources if self.architecture.overlaps_launches and self.prefetches else ():
            lane.prefetch(rows)
        await_earlier_kernels(self.architecture)
        loaded, weights = [lane.load(rows) for rows in sources], lane.load(weight)
        keep_loads_together()
        rotation = self._rotation(common, lane, token)
        for number, fragments in zip(numbers, loaded, strict=True):
            sums = RowSums(norm.add_square, 1, self.tile, x.operand.dtype)
            sums.add(fragments)
            rstd = norm.reciprocal_rms(sums.totals()[0], self.tile.width, common.eps)
            normalized = norm.scaled(norm.weighted(fragments, weights, offset), rstd, sources[0].dtype)
            lane.store(y.of(token, number), rotation.apply(normalized))

    def _backward(
        self, common: _Common, slot: Int32, numbers: Sequence[Int32], weight: Rows, *heads: _Heads
    ) -> list[cute.Tensor]:
        """Return this thread's sums for the weight."""
        (x, grad_x, grad_y), offset = heads, common.offset if self.has_offset else None

        def lane_at(turn: Any) -> Lane:
            return Lane.of_block(self.tile, slot + turn * common.slots, common.token_count, 1)

        def take(turn: Int32) -> None:
            lane = lane_at(turn)
            token = self._token(common, lane)
            loaded = [[lane.load(each.of(token, number)) for each in (x, grad_y)] for number in numbers]
            weights = lane.load(weight)
            keep_loads_together()
            rotation = self._rotation(common, lane, token)
            for number, (fragments, grads) in zip(numbers, loaded, strict=True):
                target, span = grad_x.of(token, number), Span.of((fragments, rotation.apply(grads), weights), offset)
                gradient = RowGradient(lane, target, common.eps)
                gradient.add(span)
                gradient.close(turn)
                lane.store(target, gradient.of_input(span))
                gradient.add_to_weights(span, sums)

        sums = zero_weight_sums(lane_at(0))
        await_earlier_kernels(self.architecture)
        turns = ceil_div(ceil_div(common.token_count, self.tile.rows) - slot, common.slots)
        repeat(Int32(0), Int32(turns), 1, take)
        return sums
