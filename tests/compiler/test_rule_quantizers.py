import pytest
import torch
from rewriting import cases, rewritten

import torch_blockops as ops

PRODUCERS = {
    "rms_norm": lambda x, r, w: (ops.rms_norm(x, w, 0.1, weight_offset=1.0),),
    "fused_add_rms_norm": lambda x, r, w: ops.fused_add_rms_norm(x, r, w, eps=0.1),
    "swiglu": lambda x, r, w: (torch.ops.blockops.swiglu(x, up=r),),
}
QUANTIZERS = {
    "fp8": lambda y, w: ops.quantize_fp8(y, scale_format="pow2", eps=5.0, dtype=torch.float8_e5m2),
    "nvfp4": lambda y, w: ops.quantize_nvfp4(y, w.float().abs().max() / 100, scale_layout="swizzled"),
    "mxfp4": lambda y, w: ops.quantize_mxfp4(y),
    "mxfp8": lambda y, w: torch.ops.blockops.quantize_mxfp8(y, scale_layout="swizzled"),
}


def inputs(device="cpu"):
    return [torch.randn(shape, dtype=torch.bfloat16, device=device) for shape in ((2, 3, 128), (2, 3, 128), (128,))]


@pytest.mark.parametrize("producer", PRODUCERS)
@pytest.mark.parametrize("format", QUANTIZERS)
def test_a_producer_and_a_quantizer_are_fused(producer, format, device):
    def function(x, r, w):
        y, *h = PRODUCERS[producer](x, r, w)
        return QUANTIZERS[format](y, w.detach()), h

    assert rewritten(function, *inputs(device)) == {f"{producer}_{format}": 1}


@pytest.mark.parametrize("producer", PRODUCERS)
def test_rows_flattened_on_the_way_are_fused(producer):
    def function(x, r, w):
        y, *h = PRODUCERS[producer](x, r, w)
        return ops.quantize_fp8(y.view(-1, y.shape[-1])), h

    assert rewritten(function, *inputs(), dynamic=True) == {f"{producer}_fp8": 1}


def returns_its_rows(x, r, w):
    y = ops.rms_norm(x, w)
    return ops.quantize_fp8(y), y


def scales_by_its_rows(x, r, w):
    y = ops.rms_norm(x, w)
    return ops.quantize_nvfp4(y, ops.nvfp4_global_scale(y))


def overwrites_its_input(x, r, w):
    y = ops.rms_norm(x, w)
    x += 1
    return ops.quantize_fp8(y)


@cases(
    returns_its_rows,
    scales_by_its_rows,
    overwrites_its_input,
    square_blocks=lambda x, r, w: ops.quantize_fp8(ops.swiglu(x, r), block="128x128"),
    the_sum=lambda x, r, w: ops.quantize_fp8(ops.fused_add_rms_norm(x, r, w)[1]),
    other_rows=lambda x, r, w: ops.quantize_fp8(ops.rms_norm(x, w).view(-1, 64)),
    first_row=lambda x, r, w: ops.quantize_fp8(ops.rms_norm(x, w)[0]),
    geglu=lambda x, r, w: ops.quantize_fp8(ops.geglu(x, r)),
)
def test_a_near_miss_stays_unfused(function):
    assert any(name.startswith("quantize") for name in rewritten(function, *inputs(), learns=False))


def round_trip(x, **options):
    return ops.dequantize_fp8(*ops.quantize_fp8(x, **options))


def test_equal_quantizers_become_one_and_fuse(device):
    def function(x, r, w):
        y = torch.nn.functional.silu(x) * r
        return round_trip(y) + round_trip(y, eps=0.0) + round_trip(y)

    x, _, w = inputs(device)
    # With these gates SiLU is exact, so the two runs quantize the same values.
    counts = rewritten(function, torch.full_like(x, 32), x, w, learns=False)
    assert counts == {"swiglu_fp8": 1, "dequantize_fp8": 3}


def writes_between(x, r, w):
    first = round_trip(x)
    x += r
    return first, round_trip(x)


def writes_to_the_first(x, r, w):
    data, scales = ops.quantize_fp8(x)
    return ops.dequantize_fp8(data, scales.mul_(2)), round_trip(x)


@cases(
    writes_between,
    writes_to_the_first,
    other_options=lambda x, r, w: (round_trip(x), round_trip(x, eps=1e5)),
    other_input=lambda x, r, w: (round_trip(x), round_trip(r)),
    both_returned=lambda x, r, w: (ops.quantize_fp8(x), ops.quantize_fp8(x)),
)
def test_quantizers_that_differ_stay_two(function):
    assert rewritten(function, *inputs(), learns=False)["quantize_fp8"] == 2
