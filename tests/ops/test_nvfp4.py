import math

import format_oracles as oracles
import numpy as np
import pytest
import torch
from op_inputs import MANY_ROWS, NVFP4_QUANTIZERS, WIDTH, make_inputs
from tensors import (
    BF16,
    E4M3,
    FP16,
    FP32,
    FP64,
    KERNEL_DTYPES,
    as_rows,
    beside,
    every_value,
    neighbours,
    randn,
    random_fp32_blocks,
)
from verify import assert_same_bits, bits, run, verify

import torch_blockops

GLOBAL_SCALES = [2.0**-120, 1.7e-33, 3.1e-7, 1 / 2688, 0.37, 1.0, 24.37, 7.7e19, 1.2e35, 3e38]


def scale(value, device="cpu"):
    return torch.tensor(value, dtype=FP32, device=device)


def encode_block(values, device, dtype=BF16, global_scale=1.0):
    """The codes and the scale byte of one block."""
    x = as_rows(torch.tensor(values, dtype=dtype)).to(device)
    data, scales = verify("quantize_nvfp4", (x, scale(global_scale, device)), {})
    codes = [code for byte in data[0, :8].tolist() for code in (byte & 15, byte >> 4)]
    return codes[: len(values)], bits(scales)[0, 0].item()


@pytest.mark.parametrize("dtype", KERNEL_DTYPES)
def test_blocks_worked_from_the_definition(dtype, device):
    def encode(values):
        return encode_block(values, device, dtype)

    exact = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0]
    ties = [0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0, 6.0]
    assert encode(exact + [-v for v in exact]) == (list(range(16)), 0x38)
    assert encode(ties + [-v for v in ties]) == ([0, 2, 2, 4, 4, 6, 6, 7, 8, 10, 10, 12, 12, 14, 14, 15], 0x38)
    assert encode([-0.0, -1e-3, 1e-3, 12.0]) == ([8, 8, 0, 7], 0x40)
    assert encode([6000.0] * 8 + [-6000.0] * 8) == ([7] * 8 + [15] * 8, 0x7E)
    assert encode([0.0] * 16) == ([0] * 16, 0x08)
    assert encode([2.0**-7, -(2.0**-6)]) == ([1, 10], 0x08)
    # 6.375 / 6 lies halfway between the scales 1 and 1.125, and 7.125 / 6 between 1.125 and 1.25.
    assert [encode([6.375])[1], encode([7.125])[1]] == [0x38, 0x3A]


@pytest.mark.parametrize("dtype", [BF16, FP16])
@pytest.mark.parametrize("global_scale", GLOBAL_SCALES)
def test_every_16_bit_value(dtype, global_scale, device):
    values, top = every_value(dtype), torch.finfo(dtype).max
    # Each value as the largest of its own block, among its neighbours in value, and among strangers.
    alone = torch.zeros(len(values), 16, dtype=dtype).scatter(
        1, torch.arange(len(values))[:, None] % 16, values[:, None]
    )
    groups = [alone, values, values[torch.randperm(len(values))]]
    for ratio in (0.001, 2.0**-6, 0.3, 1.0, 1.875, 13.0, 448.0, 5000.0):
        largest = min(6 * ratio * global_scale, top)
        groups.append(beside(values[values.double().abs() <= largest], largest))
    groups.append(beside(values[values.isfinite()], top))
    x = as_rows(torch.cat([group.flatten() for group in groups]))
    verify("quantize_nvfp4", (x.to(device), scale(global_scale, device)), {})


@pytest.mark.parametrize("global_scale", GLOBAL_SCALES)
def test_fp32_around_every_e2m1_tie_under_every_scale(global_scale, device):
    ties, blocks = torch.tensor(oracles.midpoints(oracles.E2M1_VALUES)).double(), []
    for step in oracles.E4M3_VALUES[0x08:].astype(np.float64) * scale(global_scale).item():
        if 6 * step < torch.finfo(FP32).max:
            values = neighbours((ties * step).float(), 3)
            blocks.append(beside(torch.cat([values, -values]), 6 * step))
    verify("quantize_nvfp4", (as_rows(torch.cat(blocks)).to(device), scale(global_scale, device)), {})


