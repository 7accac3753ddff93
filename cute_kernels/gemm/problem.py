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
    # Whether x is E4M3, with a scale for each row. `dtype` is then that of y alone.
    has_fp8_x: bool = False

    @property
    def x_bytes(self) -> int:
        return 1 if self.has_fp8_x else 2

    @property
    def factors(self) -> int:
        """How many matrices go into one output. Without an activation their products lie side by side."""
        return 2 if self.activation else 1

    def argument_types(self) -> list[Any]:
        weights, optional = self.weights, (self.norm_dtype is not None) + self.has_residual + self.has_fp8_x
        scales = weights.has_step_scales + weights.has_global_scale
        of_matrix = len(weights.planes) + scales + (self.bias_dtype is not None)
        return [Int64] * (3 + optional + self.matrices * (of_matrix + 1)) + [Int32] * 2 + [Float32] * 2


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
    rows: Int64
    matrices: Sequence[Matrix]
    # Two numbers that the tuning chose for this launch. Each kernel names its own.
    tuned: Sequence[Int32]
    eps: Float32
    weight_offset: Float32

    @staticmethod
    def of(problem: Problem, arguments: Sequence[Any]) -> "Arguments":
        """The launcher takes the addresses of the tensors that are present, and then the numbers."""
        rest, weights = iter(arguments), problem.weights

        def take(*present: bool) -> list[Any]:
            return [next(rest) if each else None for each in present]

        x, y = take(True, True)
        norm_weight, residual, x_scales = take(problem.norm_dtype is not None, problem.has_residual, problem.has_fp8_x)
        optional = weights.has_step_scales, weights.has_global_scale, problem.bias_dtype is not None
        addresses = [take(*[True] * len(weights.planes), *optional) for _ in range(problem.matrices)]
        rows = next(rest)
        matrices = [Matrix(planes, scales, scale, bias, next(rest)) for *planes, scales, scale, bias in addresses]
        return Arguments(x, y, norm_weight, residual, x_scales, rows, matrices, take(True, True), *rest)
