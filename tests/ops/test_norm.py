import math

import oracles
import pytest
import torch
from op_inputs import NORMS, WIDTH, make_inputs
from tensors import BF16, FP16, FP32, FP64, KERNEL_DTYPES, misaligned, randn
from verify import assert_accurate, assert_same_bits, run, verify

import torch_blockops

ADD_NORMS = NORMS[1:]


def test_worked_example(device):
    x = torch.tensor([[3.0, -4.0, 0.0, 0.0]], device=device)  # its RMS is 2.5
    weight = torch.tensor([1.0, 2.0, 3.0, 4.0], device=device)
    assert_accurate(torch_blockops.rms_norm(x, weight, 0.0), torch.tensor([[1.2, -3.2, 0, 0]], dtype=FP64))


@pytest.mark.parametrize("width", [1, 127, 576, 2880, 3584, 4096, 16384, 16392, 131072])
def test_widths(width, device):
    verify("rms_norm", *make_inputs("rms_norm", device, (3, width)))


@pytest.mark.parametrize("name", ADD_NORMS)
@pytest.mark.parametrize("shape", [(3, 1), (3, 2880), (515, 4096), (3, 16384), (3, 20001), (2, 131072)])
def test_widths_with_a_residual(name, shape, device):
    verify(name, *make_inputs(name, device, shape))


@pytest.mark.parametrize("name", ADD_NORMS)
def test_wide_rows_with_an_fp32_residual(name, device):
    verify(name, *make_inputs(name, device, (2, 20480), FP16, residual=FP32, weight_offset=1.0))


@pytest.mark.parametrize("name", NORMS)
@pytest.mark.parametrize("shape", [(WIDTH,), (1, WIDTH), (2, 1, 3, 2, WIDTH)])
def test_ranks(name, shape, device):
    verify(name, *make_inputs(name, device, shape))


def test_weight_dtypes_in_one_process(device):
    for weight in (BF16, FP32, FP16, FP64, BF16):
        verify("rms_norm", *make_inputs("rms_norm", device, weight=weight))


@pytest.mark.parametrize("name", NORMS)
def test_eps_and_offset_are_read_on_every_call(name, device):
    for eps, offset in [(1e-6, 1.0), (0.5, 1.0), (0.0, -0.25)]:
        verify(name, *make_inputs(name, device, weight=FP32, eps=eps, weight_offset=offset))


@pytest.mark.parametrize("name", NORMS)
def test_offset_is_ignored_without_a_weight(name, device):
    verify(name, *make_inputs(name, device, weight=None, weight_offset=3.0))


@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_rounds_once(dtype, device):
    # Rounding before the weight stays within an ulp too, but changes about a quarter of the outputs.
    (x, weight), _ = make_inputs("rms_norm", "cpu", (200, WIDTH), dtype)
    y = torch_blockops.rms_norm(x.to(device), weight.to(device)).cpu()
    assert (y != oracles.rms_norm(x, weight).to(dtype)).float().mean() < 0.005


@pytest.mark.parametrize("value", [300.0, 60000.0])
def test_fp16_squares_do_not_overflow(value, device):
    x = torch.full((2, WIDTH), value, dtype=FP16, device=device)
    assert_same_bits(torch_blockops.rms_norm(x), torch.ones_like(x))
    assert_same_bits(torch_blockops.fused_add_rms_norm(x / 2, x / 2), (torch.ones_like(x), x))


@pytest.mark.parametrize("dtype", [BF16, FP32])
def test_magnitudes_across_the_normal_range(dtype, device):
    x = (torch.randn(9, WIDTH) * torch.logspace(-14, 16, 9)[:, None]).to(dtype).to(device)
    verify("rms_norm", (x, randn(WIDTH, dtype, device)), {"eps": 0.0})


@pytest.mark.parametrize("name", NORMS)
def test_zero_nan_and_inf_rows_leave_the_others_alone(name, device):
    args, kwargs = make_inputs(name, device, (6, WIDTH))
    for t in args[:-1]:
        t[1] = 0
    args[0][2, 5], args[0][4, -1] = math.nan, math.inf
    y = verify(name, args, kwargs)[0]
    assert (y[1] == 0).all()
    assert y[2].isnan().all()
    assert y[[0, 3, 5]].isfinite().all()


@pytest.mark.parametrize("width, dtype", [(4096, FP32), (576, FP32), (4096, BF16), (20000, FP32)])
def test_bits_do_not_depend_on_the_batch(width, dtype, device):
    # Enough distinct rows that another order of summing would show in some of them.
    rows, weight = randn((64, width), dtype, device), randn(width, dtype, device)
    alone = torch.cat([torch_blockops.rms_norm(row[None], weight) for row in rows])
    for batch in [255, 256, 257] + [8192] * (device == "cuda" or width < 4096):
        picks = torch.randint(0, 64, (batch,)).to(device)
        assert_same_bits(torch_blockops.rms_norm(rows[picks], weight), alone[picks])


@pytest.mark.parametrize("width", [4096, 20000])
def test_bits_do_not_depend_on_alignment_or_weight_dtype(width, device):
    x, weight = randn((64, width), FP32, device), randn(width, BF16, device)
    expected = torch_blockops.rms_norm(x, weight.float())
    assert_same_bits(torch_blockops.rms_norm(misaligned(x), weight), expected)


@pytest.mark.parametrize("dtype", KERNEL_DTYPES)
def test_inplace_form_equals_the_pure_form(dtype, device):
    args, kwargs = make_inputs("fused_add_rms_norm", device, dtype=dtype)
    expected = run("fused_add_rms_norm", args, kwargs)
    assert_same_bits(run("fused_add_rms_norm_inplace", args, kwargs), expected)


@pytest.mark.parametrize("width", [WIDTH, 131072])
def test_inplace_add_of_a_tensor_to_itself(width, device):
    x, weight = randn((2, width), BF16, device), randn(width, BF16, device)
    verify("fused_add_rms_norm_inplace", (x, x, weight), {})
