"""A warp takes a token. Lane l holds the experts l, l + 32 and so on, as integer keys, and ends up with pick l."""

import math
import operator
from dataclasses import dataclass
from typing import Any

from cutlass import Float32, Int32, Int64, Uint32, cute

from cute_kernels.core import ptx
from cute_kernels.core.activations import sigmoid_of
from cute_kernels.core.control import await_earlier_kernels, pick, select, when
from cute_kernels.core.numbers import exp, fragment_of, narrow, ordered_key, pairwise, value_of_key
from cute_kernels.core.operands import RowOperands, Rows
from cute_kernels.core.reduce import across_threads
from cute_kernels.core.tile import ceil_div, load_vector, store_vector
from cute_kernels.runtime.device import Architecture

LANES, _WARPS = 32, 4
_NOBODY = 0xFFFFFFFF
# Keeps a sum of sigmoids that all underflow from dividing by 0.
_LEAST_SUM = 1e-20

# By slot. A key of 0 is an expert that cannot be picked.
Keys = dict[int, Uint32]


def _across_lanes(operation: str, word: Uint32) -> Uint32:
    return ptx.several(Uint32, 1, f"redux.sync.{operation} $0, $1, 0xFFFFFFFF;", word, in_order=True)[0]


def _largest_key(keys: Keys) -> Uint32:
    return _across_lanes("max.u32", pairwise(lambda a, b: select(a > b, a, b), list(keys.values())))


def _sum(value: Float32) -> Float32:
    return across_threads(operator.add, value, LANES)


