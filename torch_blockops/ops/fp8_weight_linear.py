"""The product of unrounded floats and an FP8 weight, which is scaled by block, by channel or as a whole."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torch_blockops.ops import casts, checks
from torch_blockops.ops.packed_linear import PackedLinear, TokensOutputsOrInputs
from torch_blockops.ops.registry import define
from torch_blockops.reference import fp8 as reference


def check_fp8_weight(op: str, names: Sequence[str], weight: Tensor, scales: Tensor, x: Tensor) -> None:
    weight_name, scales_name = names
    checks.has_rows(op, "x", x)
    checks.dtype(op, weight_name, weight.dtype, (torch.float8_e4m3fn,))
    if weight.ndim != 2 or weight.shape[1] != x.shape[-1]:
        raise checks.bad_shape(op, weight_name, weight, f"[N, {x.shape[-1]}], with the last dimension of x")
    checks.dtype(op, scales_name, scales.dtype, (torch.float32,))
    by_block, by_channel = reference.TILES.scales_shape(weight.shape), (weight.shape[0], 1)
    if not checks.has_one_of(scales, [by_block, by_channel, (), (1,), (1, 1)]):
        needed = f"{list(by_block)} for blocks of 128x128, {list(by_channel)} for channels, or that of one element"
        raise checks.bad_shape(op, scales_name, scales, needed)
    checks.same_device(op, weight_name, weight, "x", x)
    checks.same_device(op, scales_name, scales, "x", x)


def _decode(weight: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    scales, options = reference.as_blockwise(weight, scales)
    return torch.ops.blockops.dequantize_fp8(weight, scales, block=options.block, dtype=dtype)


class _Fp8WeightLinear(PackedLinear):
    weight_name = "weight"

    def __init__(self, op: str, x: Tensor, weight: Tensor, scales: Tensor, bias: Tensor | None = None) -> None:
        checks.floating(op, "x", x)
        check_fp8_weight(op, ("weight", "scales"), weight, scales, x)
        super().__init__(op, x, (weight, scales), bias, _decode)

    def reference(self) -> Tensor:
        weight, scales = self.weight
        return reference.weight_linear(self.x, weight, scales, self.bias)


define(
    "fp8_weight_linear(Tensor x, Tensor weight, Tensor scales, Tensor? bias=None) -> Tensor",
    _Fp8WeightLinear,
    parallelism=TokensOutputsOrInputs("weight"),
    autocast=casts.as_product(0),
)
