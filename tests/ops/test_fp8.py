import math

import format_oracles as oracles
import pytest
import torch
from op_inputs import TRANSPOSING, make_inputs
from tensors import (
    BF16,
    E4M3,
    E5M2,
    FP16,
    FP32,
    FP64,
    as_rows,
    beside,
    dense,
    every_value,
    every_value_in_blocks,
    neighbours,
    random_fp32_blocks,
    sliced,
    uneven,
)
from verify import assert_same_bits, bits, run, verify

import torch_blockops

BLOCKS = ["1x128", "128x128"]
TOPS = {E4M3: 448.0, E5M2: 57344.0}


def encode_block(values, device, input_dtype=FP32, **options):
    """The stored values and the scale of one block."""
    x = as_rows(torch.tensor(values, dtype=input_dtype)).to(device)
    data, scales = verify("quantize_fp8", (x,), options)
    return data.cpu().float()[0, : len(values)].tolist(), scales.item()


@pytest.mark.parametrize("block", BLOCKS)
def test_blocks_worked_from_the_definition(block, device):
    def encode(values, **options):
        return encode_block(values, device, block=block, **options)

    assert encode([896.0, -2.0, 34.0, 38.0]) == ([448, -1, 16, 20], 2.0)
    assert encode([7.0, 1.0], dtype=E5M2) == ([57344, 8192], 2.0**-13)
    assert encode([0.0]) == ([0], 1.0)
    assert encode([1.0], eps=7.0) == ([64], 2.0**-6)
    assert encode([448.0], scale_format="pow2") == ([448], 1.0)
    assert encode([449.0], scale_format="pow2") == ([224], 2.0)
    assert encode([2.0**-130], scale_format="pow2") == ([0.125], 2.0**-127)
    assert encode([2.0**-130]) == ([0.25], torch.tensor(1 / float.fromhex("0x1.FEp127")).item())


def test_a_small_fp16_block_with_a_power_of_two_scale(device):
    assert encode_block([1e-3] * 128, device, FP16, scale_format="pow2") == ([256] * 128, 2.0**-18)


def test_fp64_is_rounded_to_fp32_first(device):
    assert encode_block([17 + 1e-10, 448.0], device, FP64) == ([16, 448], 1.0)
    assert math.isnan(encode_block([1e300], device, FP64)[1])


@pytest.mark.parametrize("dtype", [BF16, FP16])
@pytest.mark.parametrize("fp8, scale_format", [(E4M3, "fp32"), (E5M2, "pow2")])
def test_every_16_bit_value(dtype, fp8, scale_format, device):
    x = every_value_in_blocks(dtype, 128).to(device)
    verify("quantize_fp8", (x,), dict(dtype=fp8, scale_format=scale_format))


@pytest.mark.parametrize("dtype", [BF16, FP16])
@pytest.mark.parametrize("block", BLOCKS)
def test_every_16_bit_value_through_the_tiles(dtype, block, device):
    values = every_value(dtype)
    finite = values[values.isfinite()]
    groups = [values, finite[finite.float().abs().argsort()], finite[torch.randperm(len(finite))]]
    x = torch.cat([as_rows(group, 128 * 128) for group in groups]).view(-1, 128)
    verify("quantize_fp8_dual", (x.to(device),), dict(block=block))


@pytest.mark.parametrize("fp8", TOPS)
@pytest.mark.parametrize("scale_format", ["fp32", "ue8m0"])
def test_fp32_at_every_exponent_and_around_every_tie(fp8, scale_format, device):
    ties, top = torch.tensor(oracles.midpoints(oracles.FP8_VALUES[fp8])).double(), TOPS[fp8]
    groups = [random_fp32_blocks(1020, 128)]
    for step in (2.0**-120, 1e-30, 0.37, 1.0, 77.7, 1e30):
        values = neighbours((ties * step).float(), 2)
        groups.append(beside(torch.cat([values, -values]), top * step, 128))
    # Maxima at which a power-of-two scale steps, down to where its reciprocal overflows.
    maxima = neighbours((top * torch.arange(-140, 112).double().exp2()).float(), 2)
    groups.append(maxima[:, None] * torch.linspace(-1, 1, 128))
    x, options = torch.cat(groups).to(device), dict(dtype=fp8, scale_format=scale_format)
    verify("quantize_fp8", (x,), options)
    verify("quantize_fp8_transposed", (dense(x.T),), options)


def test_fp32_tiles_at_every_exponent(device):
    verify("quantize_fp8_dual", (random_fp32_blocks(255, 16 * 16).view(-1, 16, 16).to(device),), dict(block="128x128"))


@pytest.mark.parametrize("name", ["quantize_fp8", *TRANSPOSING, "dequantize_fp8"])
@pytest.mark.parametrize("block", BLOCKS)
@pytest.mark.parametrize("scale_layout", ["row", "column"])
@pytest.mark.parametrize("scale_format", ["fp32", "pow2", "ue8m0"])
@pytest.mark.usefixtures("dirty_allocations")
def test_every_layout_and_format_on_ragged_experts(name, block, scale_layout, scale_format, device):
    # Five blocks each way take two words of packed scales.
    shape = (2, 515, 130) if name == "quantize_fp8_transposed" else (2, 131, 515)
    verify(name, *make_inputs(name, device, shape, block=block, scale_layout=scale_layout, scale_format=scale_format))


