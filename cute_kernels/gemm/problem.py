"""What a product computes: the part that is compiled in, and the arguments that come with each launch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from cutlass import Float32, Int32, Int64

from cute_kernels.gemm.weights import WeightFormat

# "swiglu", "geglu", or "clamped_swiglu" with the sigmoid's slope and the limit.
Activation = str | tuple[str, float, float]


class Stack(NamedTuple):
    """How the matrices of a grouped product lie, and how its rows find theirs."""

    # From one expert to the next, in matrices and in biases. It is 2 where gate and up share a tensor.
    pitch: int = 1
    bias_pitch: int = 1
    bias_stride: int = 1
    # Of the index of experts, if the rows are not sorted. This many picks in a row then read one row of x.
    index_dtype: torch.dtype | None = None
    picks_a_row: int = 1
    # Whether the kernel before has read the index too, so that it is whole before that kernel ends.
    index_is_early: bool = False


@dataclass(frozen=True)
class Problem:
    weights: WeightFormat
    dtype: torch.dtype
    width: int
    matrices: int = 1
    # How many outputs one store takes: 4, or 1.
    vector: int = 4
    bias_dtype: torch.dtype | None = None
    norm_dtype: torch.dtype | None = None
    activation: Activation | None = None
    has_residual: bool = False
    # Whether x is E4M3, with a scale for each row. `dtype` is then that of y alone.
    has_fp8_x: bool = False
    # Whether x comes in the order of `reorder.py`, and whether y is written in it, for the product that follows.
    has_reordered_x: bool = False
    reorders_y: bool = False
    # A `Stack`, or None for a dense product.
    stack: Any = None

    @property
    def x_bytes(self) -> int:
        return 1 if self.has_fp8_x else 2

    @property
    def factors(self) -> int:
        """How many matrices go into one output. Without an activation their products lie side by side."""
        return 2 if self.activation else 1

    def argument_types(self) -> list[Any]:
        weights, is_grouped = self.weights, self.stack is not None
        optional = (self.norm_dtype is not None) + self.has_residual + self.has_fp8_x + is_grouped
        scales = weights.has_step_scales + weights.has_global_scale
        of_matrix = len(weights.planes) + scales + (self.bias_dtype is not None)
        wide = [Int64] * (3 + optional + self.matrices * (of_matrix + 1))
        return wide + [Int32] * 2 + [Float32] * 2 + [Int32] * is_grouped


class Matrix(NamedTuple):
    """Addresses, and the number of rows."""

    planes: Sequence[Int64]
    step_scales: Any
    global_scale: Any
    bias: Any
    outputs: Int64


class Pacing(NamedTuple):
    """How a CTA starts its loads. Both count stages."""

    # This many go to L2 while the kernel before this one finishes.
    prefetch: Any
    # While the stages first fill, no more than this many are on their way, so that the first arrives early.
    opening: Any


class Arguments(NamedTuple):
    x: Int64
    y: Int64
    norm_weight: Any
    residual: Any
    x_scales: Any
    groups: Any
    rows: Int64
    matrices: Sequence[Matrix]
    # Two numbers that the tuning chose for this launch. Each kernel names its own.
    tuned: Sequence[Int32]
    eps: Float32
    weight_offset: Float32
    experts: Any = None

    @staticmethod
    def of(problem: Problem, arguments: Sequence[Any]) -> "Arguments":
        """The launcher takes the addresses of the tensors that are present, and then the numbers."""
        rest, weights = iter(arguments), problem.weights

        def take(*present: bool) -> list[Any]:
            return [next(rest) if each else None for each in present]

        x, y = take(True, True)
        norm_weight, residual, x_scales = take(problem.norm_dtype is not None, problem.has_residual, problem.has_fp8_x)
        (groups,) = take(problem.stack is not None)
        optional = weights.has_step_scales, weights.has_global_scale, problem.bias_dtype is not None
        addresses = [take(*[True] * len(weights.planes), *optional) for _ in range(problem.matrices)]
        rows = next(rest)
        matrices = [Matrix(planes, scales, scale, bias, next(rest)) for *planes, scales, scale, bias in addresses]
        return Arguments(x, y, norm_weight, residual, x_scales, groups, rows, matrices, take(True, True), *rest)
