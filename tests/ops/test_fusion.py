"""A fused op returns the bits of its unfused ops on the same device."""

import math

import pytest
import torch
from op_inputs import FP8_FUSED, FUSED, NVFP4_FUSED, PRODUCERS, QUANTIZERS, WIDTH, make_inputs
from tensors import BF16, E5M2, FP16, FP32, randn
from verify import assert_accurate, assert_same_bits, bits, run, split_fused, verify

import torch_blockops

NAN_SCALES = {"nvfp4": 0x7F, "mxfp4": 0xFF, "mxfp8": 0xFF, "fp8": 0x7FC00000}


def assert_fusion_keeps_bits(name, args, kwargs):
    producer, (quantizer, rest, options) = split_fused(name, args, kwargs)
    y, *h = run(*producer)
    results = run(name, args, kwargs)
    expected = *run(quantizer, (y, *rest), options), *h
    assert_same_bits(results, expected)
    assert results[1].stride() == expected[1].stride()
    return results


@pytest.mark.parametrize("name", NVFP4_FUSED)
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
def test_fused_nvfp4(name, shape, dtype, scale_layout, device):
    assert_fusion_keeps_bits(name, *make_inputs(name, device, shape, dtype, scale_layout=scale_layout))


def spoiled(scales):
    return scales.float().isnan()


def with_special_rows(args):
    """Rows of zeros of each sign, a tiny row and a row with one Inf, in every full-size input."""
    for t in args:
        if t.ndim == 2 and len(t) > 4:
            t[1], t[2], t[4, -1] = 0.0, -0.0, math.inf
            t[3] *= torch.finfo(t.dtype).tiny
    return args


@pytest.mark.parametrize("producer", PRODUCERS)
@pytest.mark.parametrize(
    "format, shape, dtype, options",
    [
        ("nvfp4", (37, 4096), BF16, dict(scale_rule="mse")),
        ("mxfp4", (300, 32), BF16, dict(scale_layout="swizzled", scale_rule="even")),
        ("mxfp4", (515, 4096), BF16, dict(scale_layout="swizzled")),
        ("mxfp4", (7, 20512), FP32, dict(scale_rule="rceil")),
        ("mxfp8", (300, 96), FP32, {}),
        ("mxfp8", (3, 87, 2880), FP16, dict(scale_layout="swizzled", scale_rule="rceil")),
        ("mxfp8", (7, 16384), BF16, dict(scale_rule="even")),
        ("fp8", (300, 1), BF16, {}),
        ("fp8", (300, 32), FP32, dict(scale_format="ue8m0")),
        ("fp8", (301, 130), FP32, dict(scale_layout="column", amax_eps=1e-4, scale_format="pow2")),
        ("fp8", (300, 192), FP16, dict(fp8=E5M2)),
        ("fp8", (301, 384), BF16, dict(scale_layout="column", scale_format="ue8m0")),
        ("fp8", (515, 4096), BF16, dict(scale_layout="column")),
        ("fp8", (7, 20001), BF16, dict(scale_format="ue8m0")),
    ],
)
def test_every_producer_with_every_format(producer, format, shape, dtype, options, device):
    name = f"{producer}_{format}"
    args, kwargs = make_inputs(name, device, shape, dtype, **options)
    assert_fusion_keeps_bits(name, with_special_rows(args), kwargs)


@pytest.mark.parametrize("name", ["rms_norm_fp8", "fused_add_rms_norm_fp8"])
@pytest.mark.parametrize("eps, amax_eps", [(100.0, 0.0), (1e-6, 896.0)])
def test_the_two_epsilons_are_not_confused(name, eps, amax_eps, device):
    _, scales, *_ = verify(name, *make_inputs(name, device, eps=eps, amax_eps=amax_eps))
    assert (scales == 2.0).all() if amax_eps else (scales < 0.01).all()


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
    args, kwargs = make_inputs(name, device, (2, 3, 256 if name in FP8_FUSED else WIDTH), FP16, global_scale=30.0)
    args[0][..., 0], [t for t in args if t.ndim][-1][..., 0] = 100.0, 60000.0
    scales = assert_fusion_keeps_bits(name, args, kwargs)[1].cpu()
    assert spoiled(scales)[..., 0].all()
    assert not spoiled(scales)[..., 1:].any()


@pytest.mark.parametrize("name", NVFP4_FUSED)
@pytest.mark.parametrize("global_scale", [2.0**-120, 1e-5, 1.0, 3e38])
def test_extreme_global_scales_and_zero_rows(name, global_scale, device):
    args, kwargs = make_inputs(name, device, (300, WIDTH), global_scale=global_scale)
    for t in args:
        if t.ndim == 2:
            t[1], t[2] = 0.0, -0.0
    assert_fusion_keeps_bits(name, args, kwargs)


@pytest.mark.parametrize("name", QUANTIZERS)
def test_nan_padding_rows_leave_the_first_row_alone(name, device):
    args, kwargs = make_inputs(name, device, (8, 96))
    args[0][1:] = math.nan
    results = run(name, args, kwargs)
    alone = run(name, [t[:1] if t.ndim == 2 else t for t in args], kwargs)
    assert_same_bits([t[:1] for t in results], alone)
    assert (bits(results[0])[1:] == 0).all()
    assert (bits(results[1])[1:] == NAN_SCALES[name.rsplit("_", 1)[1]]).all()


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
