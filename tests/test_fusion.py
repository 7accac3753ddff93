"""A fused op returns the bits of its unfused ops on the same device."""

import math

import pytest
import torch
from samples import FUSED, WIDTH, make_inputs
from tensors import BF16, FP16, FP32, randn
from verify import assert_accurate, assert_same_bits, bits, run, split_fused, verify

import torch_blockops


def assert_fusion_keeps_bits(name, args, kwargs):
    producer, (global_scale, layout) = split_fused(name, args, kwargs)
    y, *h = run(*producer)
    results = run(name, args, kwargs)
    assert_same_bits(results, (*torch_blockops.quantize_nvfp4(y, global_scale, **layout), *h))
    return results


@pytest.mark.parametrize("name", FUSED)
@pytest.mark.parametrize(
    "shape, dtype, scale_layout",
    [
        ((1, 16), BF16, "swizzled"),
        ((3, 2880), BF16, "row"),
        ((515, 4096), BF16, "swizzled"),
        ((3, 87, 1040), FP16, "swizzled"),
        ((64, 4096), FP32, "row"),
        ((3, 16384), BF16, "row"),
        ((5, 20496), BF16, "swizzled"),
    ],
)
def test_fused_quantizers(name, shape, dtype, scale_layout, device):
    assert_fusion_keeps_bits(name, *make_inputs(name, device, shape, dtype, scale_layout=scale_layout))


@pytest.mark.parametrize(
    "shape, dtype",
    [((300, WIDTH), BF16), ((515, 4096), BF16), ((2, 131072), BF16), ((64, 4096), FP32), ((64, 20000), FP32)],
)
def test_fused_add_is_add_then_norm(shape, dtype, device):
    (x, residual, weight), _ = make_inputs("fused_add_rms_norm", device, shape, dtype)
    h = x + residual
    assert_same_bits(torch_blockops.fused_add_rms_norm(x, residual, weight), (torch_blockops.rms_norm(h, weight), h))


def test_an_fp32_residual_is_normalized_as_an_fp32_row(device):
    # fp16 keeps enough bits that another order of summing shows in a million outputs.
    args, _ = make_inputs("fused_add_rms_norm_nvfp4", device, (259, 4096), FP16, residual=FP32, weight=FP32)
    x, residual, weight, _ = args
    h = x + residual
    expected = torch_blockops.rms_norm(h, weight).to(FP16), h
    assert_same_bits(torch_blockops.fused_add_rms_norm(x, residual, weight), expected)
    assert_fusion_keeps_bits("fused_add_rms_norm_nvfp4", args, {})


@pytest.mark.parametrize("name", FUSED)
def test_the_intermediate_is_rounded_before_it_is_encoded(name, device):
    # These outputs are finite in fp32 and overflow in fp16.
    args, kwargs = make_inputs(name, device, dtype=FP16, global_scale=30.0)
    args[0][..., 0], args[-2][..., 0] = 100.0, 60000.0
    scales = bits(assert_fusion_keeps_bits(name, args, kwargs)[1])
    assert (scales[..., 0] == 0x7F).all()
    assert (scales[..., 1:] != 0x7F).all()


@pytest.mark.parametrize("name", FUSED)
@pytest.mark.parametrize("global_scale", [2.0**-120, 1e-5, 1.0, 3e38])
def test_extreme_global_scales_and_zero_rows(name, global_scale, device):
    args, kwargs = make_inputs(name, device, (300, WIDTH), global_scale=global_scale)
    for t in args:
        if t.ndim == 2:
            t[1], t[2] = 0.0, -0.0
    assert_fusion_keeps_bits(name, args, kwargs)


@pytest.mark.parametrize("name", ["quantize_nvfp4", *FUSED])
def test_nan_padding_rows_leave_the_first_row_alone(name, device):
    args, kwargs = make_inputs(name, device, (8, 96))
    args[0][1:] = math.nan
    results = run(name, args, kwargs)
    alone = run(name, [t[:1] if t.ndim == 2 else t for t in args], kwargs)
    assert_same_bits([t[:1] for t in results], alone)
    assert (results[0][1:] == 0).all()
    assert (bits(results[1])[1:] == 0x7F).all()


@pytest.mark.parametrize("offset", [0.0, 1.0, -4.0])
def test_norm_global_scale_is_the_bound_over_2688(offset, device):
    weight = randn(576, BF16, device)
    g = torch_blockops.norm_global_scale(weight, weight_offset=offset)
    assert (g.dtype, g.device) == (FP32, weight.device)
    assert_accurate(g, 24 * (weight.double() + offset).abs().max() / 2688)


def test_norm_global_scale_of_a_zero_parameter_is_usable(device):
    g = torch_blockops.norm_global_scale(torch.nn.Parameter(torch.zeros(WIDTH, device=device)))
    assert 2.0**-120 <= g.item() < math.inf
    assert not g.requires_grad


def test_norm_global_scale_just_covers_the_worst_row(device):
    x, weight = torch.eye(WIDTH, dtype=BF16, device=device), randn(WIDTH, BF16, device)
    g = torch_blockops.norm_global_scale(weight)
    data, scales = verify("rms_norm_nvfp4", (x, weight, g), {})
    assert bits(scales).max() == 0x7E
    largest = torch_blockops.dequantize_nvfp4(data, scales, g).abs().max()
    assert_accurate(largest, math.sqrt(WIDTH) * weight.double().abs().max())
