import torch
from torch import Tensor

from torch_blockops.reference.precision import gradient_dtype


def softmax_statistics(x: Tensor) -> tuple[Tensor, Tensor]:
    wide = x.contiguous().to(gradient_dtype(x))
    maxima = wide.amax(-1, keepdim=True)
    return maxima, (wide - maxima).exp().sum(-1, keepdim=True)


def backward(x: Tensor, grad: Tensor, labels: Tensor, maxima: Tensor, sums: Tensor) -> Tensor:
    shares = (x - maxima).exp() / sums
    is_label = torch.arange(x.shape[-1], device=x.device) == labels
    return (torch.where(is_label, shares - 1, shares) * grad).to(x.dtype).contiguous()