@pytest.mark.parametrize("block", BLOCKS)
@pytest.mark.parametrize("shape", [(1, 1), (1, 256), (132, 256), (144, 256), (256, 256), (2, 2, 144, 144)])
def test_dual_is_the_plain_pair_and_then_that_of_the_transpose(shape, block, device):
    x, options = sliced(uneven(shape, BF16, device)), dict(block=block, scale_layout="column")
    results = verify("quantize_fp8_dual", (x,), options)
    assert_same_bits(torch_blockops.quantize_fp8(x, **options), results[:2])
    assert_same_bits(torch_blockops.quantize_fp8_transposed(x, **options), results[2:])


@pytest.mark.parametrize("shape", [(128,), (5, 1), (5, 127), (5, 576), (3, 2880), (2, 131072), (601, 3584)])
def test_widths(shape, device):
    for name in ("quantize_fp8", "dequantize_fp8"):
        verify(name, *make_inputs(name, device, shape, scale_layout="column"))


@pytest.mark.parametrize(
    "shape, options, scale_shape, strides",
    [
        ((576, 2048), dict(block="128x128"), (5, 16), (16, 1)),
        ((129, 130), dict(block="128x128"), (2, 2), (2, 1)),
        ((2, 257, 130), dict(block="128x128", scale_layout="column"), (2, 3, 2), (6, 1, 3)),
        ((5, 256), dict(scale_layout="column"), (5, 2), (1, 8)),
        ((1, 128), dict(scale_layout="column"), (1, 1), (1, 4)),
        ((2, 3, 640), dict(scale_layout="column", scale_format="ue8m0"), (6, 2), (1, 8)),
        ((2, 131, 515), dict(block="128x128", scale_format="ue8m0"), (2, 131, 2), (262, 2, 1)),
    ],
)
def test_shapes_and_strides_of_scales(shape, options, scale_shape, strides, device):
    _, scales = verify("quantize_fp8", *make_inputs("quantize_fp8", device, shape, **options))
    assert (scales.shape, scales.stride()) == (scale_shape, strides)


def test_packed_scales_worked_from_the_definition(device):
    x = torch.tensor([448.0, 896.0, 224.0, math.nan, 1792.0], dtype=BF16).repeat_interleave(128)[None]
    _, words = torch_blockops.quantize_fp8(x.to(device), scale_format="ue8m0")
    assert words.dtype == torch.int32
    assert [word & 0xFFFFFFFF for word in words[0].tolist()] == [0xFF7E807F, 0x81]


@pytest.mark.parametrize("block", BLOCKS)
@pytest.mark.parametrize("bad", [math.nan, -math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("scale_format", ["fp32", "ue8m0"])
def test_a_nonfinite_value_spoils_only_its_block(block, bad, scale_format, device):
    x, options = uneven((2, 131, 515), BF16, device), dict(block=block, scale_format=scale_format)
    x[1, 130, 200] = bad
    data, scales, *_ = verify("quantize_fp8_dual", (x,), dict(eps=1e-4, **options))
    assert_same_bits(torch_blockops.quantize_fp8(x, eps=1e-4, **options), (data, scales))
    spoiled = torch.zeros_like(x, dtype=torch.bool)
    spoiled[1, 128 if block == "128x128" else 130 :, 128:256] = True
    assert torch.equal(torch_blockops.dequantize_fp8(data, scales, **options).isnan(), spoiled)
    assert not bits(data)[spoiled].any()


@pytest.mark.parametrize("block", BLOCKS)
@pytest.mark.parametrize("values", [[0.0, -0.0], [1e-36, 0.0, 9e-40, -1e-36]], ids=["zeros", "tiny"])
def test_round_trip_of_zeros_and_tiny_blocks(values, block, device):
    x, options = as_rows(torch.tensor(values, dtype=BF16)).to(device), dict(block=block)
    (decoded,) = verify("dequantize_fp8", verify("quantize_fp8", (x,), options), options)
    assert (decoded.double() - x.double()).abs().max() <= max(values) / 16


@pytest.mark.parametrize("fp8, dtype", [(E4M3, BF16), (E4M3, FP32), (E5M2, FP16), (E5M2, FP32), (E4M3, FP64)])
def test_decoder_on_every_data_byte_and_exponent(fp8, dtype, device):
    data = torch.arange(256, dtype=torch.uint8).repeat(256, 1).to(device).view(fp8)
    scales = torch.cat([random_fp32_blocks(255, 2), torch.tensor([[math.nan, 0.0]])])
    verify("dequantize_fp8", (data, scales.to(device)), dict(dtype=dtype))
    words = torch.arange(256, dtype=torch.int32)[:, None] * 0x101
    verify("dequantize_fp8", (data, words.to(device)), dict(dtype=dtype, scale_format="ue8m0"))


@pytest.mark.parametrize("block", BLOCKS)
@pytest.mark.parametrize("scale_layout", ["row", "column"])
def test_decoder_takes_scales_of_any_strides(block, scale_layout, device):
    (data, scales), kwargs = make_inputs(
        "dequantize_fp8", device, (2, 131, 515), block=block, scale_layout=scale_layout
    )
    expected = run("dequantize_fp8", (data, scales), kwargs)
    for view in (dense(scales), dense(scales.mT).mT, sliced(scales)):
        assert_same_bits(run("dequantize_fp8", (data, view), kwargs), expected)
