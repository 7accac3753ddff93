"""Test data, and ways to lay the same values out in memory."""

import torch

BF16, FP16, FP32, FP64 = torch.bfloat16, torch.float16, torch.float32, torch.float64
E4M3 = torch.float8_e4m3fn
KERNEL_DTYPES = [BF16, FP16, FP32]

# As bytes of a float this is NaN, so a stray read spoils the result; as a position it is -1.
FILLER = 0xFF


def randn(shape, dtype=BF16, device="cpu"):
    """Drawn on the CPU, so that every device sees the same values."""
    return torch.randn(shape, dtype=FP64 if dtype == FP64 else FP32).to(dtype).to(device)


def every_value(dtype):
    """All 65,536 bit patterns of a 16-bit dtype."""
    return torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)


def filler(shape, like):
    size = torch.Size(shape).numel() * like.element_size()
    storage = torch.full((max(size, 8),), FILLER, dtype=torch.uint8, device=like.device)
    return storage.view(like.dtype)[: torch.Size(shape).numel()].view(shape)


def dense(t):
    return t.clone(memory_format=torch.contiguous_format)


def sliced(t):
    """The middle third of a fused projection."""
    width = t.shape[-1]
    return filler((*t.shape[:-1], 3 * width), t)[..., width : 2 * width].copy_(t)


def misaligned(t):
    """Contiguous, and one element past an aligned address."""
    return filler((t.numel() + 1,), t)[1:].view(t.shape).copy_(t)


def odd_stride(t):
    """The first row is aligned and the next ones are not."""
    return filler((*t.shape[:-1], t.shape[-1] + 1), t)[..., :-1].copy_(t)


def every_other(t):
    return filler((*t.shape[:-1], 2 * t.shape[-1]), t)[..., ::2].copy_(t)


def transposed(t):
    """The last dimension is not the dense one."""
    return filler(t.mT.shape, t).mT.copy_(t) if t.ndim > 1 else every_other(t)


def permuted(t):
    """Dense rows, with the leading dimensions in reverse order in memory."""
    order = [*reversed(range(t.ndim - 1)), t.ndim - 1]
    return filler(t.permute(order).shape, t).permute(order).copy_(t)


def gapped(t):
    """Dense rows, with a gap after each leading dimension so that no two of them merge."""
    buffer = filler((*(size + 1 for size in t.shape[:-1]), t.shape[-1]), t)
    return buffer[tuple(slice(size) for size in t.shape)].copy_(t)


def map_tensors(fn, args):
    return tuple(fn(arg) if isinstance(arg, torch.Tensor) else arg for arg in args)


def lay_out(layout, args):
    return map_tensors(lambda t: layout(t) if t.ndim else t, args)
