from collections.abc import Sequence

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
        checks.dtype(op, "up", up.dtype, (self.dtype,))
        checks.same_shape_and_device(op, "up", up, "gate", gate)
        self.up = up

    def reference(self) -> tuple[Tensor, ...]:
        return (reference.swiglu(self.lead, self.up),)

    def kernel(self, *side_outputs: Tensor) -> KernelStage:
        return ("swiglu",), (self.lead, self.up), ()

    def backward(self, *side_outputs: Tensor) -> Backward:
        return Backward(_gradients, (self.lead, self.up))


def _gradients(needs_grad: Sequence[bool], gate: Tensor, up: Tensor, grad_y: Tensor) -> Gradients:
    return reference.swiglu_backward(grad_y, gate, up)


define("swiglu(Tensor gate, Tensor up) -> Tensor", lambda op, gate, up: Pipeline(SwiGlu(op, gate, up)))
