import functools
from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor

from torch_blockops.ops import casts, checks
from torch_blockops.ops.parallelism import Elements
from torch_blockops.ops.registry import Backward, Derivative, Gradients, define
from torch_blockops.ops.rowwise import KernelStage, Producer, RowwiseCall
from torch_blockops.reference import activation as reference


class Gated(Producer):
    """SwiGLU. GeGLU derives from it, and is not fused with the quantizers."""

    name = "swiglu"
    tensor_arguments = ("Tensor gate", "Tensor up")
    lead_name = "gate"
    parallelism = Elements("gate", "up")
    autocast = casts.widen_pair
    gelu: ClassVar[bool] = False

    def __init__(self, op: str, gate: Tensor, up: Tensor) -> None:
        self._set_lead(op, gate)
        checks.alike(op, "up", up, "gate", gate)
        self.up = up

    def reference(self) -> tuple[Tensor, ...]:
        return (reference.gated(self.lead, self.up, self.gelu),)

    def kernel(self, *side_outputs: Tensor) -> KernelStage:
        return ("gated", self.gelu), (self.lead, self.up), ()

    def backward(self, *side_outputs: Tensor) -> Backward:
        return Backward(functools.partial(_gradients, self.gelu), (self.lead, self.up))


class _GatedBackward(Gated):
    """Its rows are the gate's gradient."""

    side_outputs = 1
    parallelism = Elements("grad_y", "gate", "up")

    def __init__(self, op: str, grad_y: Tensor, gate: Tensor, up: Tensor) -> None:
        super().__init__(op, gate, up)
        checks.alike(op, "grad_y", grad_y, "gate", gate)
        self.grad_y = grad_y

    def allocate(self) -> tuple[Tensor, ...]:
        return (self.allocate_rows(),)

    def reference(self) -> tuple[Tensor, ...]:
        grads = reference.gated_backward(self.grad_y, self.lead, self.up, self.gelu)
        return tuple(self.allocate_rows().copy_(grad) for grad in grads)

    def kernel(self, *side_outputs: Tensor) -> KernelStage:
        return ("gated_gradients", self.gelu), (self.lead, self.up, self.grad_y, *side_outputs), ()


class _Geglu(Gated):
    name, gelu = "geglu", True


class _GegluBackward(_GatedBackward):
    gelu = True


def _gradients(gelu: bool, needs_grad: Sequence[bool], gate: Tensor, up: Tensor, grad_y: Tensor) -> Gradients:
    if torch.is_grad_enabled():
        return reference.gated_backward(grad_y, gate, up, gelu)
    op = torch.ops.blockops._geglu_backward if gelu else torch.ops.blockops._swiglu_backward
    return op.default(grad_y, gate, up)


def _define_pair(forward: type[Gated], backward: type[_GatedBackward]) -> None:
    define(
        f"{forward.name}(Tensor gate, Tensor up) -> Tensor",
        lambda *args: RowwiseCall(forward(*args)),
        parallelism=forward.parallelism,
        autocast=forward.autocast,
    )
    define(
        f"_{forward.name}_backward(Tensor grad_y, Tensor gate, Tensor up) -> (Tensor, Tensor)",
        lambda *args: RowwiseCall(backward(*args)),
        derivative=Derivative.UNNEEDED,
        parallelism=backward.parallelism,
    )


_define_pair(Gated, _GatedBackward)
_define_pair(_Geglu, _GegluBackward)
