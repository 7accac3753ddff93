import torch
from torch import Tensor

from torch_blockops.reference.precision import gradient_dtype, rounded, widened


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return rounded(torch.nn.functional.silu(widened(gate)) * widened(up), gate.dtype)


def swiglu_backward(grad_y: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    """Return the gradients of `gate` and `up`, not yet rounded to their dtype."""
    grad, gate, up = (tensor.to(gradient_dtype(gate)) for tensor in (grad_y, gate, up))
    sigmoid = torch.sigmoid(gate)
    return grad * up * sigmoid * (1 + gate * torch.sigmoid(-gate)), grad * gate * sigmoid
