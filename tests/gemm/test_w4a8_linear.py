import format_oracles
import pytest
import torch
from op_inputs import make_inputs
from tensors import BF16, E4M3, FP16, FP32, randn
from verify import assert_accurate, assert_same_bits, run, verify

import torch_blockops

NAME, FORMATS = "w4a8_linear", ["nvfp4", "mxfp4"]
# Each byte holds two codes, so these are all 16 in turn.
EVERY_CODE = torch.arange(8, dtype=torch.uint8) * 0x22 + 0x10


def weight_as_multiplied(data, scales, global_scale, device, x_scale=1.0):
    """With one term to a sum, the accumulators lose nothing, and four bits of mantissa are exact in bf16."""
    width = 2 * data.shape[1]
    args = torch.eye(width).to(E4M3), torch.full((width, 1), x_scale), data, scales, global_scale
    y = torch_blockops.w4a8_linear(*(t if t is None else t.to(device) for t in args))
    return y.cpu().T, format_oracles.w4a8_linear(*args)[0].T


def assert_equal(actual, exact):
    torch.testing.assert_close(actual, exact.to(actual.dtype), rtol=0, atol=0, equal_nan=True)


def test_weights_worked_from_the_definition(device):
    # The codes 1.5, 3, 6 and 0.5.
    data = torch.tensor([[0x53, 0x17] * 16], dtype=torch.uint8)
    scales = torch.tensor([[1.125, 1.375, 448.0, 2.0**-6]]).to(E4M3)
    weight, _ = weight_as_multiplied(data, scales, torch.tensor(2.0), device)
    # 1.6875 and 672 are ties, 2.0625 is rounded down, and the last block is in E4M3's subnormal range.
    assert weight[0, ::16].tolist() == [2 * 1.75, 2 * 2.0, 2 * 640.0, 2 * 2.0**-5]
    assert weight[0, -1] == 0
    weight, _ = weight_as_multiplied(data, torch.tensor([[130, 115]], dtype=torch.uint8), None, device)
    assert weight[0, :4].tolist() == [12, 24, 48, 4]
    assert (weight[0, 32:36] * 2**12).tolist() == [2, 3, 6, 0]


def test_every_code_under_every_nvfp4_scale(device):
    scales = torch.arange(256, dtype=torch.uint8)[:, None].repeat(1, 8)
    weight, exact = weight_as_multiplied(EVERY_CODE.repeat(256, 8), scales.view(E4M3), torch.tensor(0.25), device)
    assert_equal(weight, exact)
    assert weight[0x7F:].isnan().all() and weight[:0x7F].isfinite().all()


@pytest.mark.parametrize("tops, x_scale", [(range(128), 2.0**40), (range(128, 256), 2.0**-40)])
def test_every_code_under_every_mxfp4_scale(tops, x_scale, device):
    below_top = torch.tensor([*range(20), 31, 32, 33, 64, 127, 128, 200, 255])
    scales = torch.stack([(top - below_top.roll(top)).clamp(min=0) for top in tops]).to(torch.uint8)
    weight, exact = weight_as_multiplied(EVERY_CODE.repeat(128, 2 * 28), scales, None, device, x_scale)
    assert_equal(weight, exact)
    assert weight[:-1].isfinite().all() and weight[-1].isnan().all() == (tops[-1] == 255)


SHAPES = [
    ((1, 64), 8),
    ((130, 96), 37),
    pytest.param((2, 131, 2880), 131, marks=pytest.mark.full),
    pytest.param((700, 4096), 1028, marks=pytest.mark.full),
]


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("shape, outputs", SHAPES)
@pytest.mark.usefixtures("dirty_allocations")
def test_shapes(format, shape, outputs, device):
    args, kwargs = make_inputs(NAME, device, shape, format=format, outputs=outputs)
    assert_same_bits(verify(NAME, args, kwargs), run(NAME, args, kwargs))


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("shape, outputs", SHAPES)
def test_sums_that_fit_the_accumulators_miss_no_term(format, shape, outputs, device):
    (_, x_scales, data, scales, global_scale, bias), _ = make_inputs(NAME, "cpu", shape, format=format, outputs=outputs)
    # Terms are multiples of 0.5 up to 12, and their sums stay far below 2^12.
    x, doubled = torch.randint(-1, 2, shape).to(E4M3), torch.randint(2, scales.shape, dtype=torch.uint8)
    scales = (0x50 + 8 * doubled).view(E4M3) if format == "nvfp4" else 120 + doubled
    args = x, x_scales, data, scales, global_scale, bias
    y = torch_blockops.w4a8_linear(*(t if t is None else t.to(device) for t in args))
    assert_accurate(y, format_oracles.w4a8_linear(*args)[0], slack=1e-6 * bias.abs())


