"""The sweep against GPTQ as its paper states it: one column at a time, in fp64, with the inverse Hessian updated."""

import pytest
import torch
from stored_models import E2M1, decoded_nvfp4

import torch_blockops as ops
from torch_blockops.reference.sweep import sweep_fp8

ROWS = 24


def problem(width, block):
    x = torch.randn(512, width).double() @ (torch.eye(width) + torch.randn(width, width) / 8).double()
    hessian = x.T @ x / 512 + 0.01 * torch.eye(width)
    order = torch.cat([first * block + torch.randperm(block) for first in torch.randperm(width // block)])
    factor = torch.linalg.cholesky(hessian[order][:, order].inverse(), upper=True).float()
    return torch.randn(ROWS, width) * 20, hessian, order, factor


def by_the_paper(weight, hessian, order, scales, grid):
    weight, inverse = weight.double(), hessian.inverse()
    for column in order:
        choices = scales[:, column, None] * grid
        nearest = choices.gather(1, (choices - weight[:, column, None]).abs().argmin(1, keepdim=True))[:, 0]
        weight -= torch.outer((weight[:, column] - nearest) / inverse[column, column], inverse[column])
        inverse = inverse - torch.outer(inverse[:, column], inverse[column]) / inverse[column, column]
    return weight


def loss(decoded, weight, hessian):
    error = decoded.double().cpu() - weight
    return (error @ hessian * error).sum()


@pytest.mark.parametrize(("format", "block"), [("nvfp4", 16), ("mxfp4", 32)])
def test_fp4_codes_are_gptqs_for_the_chosen_scales(format, block, device):
    weight, hessian, order, factor = problem(96, block)
    weight, hessian, order = weight[:, order], hessian[order][:, order], torch.arange(96)
    data, scales = (each.cpu() for each in ops.sweep_fp4(weight.to(device), factor.to(device), format=format))
    scales, one = scales.float().double(), torch.ones(())
    decoded = decoded_nvfp4(data, scales.repeat_interleave(block // 16, 1), one)
    expected = by_the_paper(weight, hessian, order, scales.repeat_interleave(block, 1), E2M1)
    torch.testing.assert_close(decoded, expected, rtol=0, atol=1e-6)
    if format == "nvfp4":
        plain = ops.dequantize_nvfp4(*ops.quantize_nvfp4(weight, one, scale_rule="mse"), one, dtype=torch.float32)
    else:
        plain = ops.dequantize_mxfp4(*ops.quantize_mxfp4(weight, scale_rule="even"), dtype=torch.float32)
    assert loss(decoded, weight, hessian) < 0.7 * loss(plain, weight, hessian)


def test_fp8_codes_are_gptqs(device):
    weight, hessian, order, factor = problem(160, 1)
    scales = ops.quantize_fp8(weight, block="128x128")[1]
    by_column = scales.double().repeat_interleave(128, 1)[:, :160].expand(ROWS, -1)
    data = sweep_fp8(*(each.to(device) for each in (weight, factor, order, scales))).cpu()
    grid = torch.arange(256).byte().view(torch.float8_e4m3fn).double().nan_to_num(0)
    expected = by_the_paper(weight, hessian, order, by_column, grid)
    # Near a tie, fp32 may round a value the other way, which changes the rest of its row.
    assert ((data.double() * by_column - expected).abs().amax(1) < 1e-6).sum() >= ROWS - 2


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4"])
def test_a_weight_of_zeros(format, device):
    data, scales = ops.sweep_fp4(torch.zeros(3, 64, device=device), problem(64, 32)[3].to(device), format=format)
    assert not (data & 0x77).any() and scales.cpu().float().isfinite().all()


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4"])
@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
def test_a_value_that_is_not_finite_spoils_the_rest_of_its_row_and_no_more(format, value, device):
    weight, _, _, factor = problem(96, 32)
    whole = [each.cpu() for each in ops.sweep_fp4(weight.to(device), factor.to(device), format=format)]
    weight[1, 35] = value
    data, scales = (each.cpu() for each in ops.sweep_fp4(weight.to(device), factor.to(device), format=format))
    expected = whole[1].float()
    whole[0][1, 16:], expected[1, expected.shape[1] // 3 :] = 0, torch.nan
    assert torch.equal(data, whole[0])
    torch.testing.assert_close(scales.float(), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.gpu
@pytest.mark.parametrize(("format", "block"), [("nvfp4", 16), ("mxfp4", 32)])
def test_the_kernel_has_the_references_bytes_but_for_ties(format, block):
    factor = problem(640, block)[3]
    weight = torch.randn(200, 640) * torch.logspace(-1.5, 3.5, 200)[:, None]
    ours, theirs = (ops.sweep_fp4(weight.to(each), factor.to(each), format=format) for each in ("cuda", "cpu"))
    alike = [(a.cpu().view(torch.uint8) == b.view(torch.uint8)).all(1) for a, b in zip(ours, theirs, strict=True)]
    assert (alike[0] & alike[1]).sum() >= 190
