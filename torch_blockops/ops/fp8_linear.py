"""The product of blockwise FP8 tensors, by cuBLAS. It is an op because Dynamo cannot trace `F.scaled_mm`."""

import functools
import math
import warnings
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_blockops.ops import checks
from torch_blockops.ops.parallelism import Arguments, Rows, Split, Stack
from torch_blockops.ops.registry import Call, Derivative, define
from torch_blockops.reference import fp8 as reference
from torch_blockops.reference.blocks import ceil_div


def _padded(matrix: Tensor, row_multiple: int, column_multiple: int) -> Tensor:
    """Return a contiguous, aligned matrix, extended with zeros. It is the one that came if that will do."""
    rows, columns = matrix.shape
    shape = ceil_div(rows, row_multiple) * row_multiple, ceil_div(columns, column_multiple) * column_multiple
    if shape == matrix.shape and matrix.is_contiguous() and matrix.data_ptr() % 16 == 0:
        # cuBLAS is told the stride even of a dimension of size 1.
        return matrix.as_strided(shape, (shape[1], 1))
    padded = matrix.new_zeros(shape)
    padded[:rows, :columns] = matrix
    return padded


@functools.cache
def has_blockwise_gemm(device_index: int) -> bool:
    version = tuple(map(int, (torch.version.cuda or "0").split(".")))
    return torch.cuda.get_device_capability(device_index)[0] == 9 and version >= (12, 9)


@functools.cache
def _warn_of_fp32(device_index: int) -> None:
    warnings.warn(
        f"blockops.fp8_linear: cuda:{device_index} decodes both operands and multiplies in fp32, which is slow: "
        "cuBLAS's blockwise FP8 product needs a Hopper GPU and a PyTorch built for CUDA 12.9 or later",
        stacklevel=2,
    )


class _Fp8Linear(Call):
    def __init__(
        self,
        op: str,
        x: Tensor,
        x_scales: Tensor,
        weight: Tensor,
        weight_scales: Tensor,
        *,
        dtype: torch.dtype | None = None,
        weight_block: str = "128x128",
    ) -> None:
        checks.option(op, "weight_block", weight_block, ("128x128", "1x128"))
        # PyTorch's blockwise product refuses E5M2.
        checks.dtype(op, "x", x.dtype, (torch.float8_e4m3fn,))
        checks.dtype(op, "weight", weight.dtype, (torch.float8_e4m3fn,))
        checks.has_rows(op, "x", x)
        if weight.ndim != 2 or weight.shape[1] != x.shape[-1]:
            raise checks.bad_shape(op, "weight", weight, f"[N, {x.shape[-1]}], the last dimension of x")
        self.rows, (outputs, width) = math.prod(x.shape[:-1]), weight.shape
        blocks = ceil_div(width, reference.BLOCK)
        by_row = [(*x.shape[:-1], blocks), (self.rows, blocks)]
        self.weight_options = reference.Options(weight_block, "row", "fp32")
        for name, scales, block, allowed in (
            ("x_scales", x_scales, "1x128", by_row),
            ("weight_scales", weight_scales, weight_block, [self.weight_options.scales_shape(weight.shape)]),
        ):
            checks.dtype(op, name, scales.dtype, (torch.float32,))
            if not checks.has_one_of(scales, allowed):
                raise checks.bad_shape(op, name, scales, f"{checks.listed(allowed)}, for blocks of {block}")
        for name, tensor in (("x_scales", x_scales), ("weight", weight), ("weight_scales", weight_scales)):
            checks.same_device(op, name, tensor, "x", x)
        self.device = x.device
        self.dtype = checks.dtype_argument(op, dtype, (torch.bfloat16, torch.float16, torch.float32))
        self.tensors, self.shape = (x, x_scales, weight, weight_scales), (*x.shape[:-1], outputs)

    def allocate(self) -> Tensor:
        return self.tensors[0].new_empty(self.shape, dtype=self.dtype)

    def reference(self) -> Tensor:
        return reference.linear(*self.tensors, self.weight_options, self.dtype)

    def _in_fp32(self) -> Tensor:
        x, x_scales, weight, weight_scales = self.tensors
        decode = functools.partial(torch.ops.blockops.dequantize_fp8, dtype=torch.float32)
        rows = decode(x.reshape(self.rows, -1), x_scales.reshape(self.rows, -1))
        columns = decode(weight, weight_scales, block=self.weight_options.block)
        with torch.autocast("cuda", enabled=False):
            return F.linear(rows, columns).to(self.dtype).resize_(self.shape)

    def run_on_cuda(self) -> tuple[Tensor, Any]:
        x, x_scales, weight, weight_scales = self.tensors
        if x.numel() == 0 or weight.numel() == 0:
            return self.allocate().zero_(), None
        if not has_blockwise_gemm(self.device.index):
            _warn_of_fp32(self.device.index)
            return self._in_fp32(), None
        # cuBLAS wants rows in fours, K and N in sixteens, and the weight's scales in fours along K.
        # `torch._scaled_mm` does not ask for that last padding, and is silently wrong without it.
        by_row = self.weight_options.scales_by_row
        product = F.scaled_mm(
            _padded(x.reshape(self.rows, -1), 4, 16),
            _padded(weight, 16, 16).t(),
            _padded(x_scales.reshape(self.rows, -1).t(), 1, 4).t(),
            F.ScalingType.BlockWise1x128,
            (_padded(weight_scales.t(), 1, 16) if by_row else _padded(weight_scales, 1, 4)).t(),
            F.ScalingType.BlockWise1x128 if by_row else F.ScalingType.BlockWise128x128,
            output_dtype=self.dtype,
        )
        if product.shape[1] != self.shape[-1]:
            product = product[:, : self.shape[-1]].clone(memory_format=torch.contiguous_format)
        # This drops the padding rows without a copy or a view.
        return product.resize_(self.shape), None


class _TokensOrOutputs(Rows):
    """Scales that have one dimension for all the rows keep the tokens together."""

    def splits(self, call: Arguments) -> Iterator[Split]:
        if call["x_scales"].ndim == len(call.shape):
            yield from super().splits(call)
        whole_blocks = ((call["weight"].shape[0], reference.BLOCK),)
        yield Split({"weight": 0, "weight_scales": 0}, (len(call.shape) - 1,), whole_blocks)

    def stack(self, call: Arguments) -> Stack | None:
        return super().stack(call) if call["x_scales"].ndim == len(call.shape) else None


define(
    "fp8_linear(Tensor x, Tensor x_scales, Tensor weight, Tensor weight_scales, *, ScalarType? dtype=None, "
    'str weight_block="128x128") -> Tensor',
    _Fp8Linear,
    derivative=Derivative.ZERO,
    parallelism=_TokensOrOutputs("x", "x_scales"),
)
