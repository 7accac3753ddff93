"""What a product computes: the part that is compiled in, and the arguments that come with each launch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from cutlass import Float32, Int32, Int64

from cute_kernels.gemm.weights import WeightFormat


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
    activation: str | None = None
    has_residual: bool = False

    @property
    def factors(self) -> int:
        """How many matrices go into one output. Without an activation their products lie side by side."""
        return 2 if self.activation else 1

    def argument_types(self) -> list[Any]:
        weights, optional = self.weights, (self.norm_dtype is not None) + self.has_residual
        of_matrix = len(weights.planes) + weights.has_global_scale + (self.bias_dtype is not None)
        return [Int64] * (3 + optional + self.matrices * (of_matrix + 1)) + [Int32] * 2 + [Float32] * 2


class Matrix(NamedTuple):
    """Addresses, and the number of rows."""

    planes: Sequence[Int64]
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
    rows: Int64
    matrices: Sequence[Matrix]
    pacing: Pacing
    eps: Float32
    weight_offset: Float32

    @staticmethod
    def of(problem: Problem, arguments: Sequence[Any]) -> "Arguments":
        """The launcher takes the addresses of the tensors that are present, and then the numbers."""
        rest, weights = iter(arguments), problem.weights

        def take(*present: bool) -> list[Any]:
            return [next(rest) if each else None for each in present]

        x, y, norm_weight, residual = take(True, True, problem.norm_dtype is not None, problem.has_residual)
        of_matrix = [True] * len(weights.planes) + [weights.has_global_scale, problem.bias_dtype is not None]
        addresses, rows = [take(*of_matrix) for _ in range(problem.matrices)], next(rest)
        matrices = [Matrix(planes, global_scale, bias, next(rest)) for *planes, global_scale, bias in addresses]
        return Arguments(x, y, norm_weight, residual, rows, matrices, Pacing(*take(True, True)), *rest)
