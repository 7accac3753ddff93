import torch
from torch import Tensor


def widened(x: Tensor) -> Tensor:
    return x.contiguous().double()


def rounded(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Round by way of fp32, as the kernels do."""
    return x if dtype is torch.float64 else x.float().to(dtype)


def gradient_dtype(x: Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)
