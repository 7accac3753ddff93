import math
from unittest import mock

import format_oracles
import pytest
import torch
from op_inputs import make_inputs
from tensors import BF16, FP16, FP32, dense, randn
from verify import assert_accurate, assert_same_bits, run, verify

import torch_blockops
from torch_blockops.ops import fp8_linear, registry


@pytest.mark.parametrize("scale_layout", ["row", "column"])
@pytest.mark.parametrize(
    "shape, outputs",
    [
        ((1, 640), 256),
        ((6, 640), 384),
        ((128, 512), 128),
        ((8, 1152), 640),
        ((2, 3, 144), 144),
        ((131, 130), 129),
        ((640,), 17),
        ((1, 1), 1),
    ],
)
@pytest.mark.parametrize("weight_block", ["128x128", "1x128"])
def test_any_m_k_and_n(shape, outputs, scale_layout, weight_block, device):
    options = {"outputs": outputs, "scale_layout": scale_layout, "weight_block": weight_block}
    verify("fp8_linear", *make_inputs("fp8_linear", device, shape, **options))


def test_scales_for_the_other_block_are_refused():
    args, _ = make_inputs("fp8_linear", "cpu", (4, 256), outputs=48)
    with pytest.raises(ValueError, match=r"weight_scales is \[1, 2\], but must be \[48, 2\], for blocks of 1x128"):
        torch_blockops.fp8_linear(*args, weight_block="1x128")
    with pytest.raises(ValueError, match="weight_block is '1x1'"):
        torch_blockops.fp8_linear(*args, weight_block="1x1")


@pytest.mark.gpu
@pytest.mark.parametrize("weight_block", ["128x128", "1x128"])
def test_hopper_reaches_cublas(weight_block, monkeypatch):
    if torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("cuBLAS has the blockwise product on Hopper alone")
    product = mock.Mock(wraps=torch.nn.functional.scaled_mm)
    monkeypatch.setattr(torch.nn.functional, "scaled_mm", product)
    monkeypatch.setattr("torch_blockops.reference.fp8.linear", None)
    verify("fp8_linear", *make_inputs("fp8_linear", "cuda", (6, 640), outputs=384, weight_block=weight_block))
    product.assert_called_once()


@pytest.mark.parametrize("weight_block", ["128x128", "1x128"])
@pytest.mark.parametrize("scale_layout", ["row", "column"])
def test_other_gpus_multiply_in_fp32(scale_layout, weight_block, device, monkeypatch):
    monkeypatch.setattr(fp8_linear, "has_blockwise_gemm", lambda index: False)
    monkeypatch.setattr("torch_blockops.reference.fp8.linear", None)
    fp8_linear._warn_of_fp32.cache_clear()
    options = {"outputs": 131, "scale_layout": scale_layout, "weight_layout": scale_layout}
    args, kwargs = make_inputs("fp8_linear", device, (2, 3, 650), FP32, weight_block=weight_block, **options)
    with pytest.warns(UserWarning, match="multiplies in fp32"), torch.autocast("cuda", enabled=device == "cuda"):
        y, _ = registry.CHECKERS["fp8_linear"](*args, **kwargs).run_on_cuda()
    exact, magnitudes = format_oracles.fp8_linear(*(each.cpu() for each in args), weight_block)
    assert_accurate(y, exact, slack=1e-6 * magnitudes)


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32])
def test_dtypes(dtype, device):
    verify("fp8_linear", *make_inputs("fp8_linear", device, (5, 640), dtype, outputs=256))


@pytest.mark.parametrize("shape, outputs", [((0, 256), 16), ((3, 256), 0), ((3, 0), 16), ((2, 0, 0), 0)])
@pytest.mark.usefixtures("dirty_allocations")
def test_empty(shape, outputs, device):
    (y,) = run("fp8_linear", *make_inputs("fp8_linear", device, shape, outputs=outputs))
    assert_same_bits(y, torch.zeros(*shape[:-1], outputs, dtype=BF16))


@pytest.mark.parametrize("shape", [(8, 512), (5, 640)])
def test_scales_of_any_strides_give_the_same_bits(shape, device):
    args, _ = make_inputs("fp8_linear", device, shape, outputs=384, scale_layout="column", weight_layout="column")
    x, x_scales, weight, weight_scales = args
    expected = verify("fp8_linear", args, {})
    for scales in (dense(x_scales), dense(x_scales.T).T):
        assert_same_bits(torch_blockops.fp8_linear(x, scales, weight, dense(weight_scales)), expected)


@pytest.mark.usefixtures("dirty_allocations")
def test_a_nan_row_and_the_padding_reach_no_other_row(device):
    x, weight = randn((5, 650), BF16, device), randn((130, 650), BF16, device)
    x[3, 7] = math.nan
    args = *torch_blockops.quantize_fp8(x, scale_layout="column"), *torch_blockops.quantize_fp8(weight, block="128x128")
    (y,) = verify("fp8_linear", args, {})
    assert y.isnan().sum(1).tolist() == [0, 0, 0, 130, 0]


@pytest.mark.parametrize("rows", [1, 6, 256])
@pytest.mark.parametrize("scale_format", ["fp32", "pow2"])
def test_a_fused_op_feeds_the_gemm_within_the_error_of_fp8(rows, scale_format, device):
    # Five blocks of K, of very different sizes: a GEMM that pairs them with the wrong scales is far off.
    x, gain = randn((rows, 640), BF16, device), randn(640, BF16, device)
    weight = randn((384, 640), BF16, device) * torch.tensor([1, 4, 0.25, 2, 0.5]).repeat_interleave(128).to(x)
    y = torch_blockops.fp8_linear(
        *torch_blockops.rms_norm_fp8(x, gain, scale_layout="column", scale_format=scale_format),
        *torch_blockops.quantize_fp8(weight, block="128x128", scale_format=scale_format),
    )
    exact = torch_blockops.rms_norm(x, gain).double() @ weight.double().T
    # Rounding to three mantissa bits costs each operand 2.7%, and the two add in squares to 3.8%.
    assert (y.double() - exact).norm() <= 0.05 * exact.norm()
