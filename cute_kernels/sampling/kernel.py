"""A cluster takes a row, and goes over it several times.

Top-k's threshold is found two bits a pass. Then the tokens race: the one with the most probability over its noise
wins. If the winner lies outside top-p, so does every token below it, and those above it race again.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from cutlass import Float32, Int32, Int64, Uint8, Uint32, cute

from cute_kernels.core import ptx
from cute_kernels.core.control import await_earlier_kernels, repeat, repeat_while, select, when
from cute_kernels.core.numbers import ELEMENT_TYPES, elements, fragment_of, ordered_key, widen
from cute_kernels.core.tile import load_vector, store_vector
from cute_kernels.runtime.device import Architecture
from cute_kernels.sampling.all_reduce import SHARED_BYTES, THREADS, AllReduce, Words

VECTOR = 8
# How many leading bits of its fp32 form tell one value from another, rounded up to an even number.
_KEY_BITS = {torch.bfloat16: 16, torch.float16: 20, torch.float32: 32}


class _Numbers(NamedTuple):
    rows: Int32
    vocabulary: Int32
    top_k: Int32
    # log2(e) over the temperature.
    sharpness: Float32
    top_p: Float32
    min_p: Float32


def _better(a: Words, b: Words) -> Words:
    """Of two pairs of a key and an index, that with the larger key, or else the earlier."""
    wins = (a[0] > b[0]) | ((a[0] == b[0]) & (a[1] < b[1]))
    return [select(wins, a[0], b[0]), select(wins, a[1], b[1])]


def _better_and_mass(a: Words, b: Words) -> Words:
    return [*_better(a, b), (a[2].bitcast(Float32) + b[2].bitcast(Float32)).bitcast(Uint32)]


def _added(a: Words, b: Words) -> Words:
    return [x + y for x, y in zip(a, b, strict=True)]


@dataclass(frozen=True)
class SamplingKernel:
    architecture: Architecture
    dtype: torch.dtype
    has_noise: bool
    # Whether rows are aligned, and hold whole vectors.
    in_vectors: bool
    ctas: int

    def argument_types(self) -> list[Any]:
        """The addresses of the tokens, the logits and the noise, the last two's strides in bytes, and the numbers."""
        return [Int64] * (3 + 2 * self.has_noise) + list(_Numbers.__annotations__.values())

    @cute.jit
    def __call__(self, stream: Any, arguments: tuple) -> None:
        self._launch(stream, arguments)

    def _launch(self, stream: Any, arguments: tuple) -> None:
        self.blockops_sample_tokens(arguments).launch(
            grid=[arguments[-len(_Numbers._fields)] * self.ctas, 1, 1],
            block=[THREADS, 1, 1],
            cluster=[self.ctas, 1, 1] if self.ctas > 1 else None,
            smem=SHARED_BYTES,
            stream=stream,
            use_pdl=self.architecture.overlaps_launches,
        )

    @cute.kernel
    def blockops_sample_tokens(self, arguments: tuple) -> None:
        self._trace(arguments)

    def _trace(self, arguments: tuple) -> None:
        inputs, block = 1 + self.has_noise, Uint32(cute.arch.block_idx()[0])
        index, rank = Int64(block // self.ctas), Int32(block % self.ctas)
        starts = [arguments[1 + at] + index * arguments[1 + inputs + at] for at in range(inputs)]
        row = _Row(self, _Numbers(*arguments[1 + 2 * inputs :]), rank, *starts)
        await_earlier_kernels(self.architecture)
        chosen = fragment_of([row.argmax()], Uint32)
        if self.has_noise:
            largest = row.logit(chosen[0])
            when(cute.math.abs(largest) < math.inf, lambda: row.sample(largest, chosen))
        is_first = (rank == 0) & (cute.arch.thread_idx()[0] == 0)
        store_vector(fragment_of([Int64(chosen[0])], Int64), arguments[0] + 8 * index, is_first)


class _Row:
    def __init__(self, kernel: SamplingKernel, call: _Numbers, rank: Int32, logits: Int64, noise: Any = None) -> None:
        self._kernel, self._call, self._rank, self._logits, self._noise = kernel, call, rank, logits, noise
        self._dtype = ELEMENT_TYPES[kernel.dtype]
        self._all_reduce = AllReduce(Int32(cute.arch.get_dyn_smem(Uint8, 16).toint()), kernel.ctas, rank)

    def logit(self, index: Uint32) -> Float32:
        return load_vector(self._dtype, self._logits + Int64(index) * (self._dtype.width // 8), 1)[0].to(Float32)

    def _load(self, dtype: Any, start: Int64, first: Int32) -> list[Float32]:
        """Past the row's end it gives minus infinity, which is never chosen over an earlier token."""
        size = dtype.width // 8
        start += Int64(first) * size
        if self._kernel.in_vectors:
            return widen(load_vector(dtype, start, VECTOR))
        left = self._call.vocabulary - first
        return [load_vector(dtype, start + at * size, 1, at < left, -math.inf)[0].to(Float32) for at in range(VECTOR)]

    def _reduce(self, combine: Any, count: int, term: Callable[..., Words], with_noise: bool = False) -> Words:
        """Combine `term(index, logit)` over the row. Zeros must be neutral."""
        own, sources = fragment_of([Uint32(0)] * count, Uint32), [(self._dtype, self._logits), (Float32, self._noise)]

        def add(first: Int32) -> None:
            loaded = zip(*(self._load(*source, first) for source in sources[: 1 + with_noise]), strict=True)
            terms = [term(Uint32(first + at), *values) for at, values in enumerate(loaded)]
            for at, word in enumerate(functools.reduce(combine, terms, elements(own))):
                own[at] = word

        first = (self._rank * THREADS + cute.arch.thread_idx()[0]) * VECTOR
        repeat(first, self._call.vocabulary, self._kernel.ctas * THREADS * VECTOR, add)
        return self._all_reduce(combine, elements(own))

    def argmax(self) -> Uint32:
        return self._reduce(_better, 2, lambda index, logit: [ordered_key(logit), index])[1]

    def _top_k_key(self) -> Uint32:
        """The largest key that k tokens reach."""
        found, top_k = fragment_of([Uint32(0)], Uint32), Uint32(self._call.top_k)

        def refine(known: Int32) -> None:
            shift = Uint32(30 - known)
            pivots = [found[0] | Uint32(digit) << shift for digit in (1, 2, 3)]
            counts = self._reduce(_added, 3, lambda _, logit: [Uint32(ordered_key(logit) >= pivot) for pivot in pivots])
            found[0] = found[0] | sum(Uint32(count >= top_k) for count in counts) << shift

        when(top_k > 0, lambda: repeat(Int32(0), _KEY_BITS[self._kernel.dtype], 2, refine))
        return found[0]

    def _race(self, largest: Float32, key: Uint32, first: Uint32) -> tuple[Uint32, Float32]:
        """The winner and the mass of the tokens above `key`, and of those at `key` from index `first` on."""

        def term(index: Uint32, logit: Float32, noise: Float32) -> Words:
            runs = (ordered_key(logit) > key) | ((ordered_key(logit) == key) & (index >= first))
            odds = select(runs, ptx.approximate("ex2", (logit - largest) * self._call.sharpness), 0.0)
            may_win = (odds > 0.0) & (odds >= self._call.min_p)
            return [select(may_win, ordered_key(odds * ptx.reciprocal(noise)), 0), index, odds.bitcast(Uint32)]

        _, winner, mass = self._reduce(_better_and_mass, 3, term, with_noise=True)
        return winner, mass.bitcast(Float32)

    def sample(self, largest: Float32, chosen: cute.Tensor) -> None:
        chosen[0], total = self._race(largest, self._top_k_key(), Uint32(0))
        is_open = fragment_of([Int32(self._call.top_p < 1.0)], Int32)

        def check() -> None:
            winner, above = self._race(largest, ordered_key(self.logit(chosen[0])), chosen[0] + 1)
            is_outside = (above >= self._call.top_p * total) & (above > 0.0)
            chosen[0], is_open[0] = select(is_outside, winner, chosen[0]), Int32(is_outside)

        repeat_while(lambda: is_open[0] != 0, check)