@pytest.mark.parametrize("global_scales", [GLOBAL_SCALES, np.geomspace(1e-36, 1e35, 100)], ids=["edges", "sweep"])
def test_fp32_around_every_e4m3_tie(global_scales, device):
    ties = torch.tensor(np.append(oracles.midpoints(oracles.E4M3_VALUES), [2.0**-6, 448, 464]))
    for global_scale in global_scales:
        largest = neighbours((6 * ties * scale(global_scale).item()).float().clamp(max=3e38), 4)
        blocks = largest[:, None] * torch.cat([torch.rand(len(largest), 15) * 2 - 1, torch.ones(len(largest), 1)], 1)
        verify("quantize_nvfp4", (as_rows(blocks).to(device), scale(global_scale, device)), {})


@pytest.mark.parametrize("global_scale", [2.0**-120, 1.0, 3e38])
def test_random_fp32_bit_patterns(global_scale, device):
    x = random_fp32_blocks(4096, 16)
    verify("quantize_nvfp4", (as_rows(x).to(device), scale(global_scale, device)), {})


def test_fp64_is_rounded_to_fp32_first(device):
    assert encode_block([0.25 + 1e-12, 6.0], device, FP64) == ([0, 7], 0x38)
    assert encode_block([1e300, 6.0], device, FP64) == ([0, 0], 0x7F)


@pytest.mark.parametrize("dtype", KERNEL_DTYPES)
@pytest.mark.parametrize("bad", [math.nan, -math.nan, math.inf, -math.inf])
def test_a_nonfinite_value_spoils_only_its_block(dtype, bad, device):
    (x, g), _ = make_inputs("quantize_nvfp4", device, (16, WIDTH), dtype)
    data, scales = torch_blockops.quantize_nvfp4(x, g)
    x[:, 32:48].diagonal().fill_(bad)
    data[:, 16:24], bits(scales)[:, 2] = 0, 0x7F
    assert_same_bits(torch_blockops.quantize_nvfp4(x, g), (data, scales))
    decoded = torch_blockops.dequantize_nvfp4(data, scales, g)
    assert decoded[:, 32:48].isnan().all()
    assert decoded.isnan().sum() == 16 * 16


