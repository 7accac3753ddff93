"""Rows times their own experts' matrices, by decoding those and calling cuBLAS. Each pass decodes, and keeps nothing.

It serves gradients, and whatever the experts' kernels do not take. As an op, it hides its choices from the compiler.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_blockops.ops.registry import Backward, Call, Gradients, define
from torch_blockops.reference import fp8
from torch_blockops.reference.blocks import ceil_div

_OPS = torch.ops.blockops
# PyTorch's grouped product raises for more.
_MOST_GROUPS = 1023


class Stack(NamedTuple):
    """One projection of every expert. Its dtypes and shapes tell its format."""

    data: Tensor
    scales: Any = None
    global_scale: Any = None

    def of(self, experts: Tensor | slice) -> "Stack":
        def selected(tensor: Tensor) -> Tensor:
            if isinstance(experts, slice):
                return tensor[experts]
            bits = tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor
            return bits.index_select(0, experts).view(tensor.dtype)

        return Stack._make(None if each is None else selected(each) for each in self)

    def decoded(self, dtype: torch.dtype, inverse: bool) -> Tensor:
        data, scales, global_scale = self
        if scales is None:
            return data.to(dtype).contiguous()
        if global_scale is not None:
            # A code times its block's scale is exact in 16 bits, so the global scale brings the one rounding.
            unscaled = _OPS.dequantize_nvfp4.default(data, scales, global_scale.new_ones(()), dtype=dtype)
            return (unscaled.div_ if inverse else unscaled.mul_)(global_scale.reshape(-1, 1, 1))
        if data.dtype is torch.uint8:
            return _OPS.dequantize_mxfp4.default(data, scales.view(torch.float8_e8m0fnu), dtype=dtype)
        # With a scale for each row, no block lies across two experts.
        if scales.shape[1] != data.shape[1]:
            scales = scales.repeat_interleave(fp8.BLOCK, 1)[:, : data.shape[1]]
        scales = scales.expand(-1, -1, ceil_div(data.shape[2], fp8.BLOCK)).contiguous()
        if dtype is torch.float64:
            return fp8.dequantize(data, scales.double(), fp8.ROWS, dtype)
        return _OPS.dequantize_fp8.default(data, scales, dtype=dtype)


def _gradient(options: dict[str, bool], needs_grad: Sequence[bool], *tensors: Any) -> Gradients:
    owners, data, scales, global_scale, grad = tensors
    if needs_grad[2] and scales is None:
        raise NotImplementedError("blockops.experts_mlp: weights require grad, but must be frozen; detach them")
    return (_OPS._stacked_linear.default(grad, owners, data, scales, global_scale, **options),)


class _StackedLinear(Call):
    """`rows` is [groups, R, K], and `owners` has each group's expert, in order. Those past the last give zeros."""

    def __init__(self, op: str, rows: Tensor, owners: Tensor, *stack: Any, inverse: bool, transposed: bool) -> None:
        self.rows, self.owners, self.stack = rows, owners, Stack(*stack)
        self.device, self.dtype = rows.device, rows.dtype
        self.inverse, self.transposed, data = inverse, transposed, self.stack.data
        self.outputs = data.shape[2] * (2 if data.dtype is torch.uint8 else 1) if transposed else data.shape[1]

    def allocate(self) -> Tensor:
        return self.rows.new_empty(*self.rows.shape[:-1], self.outputs)

    def run_on_cuda(self) -> tuple[Tensor, None]:
        if self.rows.is_cuda:
            # A capture cannot start cuBLAS, and the call that warms up for it may take a product that does not either.
            with torch.cuda.device(self.device):
                torch.cuda.current_blas_handle()
        return self.reference(), None

    def reference(self) -> Tensor:
        count = len(self.stack.data)
        if 0 in (self.rows.numel(), self.outputs):
            return self.allocate().zero_()
        with torch.autocast(self.device.type, enabled=False):
            # A grouped product waits for the host on some GPUs, which a graph cannot.
            if len(self.rows) <= count or (self.rows.is_cuda and torch.cuda.is_current_stream_capturing()):
                y = torch.bmm(self.rows.contiguous(), self._matrices(self.stack.of(self.owners.clamp(max=count - 1))))
            else:
                y = self._grouped()
        return y.masked_fill(self.owners[:, None, None] >= count, 0)

    def _matrices(self, stack: Stack) -> Tensor:
        decoded = stack.decoded(self.dtype, self.inverse)
        return decoded if self.transposed else decoded.mT

    def _grouped(self) -> Tensor:
        rows, experts = self.rows.contiguous().flatten(0, 1), torch.arange(len(self.stack.data), device=self.device)
        ends = torch.searchsorted(self.owners, experts, right=True, out_int32=True) * self.rows.shape[1]
        if self._has_grouped_product(rows):
            return F.grouped_mm(rows, self._matrices(self.stack), offs=ends).unflatten(0, self.rows.shape[:2])
        y, bounds = self.allocate(), [0, *ends.tolist()]
        for expert, (start, end) in enumerate(itertools.pairwise(bounds)):
            if start < end:
                matrix = self._matrices(self.stack.of(slice(expert, expert + 1)))[0]
                y.flatten(0, 1)[start:end] = rows[start:end] @ matrix
        return y

    def _has_grouped_product(self, rows: Tensor) -> bool:
        """Its rows are whole vectors of 16 bytes."""
        if not rows.is_cuda or self.dtype is torch.float64 or torch.cuda.get_device_capability(self.device) < (8, 0):
            return False
        addresses = rows.data_ptr(), self.stack.data.data_ptr()
        is_aligned = all(each % 16 == 0 for each in (*addresses, 2 * rows.shape[1], 2 * self.outputs))
        return is_aligned and len(self.stack.data) <= _MOST_GROUPS

    def backward(self, outputs: Tensor) -> Backward:
        options = {"inverse": self.inverse, "transposed": not self.transposed}
        return Backward(functools.partial(_gradient, options), (self.owners, *self.stack))


define(
    "_stacked_linear(Tensor rows, Tensor owners, Tensor data, Tensor? scales, Tensor? global_scale, *, bool inverse, "
    "bool transposed) -> Tensor",
    _StackedLinear,
)


def stacked_linear(rows: Tensor, owners: Tensor, stack: Sequence[Tensor | None], inverse: bool) -> Tensor:
    return _OPS._stacked_linear.default(rows, owners, *(*stack, None, None)[:3], inverse=inverse, transposed=False)
