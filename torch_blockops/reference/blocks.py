import torch
from torch import Tensor


def ceil_div(count: int, size: int) -> int:
    return (count + size - 1) // size


def split(values: Tensor, size: int) -> Tensor:
    """`[..., K]` becomes fp32 `[..., ceil(K / size), size]`, padded with zeros."""
    count = ceil_div(values.shape[-1], size)
    padded = torch.nn.functional.pad(values.contiguous().float(), (0, count * size - values.shape[-1]))
    return padded.unflatten(-1, (count, size))


def join(blocks: Tensor, width: int) -> Tensor:
    """Undo `split`, into a tensor of its own."""
    return blocks.flatten(-2)[..., :width].clone(memory_format=torch.contiguous_format)


def to_fp8(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Saturate first, since some versions of PyTorch turn an overflow into NaN."""
    top = torch.finfo(dtype).max
    return values.clamp(-top, top).to(dtype)
