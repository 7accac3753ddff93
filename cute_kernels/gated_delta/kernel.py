"""A CTA takes one sequence's key head with its group of value heads, so no other reads the history that it shifts.

The state is read once. A thread holds four columns of some rows, and sums their products with both k and q:

    delta = beta * (v - decay * S.T @ k)
    out = decay * S.T @ q + (k @ q) * delta
    S = decay * S + outer(k, delta)

q and k go into those sums as they are, and their norms are applied afterwards.
"""

import functools
import operator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from cutlass import Float32, Int32, Int64, Uint8, Uint32, cute

from cute_kernels.core import ptx
from cute_kernels.core.activations import sigmoid_of
from cute_kernels.core.control import await_earlier_kernels, select, when
from cute_kernels.core.numbers import ELEMENT_TYPES, elements, exp, fragment_of, magnitude, narrow, pairwise
from cute_kernels.core.reduce import each_across_threads
from cute_kernels.core.tile import load_vector, store_vector
from cute_kernels.runtime.device import Architecture

_MOST_THREADS = 512
# The value heads whose states are in registers at a time.
_ROUND = 2
_L2_EPS = 1e-6


class Tensors(NamedTuple):
    qkv: Any
    z: Any
    a: Any
    b: Any
    conv_state: Any
    state: Any
    conv_weight: Any
    a_log: Any
    dt_bias: Any
    norm_weight: Any
    y: Any


_RANKS = Tensors(2, 2, 2, 2, 3, 4, 2, 1, 1, 1, 2)


