import math

import format_oracles as oracles
import pytest
import torch
from op_inputs import WIDTH, make_inputs
from tensors import (
    BF16,
    E4M3,
    E8M0,
    FP16,
    FP32,
    FP64,
    as_rows,
    beside,
    every_value_in_blocks,
    neighbours,
    random_fp32_blocks,
    uneven,
)
from verify import assert_same_bits, bits, run, verify

FORMATS = ["mxfp4", "mxfp8"]
RULES = ["floor", "even", "rceil"]
TABLES = {"mxfp4": oracles.E2M1_VALUES, "mxfp8": oracles.E4M3_VALUES}


@pytest.mark.parametrize(
    "format, rule, values, decoded, scale_byte",
    [
        ("mxfp4", "floor", [0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 6], [0, 1, 1, 2, 2, 4, 4, 6], 127),
        ("mxfp4", "floor", [7.5, -0.5], [6, -0.5], 127),
        ("mxfp4", "even", [6.9], [6], 127),
        ("mxfp4", "even", [7.0], [8], 128),
        ("mxfp4", "rceil", [6.0], [6], 127),
        ("mxfp4", "rceil", [6.001], [6], 128),
        ("mxfp4", "floor", [0.0], [0], 0),
        ("mxfp8", "floor", [511.0, 17.0, 19.0], [448, 16, 20], 127),
        ("mxfp8", "even", [495.0], [448], 127),
        ("mxfp8", "even", [496.0], [512], 128),
        ("mxfp8", "rceil", [448.0], [448], 127),
        ("mxfp8", "rceil", [448.001], [448], 128),
        ("mxfp8", "rceil", [2.0**-130, 0.0], [2.0**-130, 0], 0),
    ],
)
def test_blocks_worked_from_the_definition(format, rule, values, decoded, scale_byte, device):
    x = as_rows(torch.tensor(values, dtype=FP32)).to(device)
    data, scales = verify(f"quantize_{format}", (x,), dict(scale_rule=rule))
    assert bits(scales)[0, 0] == scale_byte
    assert run(f"dequantize_{format}", (data, scales), dict(dtype=FP32))[0][0, : len(values)].tolist() == decoded


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_every_16_bit_value(format, rule, dtype, device):
    verify(f"quantize_{format}", (every_value_in_blocks(dtype, 32).to(device),), dict(scale_rule=rule))


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("rule", RULES)
def test_fp32_at_every_exponent_and_around_every_tie(format, rule, device):
    ties, top = torch.tensor(oracles.midpoints(TABLES[format])).double(), float(TABLES[format][-1])
    groups = [random_fp32_blocks(4080, 32)]
    for step in (2.0**-127, 2.0**-126, 1.0, 2.0**119):
        values = neighbours((ties * step).float(), 2)
        groups.append(beside(torch.cat([values, -values]), top * step, 32))
    # The mantissas at which one of the rules steps to the next exponent.
    steps = torch.tensor([1, 1.5, 1.75, 1.9375]).double() * torch.arange(-135, 128).double().exp2()[:, None]
    groups.append(neighbours(steps.float(), 3)[:, None] * torch.linspace(-1, 1, 32))
    groups.append(torch.full((1, 32), torch.finfo(FP32).max))
    verify(f"quantize_{format}", (as_rows(torch.cat(groups)).to(device),), dict(scale_rule=rule))


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("bad", [math.nan, -math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("dtype, rule", [(BF16, "floor"), (FP16, "even"), (FP32, "rceil")])
def test_a_nonfinite_value_spoils_only_its_block(format, bad, dtype, rule, device):
    x = uneven((32, WIDTH), dtype, device)
    x[:, 32:64].diagonal().fill_(bad)
    data, scales = verify(f"quantize_{format}", (x,), dict(scale_rule=rule))
    assert (bits(scales)[:, 1] == 0xFF).all()
    (decoded,) = run(f"dequantize_{format}", (data, scales), {})
    assert decoded[:, 32:64].isnan().all()
    assert decoded.isnan().sum() == 32 * 32


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("dtype", [BF16, FP16, FP32, FP64])
def test_decoder_on_every_scale_byte_and_data_byte(format, dtype, device):
    per_block = 16 if format == "mxfp4" else 32
    data = torch.arange(256, dtype=torch.uint8).repeat(256).view(-1, 4 * per_block).to(device)
    scales = torch.arange(256, dtype=torch.uint8).repeat_interleave(256 // per_block).view(-1, 4).to(device)
    verify(
        f"dequantize_{format}", (data if format == "mxfp4" else data.view(E4M3), scales.view(E8M0)), {"dtype": dtype}
    )


@pytest.mark.usefixtures("dirty_allocations")
@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("shape", [(32,), (2, 64, 96), (129, 96), (3, 243, 2880)])
def test_swizzled_scales_and_their_padding(shape, format, device):
    for name in (f"quantize_{format}", f"dequantize_{format}"):
        verify(name, *make_inputs(name, device, shape, scale_layout="swizzled"))


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("rule", RULES)
def test_bytes_equal_torchaos_and_it_decodes_ours(format, rule, device):
    mx = pytest.importorskip("torchao.prototype.mx_formats.mx_tensor")
    element = torch.float4_e2m1fn_x2 if format == "mxfp4" else E4M3
    # bf16, and far from the least exponent: torchao's log2 misrounds some fp32 maxima.
    x = (torch.randn(600, WIDTH) * torch.logspace(-30, 30, 600)[:, None]).to(BF16)
    data, scales = run(f"quantize_{format}", (x.to(device),), dict(scale_rule=rule))
    their_scales, their_data = mx.to_mx(x, element, 32, mx.ScaleCalculationMode[rule.upper()])
    assert_same_bits((bits(data), scales), (bits(their_data), their_scales))
    their_values = mx.to_dtype(data.cpu(), scales.cpu(), element, 32, FP32)
    assert_same_bits(run(f"dequantize_{format}", (data, scales), dict(dtype=FP32)), their_values)


@pytest.mark.parametrize("format", FORMATS)
def test_swizzle_equals_torchaos(format, device):
    utils = pytest.importorskip("torchao.prototype.mx_formats.utils")
    x = uneven((129, 96), BF16, device)
    _, row = run(f"quantize_{format}", (x,), {})
    _, swizzled = run(f"quantize_{format}", (x,), dict(scale_layout="swizzled"))
    assert_same_bits(bits(swizzled).flatten(), utils.to_blocked(bits(row).cpu()).flatten())
