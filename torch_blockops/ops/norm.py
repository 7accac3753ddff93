import functools
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from torch_blockops import gpu
from torch_blockops.ops import casts, checks
from torch_blockops.ops.parallelism import SUM, Arguments, Rows, Split, Stack
from torch_blockops.ops.registry import Backward, Call, Derivative, Gradients, Outputs, define
from torch_blockops.ops.rowwise import KernelStage, Producer, RowwiseCall
from torch_blockops.reference import norm as reference


class RmsNorm(Producer):
    name = "rms_norm"
    tensor_arguments: ClassVar[tuple[str, ...]] = ("Tensor x", "Tensor? weight")
    scalar_arguments = ("float eps=1e-06",)
    keyword_arguments = ("float weight_offset=0.0",)
    parallelism = Rows("x")

    def __init__(
        self, op: str, x: Tensor, weight: Tensor | None = None, eps: float = 1e-6, *, weight_offset: float = 0.0
    ) -> None:
        self._set_lead(op, x)
        checks.has_rows(op, "x", x)
        if weight is not None:
            checks.weight(op, "weight", weight, "x", x)
        checks.eps(op, eps)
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
    parallelism = Rows("x", "residual")
    autocast = casts.widen_residual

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


class _AddRmsNormInPlace(RowwiseCall):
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


class _RmsNormAdd(RowwiseCall):
    producer: RmsNorm

    def __init__(self, op: str, x: Tensor, residual: Tensor, *args: Any, **kwargs: Any) -> None:
        super().__init__(RmsNorm(op, x, *args, **kwargs))
        checks.alike(op, "residual", residual, "x", x)
        self.residual = residual

    def reference(self) -> Outputs:
        norm = self.producer
        y = torch.ops.blockops.rms_norm.default(norm.lead, norm.weight, norm.eps, weight_offset=norm.weight_offset)
        return (y + self.residual).contiguous()

    def launch(self, outputs: Any) -> Any:
        return gpu.kernels.rowwise.launch(self.producer.kernel(), (("add_and_store",), (self.residual, outputs), ()))


class _RmsNormBackward(Call):
    def __init__(
        self,
        op: str,
        grad_y: Tensor,
        x: Tensor,
        weight: Tensor | None,
        grad_h: Tensor | None,
        eps: float,
        weight_offset: float,
        weight_needs_grad: bool,
    ) -> None:
        RmsNorm(op, x, weight, eps)
        narrower = (torch.bfloat16, torch.float16) if x.dtype is torch.float32 else ()
        checks.dtype(op, "grad_y", grad_y.dtype, (x.dtype, *narrower))
        checks.same_shape_and_device(op, "grad_y", grad_y, "x", x)
        if grad_h is not None:
            checks.alike(op, "grad_h", grad_h, "x", x)
        self.x, self.device, self.dtype = x, x.device, x.dtype
        self.arguments = grad_y, x, weight, grad_h, eps, weight_offset
        self.learned = weight if weight_needs_grad else None

    def allocate(self) -> tuple[Tensor, Tensor]:
        grad_weight = self.x.new_empty(0) if self.learned is None else self.learned.new_empty(self.learned.shape)
        return torch.empty_like(self.x, memory_format=torch.contiguous_format), grad_weight

    def reference(self) -> Outputs:
        outputs = self.allocate()
        grads = reference.rms_norm_backward(*self.arguments, self.learned is not None)
        return tuple(out if grad is None else out.copy_(grad) for out, grad in zip(outputs, grads, strict=True))

    def launch(self, outputs: tuple[Tensor, Tensor]) -> Any:
        grad_weight = None if self.learned is None else outputs[1]
        return gpu.kernels.rowwise.norm_backward.launch(*self.arguments, outputs[0], grad_weight)


class _RowsAndWeightGradient(Rows):
    """The second output is a sum over the rows, or is empty."""

    def splits(self, call: Arguments) -> Iterator[Split]:
        for dim in self.free_dims(call):
            yield Split(call.along(dim, *self.names), (dim, SUM if self._sums(call) else None))

    def stack(self, call: Arguments) -> Stack | None:
        return None if self._sums(call) else Stack(call.along(0, *self.names), (0, None))

    def _sums(self, call: Arguments) -> bool:
        return call["weight_needs_grad"] and call["weight"] is not None


def norm_gradients(
    grad_y: Tensor, x: Tensor, weight: Tensor | None, grad_h: Tensor | None, eps: float, offset: float, learns: bool
) -> tuple[Tensor, Tensor | None]:
    """Those of `x` and, if it `learns`, of the weight."""
    formula = reference.rms_norm_backward if torch.is_grad_enabled() else torch.ops.blockops._rms_norm_backward.default
    grad_x, grad_weight = formula(grad_y, x, weight, grad_h, eps, offset, learns)
    return grad_x.to(x.dtype), grad_weight if learns else None


def _norm_gradients(
    eps: float, weight_offset: float, needs_grad: Sequence[bool], x: Tensor, weight: Tensor | None, grad_y: Tensor
) -> Gradients:
    return norm_gradients(grad_y, x, weight, None, eps, weight_offset, any(needs_grad[1:]))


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
    grad, grad_weight = norm_gradients(grad_y, h, weight, grad_h, eps, weight_offset, any(needs_grad[2:]))
    return grad, grad, grad_weight


_ARGUMENTS = "Tensor? weight=None, float eps=1e-06, *, float weight_offset=0.0"
define(
    f"rms_norm(Tensor x, {_ARGUMENTS}) -> Tensor",
    lambda *args, **kwargs: RowwiseCall(RmsNorm(*args, **kwargs)),
    parallelism=RmsNorm.parallelism,
)
define(
    f"fused_add_rms_norm(Tensor x, Tensor residual, {_ARGUMENTS}) -> (Tensor, Tensor)",
    lambda *args, **kwargs: RowwiseCall(AddRmsNorm(*args, **kwargs)),
    parallelism=AddRmsNorm.parallelism,
    autocast=AddRmsNorm.autocast,
)
define(
    f"rms_norm_add(Tensor x, Tensor residual, {_ARGUMENTS}) -> Tensor",
    _RmsNormAdd,
    derivative=Derivative.COMPOSED,
    parallelism=AddRmsNorm.parallelism,
    autocast=casts.widen_pair,
)
define(
    f"fused_add_rms_norm_inplace(Tensor x, Tensor(a!) residual, {_ARGUMENTS}) -> Tensor",
    _AddRmsNormInPlace,
    parallelism=AddRmsNorm.parallelism,
    out_of_place="fused_add_rms_norm",
)
define(
    "_rms_norm_backward(Tensor grad_y, Tensor x, Tensor? weight, Tensor? grad_h, float eps, float weight_offset, "
    "bool weight_needs_grad) -> (Tensor, Tensor)",
    _RmsNormBackward,
    derivative=Derivative.UNNEEDED,
    parallelism=_RowsAndWeightGradient("grad_y", "x", "grad_h"),
)