@dataclass(frozen=True)
class RoutingKernel:
    architecture: Architecture
    # The logits, the bias, the weights and the indices.
    operands: RowOperands
    experts: int
    top_k: int
    groups: int
    is_sigmoid: bool
    renormalizes: bool

    def argument_types(self) -> list[Any]:
        """After those of the operands come the number of groups that are kept, and the scale."""
        return [*[Int64] * self.operands.argument_count, Int32, Float32]

    @cute.jit
    def __call__(self, stream: Any, arguments: tuple) -> None:
        self._launch(stream, arguments)

    def _launch(self, stream: Any, arguments: tuple) -> None:
        self.blockops_route_tokens(arguments).launch(
            grid=[Int32((self.operands.row_count(arguments) + (_WARPS - 1)) // _WARPS), 1, 1],
            block=[_WARPS * LANES, 1, 1],
            stream=stream,
            use_pdl=self.architecture.overlaps_launches,
        )

    @cute.kernel
    def blockops_route_tokens(self, arguments: tuple) -> None:
        self._trace(arguments)

    def _trace(self, arguments: tuple) -> None:
        thread = Uint32(cute.arch.thread_idx()[0])
        row = Int64(cute.arch.block_idx()[0]) * _WARPS + Int64(thread // LANES)
        token = _Token(self, row, thread % LANES, *self.operands.bind(iter(arguments)))
        await_earlier_kernels(self.architecture)
        when(row < self.operands.row_count(arguments), lambda: token.route(*arguments[-2:]))


class _Token:
    def __init__(self, kernel: RoutingKernel, row: Int64, lane: Uint32, *tensors: Any) -> None:
        self._kernel, self._row, self._lane = kernel, row, lane
        self._logits, self._bias, self._weights, self._indices = tensors

    def _expert(self, slot: int) -> Uint32:
        return self._lane + slot * LANES

    def _is_within(self, slot: int, start: int, stop: int) -> Any:
        if start <= slot * LANES and (slot + 1) * LANES <= stop:
            return True
        return (self._expert(slot) >= start) & (self._expert(slot) < stop)

    def _address(self, rows: Rows, column: Uint32) -> Int64:
        return rows.pointer(self._row).toint() + Int64(column) * rows.operand.dtype.itemsize

    def _load(self, rows: Rows, column: Uint32, inside: Any) -> Float32:
        return load_vector(rows.dtype, self._address(rows, column), 1, inside, -math.inf)[0].to(Float32)

    def _load_row(self, rows: Rows) -> list[Float32]:
        count = self._kernel.experts
        slots = range(ceil_div(count, LANES))
        return [self._load(rows, self._expert(slot), self._is_within(slot, 0, count)) for slot in slots]

    def _keys(self, values: list[Float32]) -> Keys:
        return self._only({slot: ordered_key(each) for slot, each in enumerate(values)}, 0, self._kernel.experts)

    def _only(self, keys: Keys, start: int, stop: int) -> Keys:
        slots = range(start // LANES, ceil_div(stop, LANES))
        return {slot: select(self._is_within(slot, start, stop), keys[slot], 0) for slot in slots}

    def _take_best(self, keys: Keys) -> tuple[Uint32, Uint32, Keys]:
        """The largest key, the first expert that has it, and the keys without that expert's."""
        best = _largest_key(keys)
        holders = [select(key == best, self._expert(slot), _NOBODY) for slot, key in keys.items()]
        expert = _across_lanes("min.u32", pairwise(lambda a, b: select(a < b, a, b), holders))
        return best, expert, {slot: select(self._expert(slot) != expert, key, 0) for slot, key in keys.items()}

    def _kept_groups(self, keys: Keys, top_groups: Int32) -> Uint32:
        """A bit for each group whose two best experts have one of the largest sums."""
        count, size, sums = self._kernel.groups, self._kernel.experts // self._kernel.groups, []
        for group in range(count):
            best, _, others = self._take_best(self._only(keys, group * size, (group + 1) * size))
            second = value_of_key(_largest_key(others)) if size > 1 else 0.0
            sums.append(ordered_key(value_of_key(best) + second))
        own = pick(self._lane, sums)
        ahead = sum(Int32((each > own) | ((each == own) & (self._lane > at))) for at, each in enumerate(sums))
        return _across_lanes("or.b32", Uint32(ahead < top_groups) << self._lane)

    def route(self, top_groups: Int32, scale: Float32) -> None:
        kernel, logits = self._kernel, self._load_row(self._logits)
        bias = None if self._bias is None else self._load_row(self._bias)
        ranks_scores = bias is not None or kernel.groups > 1
        if kernel.is_sigmoid:
            scores = [sigmoid_of(each, Float32) for each in logits]
        elif ranks_scores or not kernel.renormalizes:
            largest = value_of_key(_largest_key(self._keys(logits)))
            odds = [exp(each - largest) for each in logits]
            share = ptx.reciprocal(_sum(pairwise(operator.add, odds)))
            scores = [ptx.multiply(each, share) for each in odds]

        # Scores rank as their logits do, but rounding would tie some.
        keys = self._keys(logits if bias is None else list(map(operator.add, scores, bias)))
        if kernel.groups > 1:
            kept = self._kept_groups(self._keys(scores) if bias is None else keys, top_groups)
            size = kernel.experts // kernel.groups
            keys = {at: select(kept >> (self._expert(at) // size & 31) & 1 != 0, key, 0) for at, key in keys.items()}
        own = Uint32(0)
        for turn in range(kernel.top_k):
            _, expert, keys = self._take_best(keys)
            own = select(self._lane == turn, expert, own)

        has_pick = self._lane < kernel.top_k
        logit = self._load(self._logits, own, has_pick)
        if kernel.is_sigmoid:
            weight = select(has_pick, sigmoid_of(logit, Float32), 0.0)
            if kernel.renormalizes:
                weight = ptx.divide(weight, _sum(weight) + _LEAST_SUM)
        elif kernel.renormalizes:
            weight = exp(logit - value_of_key(_largest_key({0: ordered_key(logit)})))
            weight *= ptx.reciprocal(_sum(weight))
            if ranks_scores:
                # A NaN ties all the scores, and so may not be among the picks.
                weight = select(share == share, weight, math.nan)
        else:
            weight = exp(logit - largest) * share
        self._store(self._weights, narrow([weight * scale], self._weights.dtype), has_pick)
        self._store(self._indices, fragment_of([Int64(own)], Int64), has_pick)

    def _store(self, rows: Rows, fragment: cute.Tensor, inside: Any) -> None:
        store_vector(fragment, self._address(rows, self._lane), inside)
