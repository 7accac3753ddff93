import functools
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_blockops import gpu
from torch_blockops.ops import checks
from torch_blockops.ops.parallelism import Arguments, Rows, Stack
from torch_blockops.ops.registry import Backward, Call, Derivative, Gradients, Outputs, define
from torch_blockops.reference import lp as reference


class _LpNormalize(Call):
    def __init__(self, op: str, x: Tensor, p: int = 2, dim: int = -1, *, eps: float = 0.0) -> None:
        checks.floating(op, "x", x)
        checks.has_rows(op, "x", x)
        if p not in (1, 2):
            raise checks.bad_value(op, "p", p, "1 or 2")
        if not -x.ndim <= dim < x.ndim:
            raise checks.bad_value(op, "dim", dim, f"from {-x.ndim} to {x.ndim - 1}, for x of shape {list(x.shape)}")
        checks.eps(op, eps)
        self.x, self.p, self.dim, self.eps = x, p, dim % x.ndim, eps
        self.device, self.dtype = x.device, x.dtype

    def allocate(self) -> Tensor:
        return torch.empty_like(self.x, memory_format=torch.contiguous_format)

    def reference(self) -> Outputs:
        return reference.lp_normalize(self.x, self.p, self.dim, self.eps)

    def launch(self, outputs: Tensor) -> Any:
        return gpu.kernels.normalize.launch(("lp", self.p), (self.x,), outputs, self.dim, self.eps)

    def backward(self, outputs: Tensor) -> Backward:
        return Backward(functools.partial(_gradients, self.p, self.dim, self.eps), (self.x,))


class _Faithful(_LpNormalize):
    """Its roundings have no derivative, so its gradient is the plain norm's."""

    def __init__(self, op: str, x: Tensor, dim: int = -1) -> None:
        super().__init__(op, x, 2, dim)

    def reference(self) -> Outputs:
        return reference.l2_normalize_faithful(self.x, self.dim)

    def launch(self, outputs: Tensor) -> Any:
        return gpu.kernels.normalize.launch(("faithful",), (self.x,), outputs, self.dim, self.eps)


class _LpNormalizeBackward(_LpNormalize):
    def __init__(self, op: str, grad_y: Tensor, x: Tensor, p: int, dim: int, eps: float) -> None:
        super().__init__(op, x, p, dim, eps=eps)
        checks.alike(op, "grad_y", grad_y, "x", x)
        self.grad_y = grad_y

    def reference(self) -> Outputs:
        return self.allocate().copy_(reference.lp_normalize_backward(self.grad_y, self.x, self.p, self.dim, self.eps))

    def launch(self, outputs: Tensor) -> Any:
        inputs = self.x, self.grad_y
        return gpu.kernels.normalize.launch(("lp_gradient", self.p), inputs, outputs, self.dim, self.eps)


def _gradients(p: int, dim: int, eps: float, needs_grad: Sequence[bool], x: Tensor, grad_y: Tensor) -> Gradients:
    if torch.is_grad_enabled():
        return (reference.lp_normalize_backward(grad_y, x, p, dim, eps),)
    return (torch.ops.blockops._lp_normalize_backward.default(grad_y, x, p, dim, eps),)


class _AllButDim(Rows):
    def free_dims(self, call: Arguments) -> Iterable[int]:
        return [dim for dim in range(len(call.shape)) if dim != call["dim"] % len(call.shape)]

    def stack(self, call: Arguments) -> Stack:
        return Stack(self.names, (0,), {"dim": call["dim"] + (call["dim"] >= 0)})


define(
    "lp_normalize(Tensor x, int p=2, int dim=-1, *, float eps=0.0) -> Tensor", _LpNormalize, parallelism=_AllButDim("x")
)
define("l2_normalize_faithful(Tensor x, int dim=-1) -> Tensor", _Faithful, parallelism=_AllButDim("x"))
define(
    "_lp_normalize_backward(Tensor grad_y, Tensor x, int p, int dim, float eps) -> Tensor",
    _LpNormalizeBackward,
    derivative=Derivative.UNNEEDED,
    parallelism=_AllButDim("grad_y", "x"),
)