@pytest.mark.parametrize("values", [[0.0], [1e-36, 0.0, 9e-40, -1e-36]], ids=["zeros", "tiny"])
def test_round_trip_of_zeros_and_tiny_blocks(values, device):
    x = as_rows(torch.tensor(values, dtype=BF16)).to(device)
    (g,) = verify("nvfp4_global_scale", (x,), {})
    (decoded,) = verify("dequantize_nvfp4", (*verify("quantize_nvfp4", (x, g), {}), g), {})
    assert (decoded[x == 0] == 0).all()
    assert (decoded.double() - x.double()).abs().max() <= max(values) / 8


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32, FP64])
def test_decoder_on_every_scale_byte_and_data_byte(dtype, device):
    data = torch.arange(256, dtype=torch.uint8).repeat(256).view(-1, WIDTH // 2).to(device)
    scales = torch.arange(256, dtype=torch.uint8).repeat_interleave(32).view(-1, WIDTH // 16).to(device)
    for global_scale in GLOBAL_SCALES:
        verify("dequantize_nvfp4", (data, scales.view(E4M3), scale(global_scale, device)), {"dtype": dtype})


@pytest.mark.parametrize("scale_layout", ["row", "swizzled"])
@pytest.mark.parametrize("shape", [(16,), (127, 16), (2, 64, 80), (129, 80), (3, 687, 1040), (512, WIDTH)])
def test_shapes_and_scale_layouts(shape, scale_layout, device):
    for name in ("quantize_nvfp4", "dequantize_nvfp4"):
        verify(name, *make_inputs(name, device, shape, scale_layout=scale_layout))


def test_swizzled_offsets_worked_by_hand(device):
    x = torch.zeros(129, 80, dtype=BF16, device=device)
    for row, column in [(0, 1), (1, 0), (32, 0), (127, 3), (0, 4), (128, 4)]:
        x[row, 16 * column] = 6.0
    _, scales = torch_blockops.quantize_nvfp4(x, scale(1.0, device), scale_layout="swizzled")
    assert scales.shape == (256, 8)
    assert (bits(scales).flatten() == 0x38).nonzero().flatten().tolist() == [1, 4, 16, 511, 512, 1536]


@pytest.mark.usefixtures("dirty_allocations")
@pytest.mark.parametrize("name", NVFP4_QUANTIZERS)
@pytest.mark.parametrize("shape, padding", [((1, 16), 511), ((129, 80), 2048 - 129 * 5)])
def test_swizzled_padding_is_written(name, shape, padding, device):
    args, kwargs = make_inputs(name, device, shape, scale_layout="swizzled")
    stale = [torch.full((size,), 0x7F, dtype=torch.uint8, device=device) for size in [512, 2048] * 32]
    del stale
    assert (bits(run(name, args, kwargs)[1]) == 0).sum() == padding


def test_data_can_be_viewed_as_float4(device):
    data, _ = run("quantize_nvfp4", *make_inputs("quantize_nvfp4", device))
    assert data.view(torch.float4_e2m1fn_x2).shape == (2, 3, WIDTH // 2)


@pytest.mark.parametrize("name", [*NVFP4_QUANTIZERS, "dequantize_nvfp4"])
def test_global_scale_may_be_any_one_element_view(name, device):
    (*args, g), kwargs = make_inputs(name, device)
    expected = run(name, (*args, g), kwargs)
    several = torch.stack([g * 7, g, g * 9])
    for view in (several[1], several[1:2], several[1:2].view(1, 1, 1, 1)):
        assert_same_bits(run(name, (*args, view), kwargs), expected)


@pytest.mark.parametrize("dtype", KERNEL_DTYPES)
def test_global_scale_worked_values(dtype, device):
    def global_scale(values):
        return verify("nvfp4_global_scale", (as_rows(torch.tensor(values, dtype=dtype)).to(device),), {})[0].item()

    assert global_scale([1.0, -5376.0]) == 2.0
    assert global_scale([math.nan, math.inf, -math.inf, 1344.0]) == 0.5
    assert global_scale([0.0, -0.0]) == global_scale([math.nan, math.inf]) == global_scale([]) == 1.0
    assert dtype == FP16 or global_scale([9e-40]) == global_scale([1e-36]) == 2.0**-120
    assert math.isfinite(global_scale([torch.finfo(dtype).max]))


def test_global_scale_divides_exactly(device):
    for exponent in range(-100, 120, 2):
        verify("nvfp4_global_scale", ((torch.randn(6, WIDTH) * 2.0**exponent).to(device),), {})


@pytest.mark.parametrize("shape", [(), (1,), (7, 3), (3000017,), (MANY_ROWS, WIDTH)])
def test_global_scale_finds_the_largest_anywhere(shape, device):
    x = randn(shape, BF16, device)
    # Falling values would expose a maximum left over from the call before.
    for value, index in [(-5376.0, 0), (2688.0, x.numel() // 2), (-1344.0, -1)]:
        marked = x.clone()
        marked.view(-1)[index] = value
        assert_same_bits(torch_blockops.nvfp4_global_scale(marked), scale(abs(value) / 2688))


@pytest.mark.parametrize("dtype", [BF16, FP32])
def test_bytes_equal_torchaos(dtype, device):
    torchao = pytest.importorskip("torchao.prototype.mx_formats.nvfp4_tensor")
    # One random tensor can match under another order of operations by luck.
    for largest in np.geomspace(1e-20, 1e20, 60):
        x = (torch.randn(300, WIDTH) * torch.logspace(-5, 0, 300)[:, None] * largest).to(dtype)
        g = torch_blockops.nvfp4_global_scale(x.to(device))
        scales, data = torchao.nvfp4_quantize(x, 16, g.cpu())
        assert_same_bits(torch_blockops.quantize_nvfp4(x.to(device), g), (data, scales))


def test_swizzle_equals_torchaos(device):
    torchao = pytest.importorskip("torchao.prototype.mx_formats.utils")
    args, _ = make_inputs("quantize_nvfp4", device, (129, 80))
    _, row = torch_blockops.quantize_nvfp4(*args)
    _, swizzled = torch_blockops.quantize_nvfp4(*args, scale_layout="swizzled")
    assert_same_bits(bits(swizzled).flatten(), torchao.to_blocked(bits(row).cpu()).flatten())


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_gpu_bytes_equal_cpu_bytes(dtype):
    values = every_value(dtype)
    x = as_rows(torch.cat([values, values[torch.randperm(len(values))]]))
    for g in map(scale, GLOBAL_SCALES):
        assert_same_bits(torch_blockops.quantize_nvfp4(x.cuda(), g.cuda()), torch_blockops.quantize_nvfp4(x, g))
