"""Holds `sweep_fp4` to its definition in fp64.

Near a tie fp32 may round a value the other way, which changes the rest of its row. So each choice is judged given the
op's own choices before it.
"""

import torch

MAGNITUDES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)
GRID = torch.cat([MAGNITUDES, -MAGNITUDES])
# In units of a block's scale, and of its loss.
SLACK = 1e-4


def nearest(values):
    return GRID[(values[..., None] - GRID).abs().argmin(-1)]


def scales_to_try(largest, format):
    if format == "mxfp4":
        return torch.stack([(largest.log2().floor() - 2 + step).clamp(-126, 125).exp2() for step in (-1, 0, 1)])
    table = torch.arange(0x08, 0x7F).byte().view(torch.float8_e4m3fn).double()
    own = (largest[:, None] / 6 - table).abs().argmin(1)
    return torch.stack([table[(own + step).clamp(0, len(table) - 1)] for step in range(-2, 7)])


def losses(values, scales, factor):
    """`values` is one block of each row, and `scales` is `[tried, rows]`."""
    values, total = values.expand(len(scales), -1, -1).clone(), 0
    for column, row in enumerate(factor):
        error = (values[..., column] - nearest(values[..., column] / scales) * scales) / row[column]
        values -= error[..., None] * row
        total += error**2
    return total


def check(results, weight, factor, format="nvfp4"):
    block, dtype = {"nvfp4": (16, torch.float8_e4m3fn), "mxfp4": (32, torch.float8_e8m0fnu)}[format]
    (data, scales), (*rows, width) = (each.cpu() for each in results), weight.shape
    assert (data.dtype, data.shape) == (torch.uint8, (*rows, width // 2))
    assert (scales.dtype, scales.shape) == (dtype, (*rows, width // block))
    if not weight.numel():
        return
    weight, factor = weight.float().double().reshape(-1, width), factor.double().triu()
    scales = scales.float().double().reshape(len(weight), -1)
    codes = GRID[torch.stack([data & 15, data >> 4], -1).long()].reshape(weight.shape)
    by_column = scales.repeat_interleave(block, 1)
    errors = torch.linalg.solve_triangular(factor, weight - codes * by_column, upper=True, left=False)
    met = codes + errors * factor.diagonal() / by_column
    assert ((met - codes).abs() <= (met - nearest(met)).abs() + SLACK).all(), "a code is not the nearest"

    misses = 0
    for first in range(0, width, block):
        here = slice(first, first + block)
        values = weight[:, here] - errors[:, :first] @ factor[:first, here]
        least = losses(values, scales_to_try(values.abs().amax(1), format), factor[here, here]).amin(0)
        misses += ((errors[:, here].square().sum(1) - least).abs() > SLACK * least).sum()
    # A tie within one of a block's trials changes that trial's loss, and 16-bit weights meet ties in a first block.
    assert misses <= 1 + scales.numel() // 500, "the scales are not those with the least loss"
