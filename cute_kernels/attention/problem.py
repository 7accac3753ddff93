"""What is compiled in, what comes with each launch, and how a CTA lays out its shared memory."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from cutlass import Float32, Int32, Int64

from cute_kernels.core.numbers import ELEMENT_TYPES
from cute_kernels.core.tile import ceil_div, load_vector
from cute_kernels.core.tma import BARRIER_BYTES

# The keys that a warp takes at a time, and the most query rows of a unit.
CHUNK = 16
# A partial result is four values of a row, and then that row's largest score and its sum.
PARTIAL_BYTES = 32


class Tensors(NamedTuple):
    q: Any
    k: Any
    v: Any
    key_cache: Any
    value_cache: Any
    output: Any
    lengths: Any
    starts: Any
    cos: Any
    sin: Any
    q_weight: Any
    k_weight: Any
    sinks: Any
    # Where CTAs leave their partial results on a GPU without clusters.
    partials: Any = None


# How many leading dimensions have a stride of their own. Any other dimension is dense.
STRIDED_DIMS = Tensors(3, 3, 3, 3, 3, 0, 1, 1, 2, 2, 0, 0, 1, 0)


class Strided(NamedTuple):
    dtype: Any
    address: Int64
    byte_strides: Sequence[Int64]

    def at(self, *index: Any) -> Int64:
        strides = [*self.byte_strides, self.dtype.width // 8]
        return sum((Int64(place) * stride for place, stride in zip(index, strides, strict=False)), self.address)

    def load(self, *index: Any, inside: Any = True) -> Any:
        return load_vector(self.dtype, self.at(*index), 1, inside)[0]


class Scalars(NamedTuple):
    batch: Int32
    kv_heads: Int32
    tokens: Int32
    slots: Int32
    # With a greater length, the new tokens have no place.
    longest: Int32
    window: Int32
    scale: Float32
    softcap: Float32
    eps: Float32
    weight_offset: Float32


@dataclass(frozen=True)
class Problem:
    dtypes: Tensors
    head_dim: int
    # Query heads to a KV head.
    group: int
    most_tokens: int
    rotary_pairs: int
    interleaved: bool
    has_softcap: bool

    @property
    def dtype(self) -> Any:
        return ELEMENT_TYPES[self.dtypes.q]

    @property
    def rows(self) -> int:
        """Of a unit. The query rows of a KV head go token by token."""
        return min(self.group * self.most_tokens, CHUNK)

    @property
    def tasks(self) -> int:
        """The partial results that make up a unit's output."""
        return self.rows * self.head_dim // 4

    def units(self, batch: Any, kv_heads: Any, tokens: Any) -> Any:
        return batch * kv_heads * ceil_div(self.group * tokens, CHUNK)

    def _present(self) -> list[tuple[str, torch.dtype, int]]:
        every = zip(Tensors._fields, self.dtypes, STRIDED_DIMS, strict=True)
        return [(name, dtype, dims) for name, dtype, dims in every if dtype is not None]

    def argument_types(self) -> list[Any]:
        return [Int64] * sum(1 + dims for *_, dims in self._present()) + list(Scalars.__annotations__.values())

    def bind(self, arguments: Sequence[Any]) -> tuple[Tensors, Scalars]:
        """The launcher takes the addresses of the tensors that are present, their strides, and the scalars."""
        present, tensors = self._present(), dict.fromkeys(Tensors._fields)
        rest = iter(arguments[len(present) :])
        for (name, dtype, dims), address in zip(present, arguments, strict=False):
            tensors[name] = Strided(ELEMENT_TYPES[dtype], address, [next(rest) for _ in range(dims)])
        return Tensors(**tensors), Scalars(*rest)


@dataclass(frozen=True)
class Tile:
    """`splits` CTAs of `warps` warps share a unit, and each warp has `stages` chunks of keys on their way."""

    splits: int
    warps: int
    stages: int
    in_cluster: bool

    @property
    def threads(self) -> int:
        return 32 * self.warps


@dataclass(frozen=True)
class SharedLayout:
    problem: Problem
    tile: Tile

    @property
    def pitch(self) -> int:
        """The padding puts the eight rows that `ldmatrix` reads in different banks."""
        return 2 * self.problem.head_dim + 16

    def stage(self, warp: Any, slot: Any) -> Any:
        """A chunk's keys and then its values. In the end, a warp's first stage takes its fp32 results."""
        return (warp * self.tile.stages + slot) * (2 * CHUNK * self.pitch)

    @property
    def queries(self) -> int:
        return self.stage(self.tile.warps, 0)

    @property
    def new_keys(self) -> int:
        return self.queries + self.problem.rows * self.pitch

    @property
    def new_values(self) -> int:
        return self.new_keys + self.problem.most_tokens * self.pitch

    @property
    def inbox(self) -> int:
        """For the partial results that the CTAs of a cluster send to this one."""
        return self.new_values + self.problem.most_tokens * self.pitch

    @property
    def owned_tasks(self) -> int:
        """Each CTA of a cluster finishes a run of this many."""
        return ceil_div(self.problem.tasks, self.tile.splits)

    @property
    def barrier(self) -> int:
        return self.inbox + self.tile.in_cluster * self.owned_tasks * self.tile.splits * PARTIAL_BYTES

    @property
    def size(self) -> int:
        return self.barrier + BARRIER_BYTES
