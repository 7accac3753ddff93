import functools
import math
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from torch_blockops.ops import checks
from torch_blockops.ops.pipeline import KernelStage, Pipeline, Producer
from torch_blockops.ops.registry import Backward, Gradients, Outputs, define
from torch_blockops.reference import norm as reference


class RmsNorm(Producer):
    name = "rms_norm"
    tensor_arguments: ClassVar[tuple[str, ...]] = ("Tensor x", "Tensor? weight")
    scalar_arguments = ("float eps=1e-06",)
    keyword_arguments = ("float weight_offset=0.0",)

    def __init__(
        self, op: str, x: Tensor, weight: Tensor | None = None, eps: float = 1e-6, *, weight_offset: float = 0.0
    ) -> None:
        self._set_lead(op, x)
        checks.has_rows(op, "x", x)
        if weight is not None:
            checks.floating(op, "weight", weight)
            if weight.shape != (self.shape[-1],):
                raise checks.bad_shape(op, "weight", weight, f"[{self.shape[-1]}], the last dimension of x")
            checks.same_device(op, "weight", weight, "x", x)
        if not 0 <= eps < math.inf:
            raise checks.bad_value(op, "eps", eps, "finite and at least 0")
        self.weight, self.eps, self.weight_offset = weight, eps, weight_offset

    def reference(self) -> tuple[Tensor, ...]:
        return (self._normalized(self.lead),)

    def kernel(self, *side_outputs: Tensor) -> KernelStage:
        return self._kernel(None, None)

    def backward(self, *side_outputs: Tensor) -> Backward:
        return Backward(functools.partial(_norm_gradients, self.eps, self.weight_offset), (self.lead, self.weight))

    def _normalized(self, h: Tensor) -> Tensor:
        return reference.rms_norm(h, self.weight, self.eps, self.weight_offset, self.dtype)

    def _kernel(self, residual: Tensor | None, h: Tensor | None) -> KernelStage:
        stage = "rms_norm", self.weight_offset != 0
        return stage, (self.lead, residual, self.weight, h), (self.eps, self.weight_offset)


class AddRmsNorm(RmsNorm):
    name = "fused_add_rms_norm"
    tensor_arguments = ("Tensor x", "Tensor residual", "Tensor? weight")
    side_outputs = 1

    def __init__(self, op: str, x: Tensor, residual: Tensor, *args: Any, **kwargs: Any) -> None:
        super().__init__(op, x, *args, **kwargs)
        allowed = (self.dtype,) if self.dtype is torch.float64 else (self.dtype, torch.float32)
        checks.dtype(op, "residual", residual.dtype, allowed)
        checks.same_shape_and_device(op, "residual", residual, "x", x)
        self.residual = residual

    def allocate(self) -> tuple[Tensor, ...]:
        return (torch.empty_like(self.residual, memory_format=torch.contiguous_format),)

    def reference(self) -> tuple[Tensor, ...]:
        h = reference.add(self.lead, self.residual)
        return self._normalized(h), h

    def kernel(self, *side_outputs: Tensor) -> KernelStage:
        return self._kernel(self.residual, *side_outputs)

    def backward(self, *side_outputs: Tensor) -> Backward:
        formula = functools.partial(_add_norm_gradients, self.eps, self.weight_offset)
        return Backward(formula, (*side_outputs, self.weight))

    def side_backward(self) -> Backward:
        return Backward(lambda needs_grad, grad_h: (grad_h, grad_h), ())


class _AddRmsNormInPlace(Pipeline):
    producer: AddRmsNorm

    def __init__(self, op: str, *args: Any, **kwargs: Any) -> None:
        super().__init__(AddRmsNorm(op, *args, **kwargs))
        checks.writable(op, "residual", self.producer.residual)

    def allocate(self) -> Outputs:
        return self.encoder.allocate(self.producer)[0]

    def reference(self) -> Outputs:
        y, h = self.producer.reference()
        self.producer.residual.copy_(h)
        return y

    def launch(self, outputs: Any) -> Any:
        return super().launch((outputs, self.producer.residual))


def _norm_gradients(
    eps: float, weight_offset: float, needs_grad: Sequence[bool], x: Tensor, weight: Tensor | None, grad_y: Tensor
) -> Gradients:
    return reference.rms_norm_backward(grad_y, x, weight, eps, weight_offset, any(needs_grad[1:]))


def _add_norm_gradients(
    eps: float,
    weight_offset: float,
    needs_grad: Sequence[bool],
    h: Tensor,
    weight: Tensor | None,
    grad_y: Tensor | None,
    grad_h: Tensor | None,
) -> Gradients:
    if grad_y is None:
        return grad_h, grad_h
    grad, grad_weight = reference.rms_norm_backward(grad_y, h, weight, eps, weight_offset, any(needs_grad[2:]))
    grad = (grad if grad_h is None else grad + grad_h).to(h.dtype)
    return grad, grad, grad_weight


_ARGUMENTS = "Tensor? weight=None, float eps=1e-06, *, float weight_offset=0.0"
define(f"rms_norm(Tensor x, {_ARGUMENTS}) -> Tensor", lambda *args, **kwargs: Pipeline(RmsNorm(*args, **kwargs)))
define(
    f"fused_add_rms_norm(Tensor x, Tensor residual, {_ARGUMENTS}) -> (Tensor, Tensor)",
    lambda *args, **kwargs: Pipeline(AddRmsNorm(*args, **kwargs)),
)
define(f"fused_add_rms_norm_inplace(Tensor x, Tensor(a!) residual, {_ARGUMENTS}) -> Tensor", _AddRmsNormInPlace)