@pytest.mark.parametrize("format", FORMATS)
def test_it_is_near_the_product_of_the_unquantized_rows(format, device):
    x, weight = randn((200, 512), FP16, device), randn((64, 512), FP16, device)
    g = [torch_blockops.nvfp4_global_scale(weight)] if format == "nvfp4" else []
    packed = *getattr(torch_blockops, f"quantize_{format}")(weight, *g), *g
    y = torch_blockops.w4a8_linear(*torch_blockops.quantize_fp8(x, block="row"), *packed, dtype=FP16)
    exact = x.double() @ getattr(torch_blockops, f"dequantize_{format}")(*packed, dtype=FP32).double().T
    # Each of two roundings to E4M3 is off by about 2.7%.
    assert (y - exact).norm() < 0.04 * exact.norm()


def test_a_spoiled_row_leaves_the_others_alone(device):
    (_, _, *weight), _ = make_inputs(NAME, device)
    x = randn((140, 128), BF16, device)
    clean = torch_blockops.w4a8_linear(*torch_blockops.quantize_fp8(x, block="row"), *weight)
    x[0, 5] = torch.inf
    y = torch_blockops.w4a8_linear(*torch_blockops.quantize_fp8(x, block="row"), *weight)
    assert y[0].isnan().all()
    assert_same_bits(y[1:], clean[1:])


@pytest.mark.parametrize("format", FORMATS)
def test_rows_of_no_values_give_the_bias(format, device):
    args, kwargs = make_inputs(NAME, device, (3, 0), format=format)
    assert_same_bits(run(NAME, args, kwargs), args[-1].expand(3, -1))


def test_the_bias_learns(device):
    (*args, bias), _ = make_inputs(NAME, device, bias=FP32)
    grad = randn((2, 3, 48), BF16, device)
    torch_blockops.w4a8_linear(*args, bias.requires_grad_()).backward(grad)
    assert_accurate(bias.grad, grad.double().sum((0, 1)), operands=1.0)


@pytest.mark.parametrize(
    "format, changes, error, message",
    [
        ("nvfp4", dict(x=torch.zeros(2, 3, 128)), TypeError, "x has dtype torch.float32"),
        ("nvfp4", dict(x_scales=torch.ones(2, 3)), ValueError, r"x_scales is \[2, 3\], but must be \[2, 3, 1\]"),
        ("nvfp4", dict(x_scales=torch.ones(2, 3, 1, dtype=BF16)), TypeError, "x_scales has dtype"),
        ("nvfp4", dict(global_scale=None), TypeError, "global_scale is None"),
        ("nvfp4", dict(bias=torch.ones(47)), ValueError, "shape of bias"),
        ("nvfp4", dict(dtype=torch.float64), TypeError, "dtype is torch.float64"),
        ("mxfp4", dict(global_scale=torch.ones(())), TypeError, "scales has dtype"),
        ("mxfp4", dict(inverse_global_scale=True), ValueError, "there is no global_scale"),
        ("mxfp4", dict(data=torch.zeros(48, 32, dtype=torch.uint8)), ValueError, "shape of data"),
    ],
)
def test_bad_arguments(format, changes, error, message):
    names = "x", "x_scales", "data", "scales", "global_scale", "bias"
    arguments = dict(zip(names, make_inputs(NAME, "cpu", format=format)[0], strict=True))
    with pytest.raises(error, match=message):
        torch_blockops.w4a8_linear(**arguments | changes)
