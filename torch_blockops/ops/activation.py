from collections.abc import Sequence

import torch
from torch import Tensor

from torch_blockops.ops import checks
from torch_blockops.ops.pipeline import KernelStage, Pipeline, Producer
from torch_blockops.ops.registry import Backward, Gradients, define
from torch_blockops.reference import activation as reference


class SwiGlu(Producer):
    name = "swiglu"
    tensor_arguments = ("Tensor gate", "Tensor up")
    lead_name = "gate"

    def __init__(self, op: str, gate: Tensor, up: Tensor) -> None:
        self._set_lead(op, gate)
        checks.alike(op, "up", up, "gate", gate)
        self.up = up

    def reference(self) -> tuple[Tensor, ...]:
        return (reference.swiglu(self.lead, self.up),)

    def kernel(self, *side_outputs: Tensor) -> KernelStage:
        return ("swiglu",), (self.lead, self.up), ()

    def backward(self, *side_outputs: Tensor) -> Backward:
        return Backward(_gradients, (self.lead, self.up))


class _SwiGluBackward(SwiGlu):
    """Its rows are the gate's gradient."""

    side_outputs = 1

    def __init__(self, op: str, grad_y: Tensor, gate: Tensor, up: Tensor) -> None:
        super().__init__(op, gate, up)
        checks.alike(op, "grad_y", grad_y, "gate", gate)
        self.grad_y = grad_y

    def allocate(self) -> tuple[Tensor, ...]:
        return (self.allocate_rows(),)

    def reference(self) -> tuple[Tensor, ...]:
        grads = reference.swiglu_backward(self.grad_y, self.lead, self.up)
        return tuple(self.allocate_rows().copy_(grad) for grad in grads)

    def kernel(self, *side_outputs: Tensor) -> KernelStage:
        return ("swiglu_gradients",), (self.lead, self.up, self.grad_y, *side_outputs), ()


def _gradients(needs_grad: Sequence[bool], gate: Tensor, up: Tensor, grad_y: Tensor) -> Gradients:
    formula = reference.swiglu_backward if torch.is_grad_enabled() else torch.ops.blockops._swiglu_backward.default
    return formula(grad_y, gate, up)


define("swiglu(Tensor gate, Tensor up) -> Tensor", lambda *args: Pipeline(SwiGlu(*args)))
define(
    "_swiglu_backward(Tensor grad_y, Tensor gate, Tensor up) -> (Tensor, Tensor)",
    lambda *args: Pipeline(_SwiGluBackward(*args)),
    differentiable=False,
)
