"""NVFP4's searched scales."""

import math

import format_oracles as oracles
import pytest
import torch
from tensors import BF16, FP16, FP32, KERNEL_DTYPES, as_rows, every_value, randn, random_fp32_blocks
from verify import assert_same_bits, bits, verify

import torch_blockops

MSE = dict(scale_rule="mse")


def scale(value, device="cpu"):
    return torch.tensor(value, dtype=FP32, device=device)


def block_errors(x, g, **options):
    decoded = torch_blockops.dequantize_nvfp4(*torch_blockops.quantize_nvfp4(x, g, **options), g, dtype=FP32)
    return (decoded.double() - x.double()).square().view(-1, 16).sum(1).cpu()


@pytest.mark.parametrize(
    "values, scale_byte",
    [
        ([6.0, 3.0, 1.5], 0x38),  # exact under the scales 1 and 1.5, so the first wins
        ([6.0, 4.5], 0x3C),  # 4 and 3 under the scale 1.5
        ([0.0], 0x08),
        ([6000.0], 0x7E),
        ([1.0, math.nan], 0x7F),
    ],
)
def test_blocks_worked_from_the_definition(values, scale_byte, device):
    x = as_rows(torch.tensor(values, dtype=BF16)).to(device)
    assert bits(verify("quantize_nvfp4", (x, scale(1.0, device)), MSE)[1])[0, 0] == scale_byte


@pytest.mark.parametrize("dtype", [BF16, FP16])
@pytest.mark.parametrize("global_scale", [2.0**-120, 3.1e-7, 1 / 2688, 1.0, 24.37, 1.2e35, 3e38])
def test_every_16_bit_value(dtype, global_scale, device):
    values = every_value(dtype)
    by_size = values[values.float().abs().argsort()]
    # Blocks of one sign and of near neighbours, then blocks that span a few binades.
    spread = by_size.view(-1, 16, 32 if dtype == BF16 else 256).mT
    x = as_rows(torch.cat([values, spread.flatten(), values[torch.randperm(len(values))]]))
    verify("quantize_nvfp4", (x.to(device), scale(global_scale, device)), MSE)


@pytest.mark.parametrize("global_scale", [2.0**-120, 0.37, 3e38])
def test_random_fp32_bit_patterns(global_scale, device):
    verify("quantize_nvfp4", (as_rows(random_fp32_blocks(4080, 16)).to(device), scale(global_scale, device)), MSE)


def test_near_ties_follow_the_order_of_the_sum(device):
    # Each value is equally far from its code under the scales 1 and 1.5, so their errors differ only in the last bits.
    x = torch.tensor([1.5, 3.0, 0.875, 2.125, 4.25, 0.625])[torch.randint(0, 6, (8192, 16))]
    x = x + torch.randint(-2, 3, x.shape) * 2.0**-22
    x[:, 5] = 6.0
    verify("quantize_nvfp4", (as_rows(x).to(device), scale(1.0, device)), MSE)


@pytest.mark.parametrize("dtype", KERNEL_DTYPES)
def test_the_chosen_scale_has_the_least_error_in_fp64(dtype, device):
    x = randn((256, 128), dtype, device)
    g = torch_blockops.nvfp4_global_scale(x)
    start = bits(torch_blockops.quantize_nvfp4(x, g)[1]).cpu().long().view(-1, 1)
    steps = torch.tensor(oracles.E4M3_VALUES).double()[(start + torch.tensor([0, -1, 1, 4, 5])).clamp(0x08, 0x7E)]
    levels = (steps * g.item())[:, :, None, None] * torch.tensor(oracles.E2M1_VALUES).double()
    least = (x.cpu().double().abs().view(-1, 1, 16, 1) - levels).square().amin(3).sum(2).amin(1)
    torch.testing.assert_close(block_errors(x, g, **MSE), least, rtol=1e-5, atol=0.0)


def test_a_fifth_less_error_than_max_on_gaussian_data(device):
    x = randn((2048, 128), BF16, device)
    g = torch_blockops.nvfp4_global_scale(x)
    assert block_errors(x, g, **MSE).sum() <= 0.8 * block_errors(x, g).sum()


@pytest.mark.parametrize("scale_rule", ["max", "mse"])
def test_torchao_decodes_ours(scale_rule, device):
    torchao = pytest.importorskip("torchao.prototype.mx_formats.nvfp4_tensor")
    x = randn((128, 128), BF16, device)
    g = scale(2.0**-9, device)  # a power of two, so that the order of the products does not matter
    data, scales = torch_blockops.quantize_nvfp4(x, g, scale_rule=scale_rule)
    theirs = torchao.NVFP4Tensor(data.cpu(), scales.cpu(), 16, FP32, g.cpu()).dequantize(FP32)
    assert_same_bits(torch_blockops.dequantize_nvfp4(data, scales, g, dtype=FP32), theirs)