class _Strided(NamedTuple):
    dtype: Any
    address: Int64
    strides: list[Int64]

    def at(self, *index: Any) -> Int64:
        offsets = [Int64(each) * stride for each, stride in zip(index, self.strides, strict=True)]
        return self.address + pairwise(operator.add, offsets) * (self.dtype.width // 8)

    def element(self, *index: Any, inside: Any = True) -> cute.Tensor:
        return load_vector(self.dtype, self.at(*index), 1, inside)

    def value(self, *index: Any) -> Float32:
        return self.element(*index)[0].to(Float32)


@dataclass(frozen=True)
class GatedDeltaKernel:
    architecture: Architecture
    dtypes: tuple[torch.dtype, ...]
    # Value heads to a key head.
    group: int
    key_dim: int
    value_dim: int
    taps: int
    # Whether the state's rows are dense and aligned.
    in_vectors: bool

    @property
    def threads(self) -> int:
        return min(self.key_dim * self.value_dim // 4, _MOST_THREADS)

    @property
    def channels(self) -> int:
        """A CTA's q, k and v."""
        return 2 * self.key_dim + self.group * self.value_dim

    def shared_offsets(self) -> tuple[int, int, int, int]:
        """In floats: where the partial sums, the deltas with the decays, and the outputs begin, and where all end."""
        sums = self.channels
        deltas = sums + _ROUND * 2 * 4 * self.threads
        outputs = deltas + _ROUND * 2 * self.value_dim
        return sums, deltas, outputs, outputs + _ROUND * self.value_dim

    def argument_types(self) -> list[Any]:
        """The addresses, all the strides, the batch size, the number of key heads, and eps."""
        return [Int64] * (len(_RANKS) + sum(_RANKS)) + [Int32, Int32, Float32]

    @cute.jit
    def __call__(self, stream: Any, arguments: tuple) -> None:
        self._launch(stream, arguments)

    def _launch(self, stream: Any, arguments: tuple) -> None:
        self.blockops_decode_gated_delta(arguments).launch(
            grid=[arguments[-3] * arguments[-2], 1, 1],
            block=[self.threads, 1, 1],
            smem=4 * self.shared_offsets()[-1],
            stream=stream,
            use_pdl=self.architecture.overlaps_launches,
        )

    @cute.kernel
    def blockops_decode_gated_delta(self, arguments: tuple) -> None:
        self._trace(arguments)

    def _trace(self, arguments: tuple) -> None:
        strides = iter(arguments[len(_RANKS) :])
        described = zip(self.dtypes, arguments, _RANKS, strict=False)
        tensors = [
            _Strided(ELEMENT_TYPES[dtype], at, [next(strides) for _ in range(rank)]) for dtype, at, rank in described
        ]
        _Group(self, Tensors(*tensors), *arguments[-2:]).step()


def _silu(x: Float32) -> Float32:
    return x * sigmoid_of(x, Float32)


def _softplus(x: Float32) -> Float32:
    """log(1 + e) is 2 * atanh(e / (2 + e)). The fast logarithm is too coarse near 1, where decays are slowest."""
    small = exp(-magnitude(x))
    ratio, series = ptx.divide(small, small + 2.0), Float32(0.0)
    for order in range(15, 0, -2):
        series = ptx.fma(series, ratio * ratio, 2 / order)
    return ptx.fma(series, ratio, ptx.larger(x, 0.0))


class _Round(NamedTuple):
    """What a thread has loaded for some value heads: its part of each state, and the scalars of one head's column."""

    heads: range
    # By head, row and column.
    states: list[list[list[Float32]]]
    head: Int32
    a: Float32
    b: Float32
    z: Float32
    a_log: Float32
    dt_bias: Float32
    norm_weight: Float32


class _Group:
    def __init__(self, kernel: GatedDeltaKernel, tensors: Tensors, key_heads: Int32, eps: Float32) -> None:
        self._kernel, self._tensors, self._key_heads, self._eps = kernel, tensors, key_heads, eps
        cta, self._thread = Int32(cute.arch.block_idx()[0]), Int32(cute.arch.thread_idx()[0])
        self._sequence, self._key_head = cta // key_heads, cta % key_heads
        # The threads stand in `_bands` rows of the state, and step down by that many.
        across = kernel.value_dim // 4
        self._bands = kernel.threads // across
        self._rows = [self._thread // across + first for first in range(0, kernel.key_dim, self._bands)]
        self._first_column, self._own_column = self._thread % across * 4, self._thread % kernel.value_dim
        self._shared = Int32(cute.arch.get_dyn_smem(Uint8, 16).toint())
        self._sums, self._deltas, self._outputs, _ = kernel.shared_offsets()

    def step(self) -> None:
        kernel = self._kernel
        if kernel.architecture.overlaps_launches:
            self._prefetch()
        await_earlier_kernels(kernel.architecture)
        windows = [self._load_window(first) for first in range(0, kernel.channels, kernel.threads)]
        for first in range(0, kernel.group, _ROUND):
            loaded = self._load_round(range(first, min(first + _ROUND, kernel.group)))
            if first == 0:
                for window in windows:
                    self._convolve(*window)
                cute.arch.barrier()
                norms = self._norms()
            self._sum_products(loaded)
            cute.arch.barrier()
            is_column = self._thread < len(loaded.heads) * kernel.value_dim
            when(is_column, functools.partial(self._finish_column, loaded, *norms))
            cute.arch.barrier()
            self._store_output(loaded, is_column)
            self._store_states(loaded)

    def _read(self, offset: Any, count: int = 1) -> list[Float32]:
        return [word.bitcast(Float32) for word in ptx.load_shared(self._shared + 4 * offset, 4 * count)]

    def _write(self, offset: Any, *values: Float32) -> None:
        ptx.store_shared_words(self._shared + 4 * offset, [value.bitcast(Uint32) for value in values])

    def _head(self, in_group: Any) -> Int32:
        return self._key_head * self._kernel.group + in_group

    def _channel(self, place: Int32) -> Int32:
        """From a place among the CTA's q, k and v to the channel among all heads'."""
        key_dim, own_values = self._kernel.key_dim, self._kernel.group * self._kernel.value_dim
        of_keys = (place // key_dim * self._key_heads + self._key_head) * key_dim + place % key_dim
        of_values = 2 * key_dim * (self._key_heads - 1) + self._key_head * own_values + place
        return select(place < 2 * key_dim, of_keys, of_values)

    def _prefetch(self) -> None:
        kernel, tensors = self._kernel, self._tensors
        channel = self._channel(self._thread % kernel.channels)
        ptx.prefetch_line_to_l2(tensors.conv_state.at(self._sequence, channel, 0))
        ptx.prefetch_line_to_l2(tensors.conv_weight.at(channel, 0))
        ptx.prefetch_line_to_l2(tensors.norm_weight.at(self._own_column))
        for each in (tensors.a_log, tensors.dt_bias):
            ptx.prefetch_line_to_l2(each.at(self._head(0)))
        # One value in each 128 bytes.
        place = 32 * self._thread % (kernel.key_dim * kernel.value_dim)
        for head in range(kernel.group):
            index = self._head(head), place // kernel.value_dim, place % kernel.value_dim
            ptx.prefetch_line_to_l2(tensors.state.at(self._sequence, *index))

    def _load_window(self, first: int) -> tuple[Any, ...]:
        """A channel's last inputs with the new one, and its weights."""
        tensors, taps, place = self._tensors, self._kernel.taps, self._thread + first
        channel, inside = self._channel(place), place < self._kernel.channels
        inputs = [tensors.conv_state.element(self._sequence, channel, tap, inside=inside) for tap in range(1, taps)]
        inputs.append(tensors.qkv.element(self._sequence, channel, inside=inside))
        weights = [tensors.conv_weight.element(channel, tap, inside=inside) for tap in range(taps)]
        return place, inputs, weights

    def _convolve(self, place: Int32, inputs: list[cute.Tensor], weights: list[cute.Tensor]) -> None:
        def convolve() -> None:
            total = Float32(0.0)
            for tap, (value, weight) in enumerate(zip(inputs, weights, strict=True)):
                total = ptx.fma(value[0].to(Float32), weight[0].to(Float32), total)
                store_vector(value, self._tensors.conv_state.at(self._sequence, self._channel(place), tap))
            self._write(place, _silu(total))

        when(place < self._kernel.channels, convolve)

    def _state_addresses(self, head: int, row: Int32) -> list[Int64]:
        columns = [self._first_column + at for at in range(1 if self._kernel.in_vectors else 4)]
        return [self._tensors.state.at(self._sequence, self._head(head), row, column) for column in columns]

    def _load_round(self, heads: range) -> _Round:
        tensors, value_dim = self._tensors, self._kernel.value_dim
        own = self._thread // value_dim % len(heads)
        head = self._head(own + heads[0])
        scalars = [
            *(each.value(self._sequence, head) for each in (tensors.a, tensors.b)),
            tensors.z.value(self._sequence, head * value_dim + self._own_column),
            *(each.value(head) for each in (tensors.a_log, tensors.dt_bias)),
            tensors.norm_weight.value(self._own_column),
        ]

        def four(addresses: list[Int64]) -> list[Float32]:
            return [each for at in addresses for each in elements(load_vector(Float32, at, 4 // len(addresses)))]

        states = [[four(self._state_addresses(each, row)) for row in self._rows] for each in heads]
        return _Round(heads, states, own, *scalars)

    def _sums_over(self, size: int, terms: Any) -> list[Float32]:
        """Sum `terms(index)` from 0 to `size`. Each warp does so for itself."""
        lanes = min(size, cute.arch.WARP_SIZE)
        own = zip(*(terms(self._thread % lanes + first) for first in range(0, size, lanes)), strict=True)
        return each_across_threads(operator.add, [pairwise(operator.add, each) for each in own], lanes, 1)

    def _norms(self) -> tuple[Float32, Float32, Float32]:
        """The factors of q and of k, and the product of the two vectors without them."""
        key_dim = self._kernel.key_dim

        def terms(index: Int32) -> list[Float32]:
            (q,), (k,) = self._read(index), self._read(key_dim + index)
            return [ptx.multiply(a, b) for a, b in ((q, q), (k, k), (q, k))]

        qq, kk, qk = self._sums_over(key_dim, terms)
        return ptx.rsqrt(qq + _L2_EPS) * key_dim**-0.5, ptx.rsqrt(kk + _L2_EPS), qk

    def _sum_products(self, loaded: _Round) -> None:
        """Leave `[head, q or k, band, column]` in shared memory."""
        for side in range(2):
            factors = [self._read(side * self._kernel.key_dim + row)[0] for row in self._rows]
            for head, state in enumerate(loaded.states):
                sums = [Float32(0.0)] * 4
                for factor, values in zip(factors, state, strict=True):
                    sums = [ptx.fma(factor, value, total) for value, total in zip(values, sums, strict=True)]
                self._write(self._sums + 4 * ((2 * head + side) * self._kernel.threads + self._thread), *sums)

    def _finish_column(self, loaded: _Round, q_factor: Float32, k_factor: Float32, qk: Float32) -> None:
        kernel, value_dim = self._kernel, self._kernel.value_dim
        first = self._sums + loaded.head * (8 * kernel.threads) + self._own_column
        with_q, with_k = (
            pairwise(operator.add, [self._read(start + band * value_dim)[0] for band in range(self._bands)])
            for start in (first, first + 4 * kernel.threads)
        )
        (v,) = self._read(2 * kernel.key_dim + loaded.heads[0] * value_dim + self._thread)
        decay = exp(-exp(loaded.a_log) * _softplus(loaded.a + loaded.dt_bias))
        delta = ptx.multiply(ptx.fma(with_k, -decay * k_factor, v), sigmoid_of(loaded.b, Float32) * k_factor)
        self._write(self._deltas + self._thread, delta)
        self._write(self._deltas + _ROUND * value_dim + self._thread, decay)
        self._write(self._outputs + self._thread, ptx.fma(qk, delta, decay * with_q) * q_factor)

    def _store_output(self, loaded: _Round, is_column: Any) -> None:
        y, value_dim = self._tensors.y, self._kernel.value_dim
        first = self._outputs + loaded.head * value_dim

        def square(index: Int32) -> list[Float32]:
            (value,) = self._read(first + index)
            return [ptx.multiply(value, value)]

        factor = ptx.rsqrt(ptx.fma(self._sums_over(value_dim, square)[0], 1 / value_dim, self._eps))
        result = self._read(first + self._own_column)[0] * factor * loaded.norm_weight * _silu(loaded.z)
        column = self._head(loaded.head + loaded.heads[0]) * value_dim + self._own_column
        store_vector(narrow([result], y.dtype), y.at(self._sequence, column), is_column)

    def _store_states(self, loaded: _Round) -> None:
        kernel = self._kernel
        keys = [self._read(kernel.key_dim + row)[0] for row in self._rows]
        for at, (head, state) in enumerate(zip(loaded.heads, loaded.states, strict=True)):
            deltas = self._read(self._deltas + at * kernel.value_dim + self._first_column, 4)
            (decay,) = self._read(self._deltas + (_ROUND + at) * kernel.value_dim)
            for row, key, values in zip(self._rows, keys, state, strict=True):
                new = [ptx.fma(key, delta, value * decay) for delta, value in zip(deltas, values, strict=True)]
                addresses = self._state_addresses(head, row)
                for address, part in zip(addresses, [new] if kernel.in_vectors else zip(new), strict=True):
                    store_vector(fragment_of(part, Float32), address)
