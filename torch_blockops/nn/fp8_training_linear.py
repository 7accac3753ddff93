"""A linear layer whose three products are in blockwise FP8. Pickled models name its class, so it must not move."""

import math
import threading
import weakref
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from torch_blockops import _compat
from torch_blockops.functional.fp8 import fp8_linear, quantize_fp8, quantize_fp8_dual, quantize_fp8_transposed

# `eps` is spelled out below. Under `dynamic=True` its default would be a symbol, which Dynamo cannot share among
# several layers' functions.


def _quantized(matrix: Tensor, transposed_too: bool) -> tuple[Any, ...]:
    """The pair for a product along the rows, and then that for a product along the columns, or None twice."""
    if transposed_too:
        return quantize_fp8_dual(matrix, scale_layout="column", eps=0.0)
    return *quantize_fp8(matrix, scale_layout="column", eps=0.0), None, None


def refuse_second_derivative() -> None:
    """For a backward pass. `once_differentiable` often raises nothing, and the derivative then lacks these terms."""
    if not torch.compiler.is_compiling() and torch.is_grad_enabled():
        raise RuntimeError("blockops.fp8_training has no second derivative, so create_graph must be False")


class _Product(torch.autograd.Function):
    """The weight is rounded again in the backward pass, which costs less than holding an FP8 copy of the model."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, dtype: torch.dtype, *operands: Any) -> Tensor:
        data, scales, *transposed = operands
        ctx.input_dtype = x.dtype
        ctx.save_for_backward(weight, *transposed)
        return fp8_linear(data, scales, *quantize_fp8(weight, block="128x128", eps=0.0), dtype=dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        weight, x_data, x_scales = ctx.saved_tensors
        for_x, for_weight = ctx.needs_input_grad[:2]
        data, scales, data_t, scales_t = _quantized(grad, for_weight)
        grad_x = grad_weight = None
        if for_x:
            grad_x = fp8_linear(
                data, scales, *quantize_fp8_transposed(weight, block="128x128", eps=0.0), dtype=ctx.input_dtype
            )
        if for_weight:
            grad_weight = fp8_linear(data_t, scales_t, x_data, x_scales, dtype=weight.dtype, weight_block="1x128")
        return grad_x, grad_weight, *[None] * 5


class _LastInput(threading.local):
    """The quantized forms of the last layer's input, for its siblings, and only for as long as that input lives."""

    def __init__(self) -> None:
        self._held: dict[str, Any] = {}

    def quantized(self, layer: torch.nn.Module, x: Tensor, rows: Tensor, transposed_too: bool) -> tuple[Any, ...]:
        held = self._held
        state = _compat.version_of(x), torch.cuda.current_stream(x.device) if x.is_cuda else None
        # A layer that comes again begins a new step, before which a buffer may have been refilled through `.data`.
        is_shared = held and held["input"]() is x and held["state"] == state and id(layer) not in held["layers"]
        if not is_shared or (transposed_too and held["forms"][2] is None):
            # Dropping the reference also drops its callback.
            held.clear()
            forms = _quantized(rows, transposed_too)
            held.update(input=weakref.ref(x, lambda _: held.clear()), state=state, layers=set(), forms=forms)
        held["layers"].add(id(layer))
        return held["forms"] if transposed_too else (*held["forms"][:2], None, None)


_LAST_INPUT = _LastInput()


@dataclass(frozen=True)
class Fp8Input:
    """Stands for an input that its producer has quantized. It is no tensor, so that any other use of it raises."""

    # It has the input's shape and dtype, and takes its gradient, but holds no values.
    link: Tensor
    # What `_quantized` would return for the input's rows.
    forms: tuple[Any, ...]

    @property
    def shape(self) -> torch.Size:
        return self.link.shape

    @property
    def dtype(self) -> torch.dtype:
        return self.link.dtype

    @property
    def device(self) -> torch.device:
        return self.link.device

    def size(self, *dim: int) -> Any:
        return self.link.size(*dim)


def as_rows(x: Tensor) -> Tensor:
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


class FP8TrainingLinear(torch.nn.Linear):
    """What `fp8_training` turns a `torch.nn.Linear` into. Only its `forward` differs."""

    # Until one is made, patched models need not look for them.
    any_exists: ClassVar[bool] = False

    def __setstate__(self, state: Any) -> None:
        super().__setstate__(state)
        FP8TrainingLinear.any_exists = True

    def forward(self, input: Tensor | Fp8Input) -> Tensor:
        x = input.link if isinstance(input, Fp8Input) else input
        weight, device = self.weight, "cuda" if x.is_cuda else "cpu"
        if hasattr(weight, "device_mesh"):
            raise TypeError(
                "blockops.fp8_training: a layer's weight is a DTensor; FSDP2 can shard it, but no other way"
            )
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype
        rows = as_rows(x)
        learns = weight.requires_grad and torch.is_grad_enabled()
        if isinstance(input, Fp8Input):
            operands = input.forms if learns else (*input.forms[:2], None, None)
        # The compiler merges equal calls by itself, and an inference tensor does not show that it has changed.
        elif torch.compiler.is_compiling() or x.is_inference():
            operands = _quantized(rows, learns)
        else:
            operands = _LAST_INPUT.quantized(self, x, rows, learns)
        y = _Product.apply(rows, weight, dtype, *operands).view(*x.shape[:-1], self.out_features)
        return y if self.bias is None else y + self.bias.to(dtype)
