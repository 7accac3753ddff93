"""What the products of floats and a quantized weight have in common."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_blockops import gpu
from torch_blockops.ops import checks
from torch_blockops.ops.parallelism import SUM, Arguments, Rows, Split
from torch_blockops.ops.registry import Backward, Call, Gradients
from torch_blockops.reference import fp8
from torch_blockops.reference.precision import gradient_dtype


def check_packed_weight(
    op: str, names: Sequence[str], data: Tensor, scales: Tensor, x: Tensor, block: int, *scale_dtypes: torch.dtype
) -> None:
    data_name, scales_name = names
    checks.whole_blocks(op, "x", x, block)
    checks.dtype(op, data_name, data.dtype, (torch.uint8,))
    if data.ndim != 2 or 2 * data.shape[1] != x.shape[-1]:
        raise checks.bad_shape(op, data_name, data, f"[N, {x.shape[-1] // 2}], half the last dimension of x")
    outputs, blocks = data.shape[0], x.shape[-1] // block
    checks.dtype(op, scales_name, scales.dtype, scale_dtypes)
    if not checks.has_one_of(scales, [(outputs, blocks)]):
        raise checks.bad_shape(op, scales_name, scales, f"[{outputs}, {blocks}], in the 'row' layout")
    checks.same_device(op, data_name, data, "x", x)
    checks.same_device(op, scales_name, scales, "x", x)


def check_bias(op: str, name: str, bias: Tensor, weight_name: str, weight: Tensor, x: Tensor) -> None:
    checks.floating(op, name, bias)
    if not checks.has_one_of(bias, [(weight.shape[0],)]):
        raise checks.bad_shape(op, name, bias, f"[{weight.shape[0]}], the rows of {weight_name}")
    checks.same_device(op, name, bias, "x", x)


def _gradients(decode: Callable[..., Tensor], needs_grad: Sequence[bool], *tensors: Tensor) -> Gradients:
    *weight, grad = tensors
    grad_x = grad_bias = None
    if needs_grad[0]:
        grad_x = grad @ decode(*weight, dtype=grad.dtype)
    if any(needs_grad[1 + len(weight) :]):
        grad_bias = grad.unsqueeze(0).sum(tuple(range(grad.ndim)), dtype=gradient_dtype(grad))
    return grad_x, *[None] * len(weight), grad_bias


class PackedLinear(Call):
    """The op's arguments are x, the tensors of `weight`, and the bias. `decode` takes those tensors and a `dtype`.

    On a GPU it is a kernel of ours where one takes the call, and else cuBLAS after a decode.
    """

    weight_name = "data"
    inverse = False

    def __init__(
        self, op: str, x: Tensor, weight: Sequence[Tensor], bias: Tensor | None, decode: Callable[..., Tensor]
    ) -> None:
        if bias is not None:
            check_bias(op, "bias", bias, self.weight_name, weight[0], x)
        self.x, self.weight, self.bias, self.decode = x, weight, bias, decode
        self.device, self.dtype, self.shape = x.device, x.dtype, (*x.shape[:-1], weight[0].shape[0])

    def allocate(self) -> Tensor:
        return self.x.new_empty(self.shape)

    def run_on_cuda(self) -> tuple[Any, Any]:
        if 0 in self.shape:
            return self.allocate(), None
        if self.x.shape[-1] == 0 or self.dtype is torch.float64:
            return self.reference(), None
        data, scales, global_scale = (*self.weight, None)[:3]
        matrices = [(data, scales, global_scale, self.bias)]
        if not (gpu.runs_kernels(self.device.index) and gpu.kernels.gemm.takes(self.x, matrices)):
            return self.by_cublas(), None
        y = self.allocate()
        return y, gpu.kernels.gemm.launch(self.x, matrices, y, self.inverse)

    def by_cublas(self) -> Tensor:
        rows = self.x.reshape(math.prod(self.shape[:-1]), self.x.shape[-1])
        weight = self.decode(*self.weight, dtype=self.dtype)
        bias = None if self.bias is None else self.bias.to(self.dtype)
        with torch.autocast("cuda", enabled=False):
            # This gives the leading dimensions back without making a view.
            return F.linear(rows, weight, bias).resize_(self.shape)

    def backward(self, outputs: Tensor) -> Backward:
        return Backward(functools.partial(_gradients, self.decode), self.weight)


def with_scales(split: Split, call: Arguments, weight: str, scales: str) -> Split:
    """Extend a split that cuts a weight to its scales, whose shape shows what each of them covers."""
    dim, width, shape = split.inputs[weight], call.shape[-1], call[scales].shape
    size = (call[weight].shape[0], width)[dim]
    if call[weight].shape[1] != width:
        block = width // shape[1] if dim else 1
    elif math.prod(shape[dim:]) == 1:
        return split
    else:
        block = 1 if shape[dim] == size else fp8.BLOCK
    whole_blocks = () if block == 1 else ((size, block),)
    return Split(split.inputs | {scales: dim}, split.outputs, split.units + whole_blocks)


class TokensOutputsOrInputs(Rows):
    def __init__(self, weight: str = "data") -> None:
        super().__init__("x")
        self.weight = weight

    def splits(self, call: Arguments) -> Iterator[Split]:
        last, weight = len(call.shape) - 1, self.weight
        yield from super().splits(call)
        yield with_scales(Split(call.along(0, weight, "bias"), (last,)), call, weight, "scales")
        if call["bias"] is None:
            yield with_scales(Split({"x": last, weight: 1}, (SUM,)), call, weight, "scales")
