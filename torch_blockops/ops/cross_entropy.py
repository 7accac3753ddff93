"""The internal ops behind a patched model's loss. Logits are `[..., V]`, and the other tensors `[..., 1]`."""

from typing import Any

import torch
from torch import Tensor

from torch_blockops import gpu
from torch_blockops.ops import checks
from torch_blockops.ops.registry import Call, Derivative, Outputs, define
from torch_blockops.ops.rowwise import Encoder, KernelStage, Producer, RowwiseCall
from torch_blockops.reference import cross_entropy as reference


def _statistics_dtype(op: str, x: Tensor) -> torch.dtype:
    checks.floating(op, "x", x)
    if x.ndim == 0 or not 0 < x.shape[-1] < 2**31:
        raise checks.bad_shape(op, "x", x, "[..., V], with V from 1 to 2^31 - 1")
    return torch.promote_types(x.dtype, torch.float32)


class _SoftmaxStatistics(Call):
    def __init__(self, op: str, x: Tensor) -> None:
        self.x, self.device, self.dtype, self.result_dtype = x, x.device, x.dtype, _statistics_dtype(op, x)

    def allocate(self) -> Outputs:
        return tuple(self.x.new_empty(*self.x.shape[:-1], 1, dtype=self.result_dtype) for _ in range(2))

    def reference(self) -> Outputs:
        return reference.softmax_statistics(self.x)

    def launch(self, outputs: Any) -> Any:
        return gpu.kernels.rowwise.softmax_statistics.launch(self.x, *outputs)


class _Gradient(Producer):
    def __init__(self, op: str, x: Tensor, grad: Tensor, labels: Tensor, maxima: Tensor, sums: Tensor) -> None:
        wide = _statistics_dtype(op, x)
        self._set_lead(op, x)
        self.by_row = {"grad": grad, "labels": labels, "maxima": maxima, "sums": sums}
        for name, column in self.by_row.items():
            checks.dtype(op, name, column.dtype, (torch.int64 if name == "labels" else wide,))
            checks.same_device(op, name, column, "x", x)
            if column.shape != (*x.shape[:-1], 1):
                raise checks.bad_shape(op, name, column, f"{[*x.shape[:-1], 1]}, one for each row of x")

    def reference(self) -> tuple[Tensor, ...]:
        return (reference.backward(self.lead, **self.by_row),)

    def kernel(self, *side_outputs: Tensor) -> KernelStage:
        return ("cross_entropy_gradient",), (self.lead, *self.by_row.values()), ()


class _GradientInPlace(Call):
    def __init__(self, op: str, x: Tensor, *by_row: Tensor) -> None:
        self.gradient, self.x, self.device, self.dtype = _Gradient(op, x, *by_row), x, x.device, x.dtype
        checks.writable(op, "x", x)

    def allocate(self) -> None:
        return None

    def reference(self) -> None:
        self.x.copy_(self.gradient.reference()[0])

    def launch(self, outputs: None) -> Any:
        return gpu.kernels.rowwise.launch(self.gradient.kernel(), Encoder().kernel(self.x))


define("_softmax_statistics(Tensor x) -> (Tensor, Tensor)", _SoftmaxStatistics, derivative=Derivative.ZERO)
define(
    "_cross_entropy_backward(Tensor x, Tensor grad, Tensor labels, Tensor maxima, Tensor sums) -> Tensor",
    lambda *args: RowwiseCall(_Gradient(*args)),
    derivative=Derivative.UNNEEDED,
)
define(
    "_cross_entropy_backward_inplace(Tensor(a!) x, Tensor grad, Tensor labels, Tensor maxima, Tensor sums) -> ()",
    _GradientInPlace,
    out_of_place="_cross_entropy_backward",
)
