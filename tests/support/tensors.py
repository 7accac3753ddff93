"""Test data, and ways to lay the same values out in memory."""

import torch

BF16, FP16, FP32, FP64 = torch.bfloat16, torch.float16, torch.float32, torch.float64
E4M3, E5M2, E8M0 = torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e8m0fnu
KERNEL_DTYPES = [BF16, FP16, FP32]

# As bytes of a float this is NaN, so a stray read spoils the result; as a position it is -1.
FILLER = 0xFF


def randn(shape, dtype=BF16, device="cpu"):
    """Drawn on the CPU, so that every device sees the same values."""
    return torch.randn(shape, dtype=FP64 if dtype == FP64 else FP32).to(dtype).to(device)


def every_value(dtype):
    """All 65,536 bit patterns of a 16-bit dtype."""
    return torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)


def uneven(shape, dtype=BF16, device="cpu"):
    """Normal values whose size changes along both of the last dimensions, so that a misplaced scale shows."""
    x = torch.randn(shape)
    for dim in range(-min(x.ndim, 2), 0):
        sizes = torch.rand(*x.shape[:-2], -(-x.shape[dim] // 32) if x.shape[dim] > 32 else x.shape[dim])
        sizes = (8 * sizes - 4).exp2().repeat_interleave(32 if x.shape[dim] > 32 else 1, -1)[..., : x.shape[dim]]
        x = x * (sizes if x.ndim == 1 else sizes.unsqueeze(-1 if dim == -2 else -2))
    return x.to(dtype).to(device)


def as_rows(values, width=128):
    """Flattened into rows, the last padded with zeros."""
    flat = values.flatten()
    return torch.cat([flat, flat.new_zeros(-len(flat) % width)]).view(-1, width)


def beside(values, largest, block=16):
    """Blocks of the values and one `largest`, which takes each place in a block in turn."""
    values = as_rows(values, block - 1)
    blocks = torch.cat([values, values.new_full((len(values), 1), largest)], 1)
    return blocks.gather(1, (torch.arange(block) + torch.arange(len(blocks))[:, None]) % block)


def neighbours(values, ulps):
    steps = torch.arange(-ulps, ulps + 1, dtype=torch.int32)
    return (values.view(torch.int32)[..., None] + steps).view(FP32).flatten()


def random_fp32_blocks(blocks, size):
    """One exponent range to a block, from subnormal to the largest, so that small values matter too."""
    exponents = (torch.arange(blocks)[:, None] % 255 - torch.randint(0, 5, (blocks, size))).clamp(min=0)
    x = ((exponents << 23) | torch.randint(0, 2**23, (blocks, size))).int().view(FP32)
    return x * (torch.randint(0, 2, x.shape) * 2 - 1)


def every_value_in_blocks(dtype, size):
    """Each 16-bit value among its neighbours, among strangers and under a range of maxima, and as a maximum."""
    values = every_value(dtype)
    finite = values[values.isfinite()]
    groups = [values, finite[torch.randperm(len(finite))]]
    for largest in (1e-38, 3e-5, 0.37, 6.0, 448.0, torch.finfo(dtype).max):
        groups.append(beside(finite[finite.double().abs() <= largest], largest, size))
    # A maximum's sign does not reach the scale, so half of them take each sign.
    maxima = values[2**15 :] * (1 - 2 * (torch.arange(2**15) % 2)).to(dtype)
    places = torch.arange(len(maxima))[:, None] % size
    groups.append(torch.zeros(len(maxima), size, dtype=dtype).scatter(1, places, maxima[:, None]))
    return as_rows(torch.cat([as_rows(group, size) for group in groups]))


def moved(t, device):
    """Unlike `to`, keeps the gaps between columns."""
    return torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device=device).copy_(t)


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


def cropped(t):
    """With a margin on every side."""
    return filler([size + 2 for size in t.shape], t)[(slice(1, -1),) * t.ndim].copy_(t)


def channels_last(t, layout=dense):
    return layout(t.movedim(1, -1)).movedim(-1, 1)


def cropped_channels_last(t):
    return channels_last(t, cropped)


def sliced_channels_last(t):
    return channels_last(t, sliced)


def misaligned_channels_last(t):
    return channels_last(t, misaligned)


def map_tensors(fn, args):
    def mapped(arg):
        return list(map(mapped, arg)) if isinstance(arg, list) else fn(arg) if isinstance(arg, torch.Tensor) else arg

    return tuple(map(mapped, args))


def tensors_in(args):
    """Those in lists too, in the order in which `map_tensors` meets them."""
    found = []
    map_tensors(found.append, args)
    return found


def with_tensors(args, tensors):
    """`args`, with these in the places of `tensors_in(args)`."""
    remaining = iter(tensors)
    return map_tensors(lambda _: next(remaining), args)


def lay_out(layout, args):
    return map_tensors(lambda t: layout(t) if t.ndim else t, args)


def every_code_under_every_scale(width):
    """Row `16 * scale + code` starts with that code and scale. Both change along the row, but for a NaN scale."""
    rows, columns = torch.arange(4096).unsqueeze(1), torch.arange(width)
    codes = ((rows + columns + columns // 16) % 16).to(torch.uint8)
    scales = (rows // 16 + 37 * columns[: width // 16]) % 256
    scales[:, 1:] -= (scales[:, 1:] % 128 == 127).long()
    return codes[:, 0::2] | codes[:, 1::2] << 4, scales.to(torch.uint8).view(E4M3)
