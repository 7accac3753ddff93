import math

import torch
from torch import Tensor

from torch_blockops.reference.precision import gradient_dtype, rounded, widened

# The tanh GELU is `x * sigmoid(_LINEAR * x + _CUBIC * x^3)`. Unlike `1 + tanh`, that does not cancel for negative x.
_LINEAR = 2 * math.sqrt(2 / math.pi)
_CUBIC = 0.044715 * _LINEAR
# The sigmoid is 0 or 1 long before this, even in fp64.
_FLAT = 100


def gated(gate: Tensor, up: Tensor, gelu: bool) -> Tensor:
    x = widened(gate)
    activated = x * torch.sigmoid(_cubic(x)) if gelu else torch.nn.functional.silu(x)
    return rounded(activated * widened(up), gate.dtype)


def gated_backward(grad_y: Tensor, gate: Tensor, up: Tensor, gelu: bool) -> tuple[Tensor, Tensor]:
    """Return the gradients of `gate` and `up`, not yet rounded to their dtype."""
    # The cubic magnifies fp32's rounding.
    dtype = torch.float64 if gelu and gate.dtype is torch.float32 else gradient_dtype(gate)
    grad, gate, up = (tensor.to(dtype) for tensor in (grad_y, gate, up))
    z, times_slope = (_cubic(gate), _cubic(gate.clamp(-_FLAT, _FLAT), 3)) if gelu else (gate, gate)
    sigmoid = torch.sigmoid(z)
    return grad * up * sigmoid * (1 + times_slope * torch.sigmoid(-z)), grad * gate * sigmoid


def _cubic(x: Tensor, weight: int = 1) -> Tensor:
    return x * (_LINEAR + weight * _CUBIC * x * x)
