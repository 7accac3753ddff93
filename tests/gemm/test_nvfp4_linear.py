import math
import random

import format_oracles
import pytest
import torch
import torch.nn.functional as F
from op_inputs import make_inputs
from tensors import BF16, FP16, FP32, FP64, every_code_under_every_scale, misaligned, randn, sliced
from verify import assert_accurate, assert_allocates_no_copy, assert_same_bits, verify

import torch_blockops
from torch_blockops import nvfp4_linear


def inputs(device, shape, dtype=BF16, **options):
    return make_inputs("nvfp4_linear", device, shape, dtype, **options)[0]


def verified(args):
    return verify("nvfp4_linear", args, {})[0]


@pytest.mark.parametrize("dtype", [BF16, FP16])
@pytest.mark.parametrize("width, rows", [(256, 16), (256, 32), (256, 256), (80, 80)])
def test_every_code_under_every_scale_is_exact(width, rows, dtype, device):
    if device == "cpu" and rows < width:
        pytest.skip("the reference has one path")
    (data, scales), g = every_code_under_every_scale(width), torch.tensor(0.5)
    weight = format_oracles.dequantize_nvfp4(data, scales, g, dtype=FP64)
    broken = weight.isnan().any(1, keepdim=True)
    assert broken.sum() == 2 * 16
    on_device = [t.to(device) for t in (data, scales, g)]
    columns = [nvfp4_linear(x, *on_device) for x in torch.eye(width, dtype=dtype, device=device).split(rows)]
    expected = weight.masked_fill(broken, math.nan).T
    torch.testing.assert_close(torch.cat(columns).cpu().double(), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("seed", range(6))
def test_ragged_shapes(seed, device):
    draw = random.Random(seed)
    width, rows = draw.choice([16, 256]) * draw.randint(1, 23), draw.choice([1, 3, 7, 13, 29, 61, 90, 131, 390])
    dtype, bias = draw.choice([BF16, FP16]), draw.choice([None, BF16, FP16, FP32, FP64])
    verified(inputs(device, (rows, width), dtype, outputs=draw.randint(1, 700), bias=bias))


@pytest.mark.parametrize("shape", [(64,), (2, 3, 64), (2, 1, 3, 2, 64), (5, 100, 64)])
@pytest.mark.parametrize("dtype", [BF16, FP32, FP64])
def test_any_rank_and_dtype(shape, dtype, device):
    y = verified(inputs(device, shape, dtype, bias=FP32))
    assert y.shape == (*shape[:-1], 48) and y._base is None


@pytest.mark.parametrize("shape, outputs", [((0, 256), 16), ((3, 256), 0), ((3, 0), 16), ((2, 0, 0), 0)])
@pytest.mark.usefixtures("dirty_allocations")
def test_an_empty_sum_is_the_bias(shape, outputs, device):
    args = inputs(device, shape, outputs=outputs, bias=BF16)
    assert_same_bits(nvfp4_linear(*args), args[-1].expand(*shape[:-1], outputs).contiguous())


@pytest.mark.parametrize("width, rows", [(144, 5), (768, 40)])
@pytest.mark.usefixtures("dirty_allocations")
def test_a_nan_stays_in_its_row_or_column(width, rows, device):
    x, weight = randn((rows, width), BF16, device), randn((70, width), BF16, device)
    x[3, -1], weight[68, 0] = math.nan, math.inf
    g = torch_blockops.nvfp4_global_scale(weight)
    y = verified((x, *torch_blockops.quantize_nvfp4(weight, g), g)).cpu()
    assert torch.equal(y.isnan(), (torch.arange(rows) == 3).unsqueeze(1) | (torch.arange(70) == 68))


@pytest.mark.parametrize("dtype, size, g", [(FP16, 1e4, 1e-6), (BF16, 1e25, 2.0**-120), (BF16, 1e-25, 1e30)])
def test_the_global_scale_comes_after_the_sum(dtype, size, g, device):
    x, data, scales, _ = inputs(device, (3, 256), dtype)
    y = verified((x * size, data, scales, torch.tensor(g, device=device)))
    assert y.isfinite().all() and y.all()


@pytest.mark.parametrize("rows", [3, 40])
@pytest.mark.parametrize("layout", [misaligned, sliced])
def test_the_layout_changes_no_bit_of_a_split_sum(layout, rows, device):
    args = inputs(device, (rows, 2048), bias=BF16)
    for place in (0, 1, 2, 4):
        assert_same_bits(nvfp4_linear(*args[:place], layout(args[place]), *args[place + 1 :]), nvfp4_linear(*args))


def test_gradcheck():
    x, *weight, bias = inputs("cpu", (2, 3, 32), FP64, outputs=5, bias=FP64)
    leaves = x.requires_grad_(), bias.requires_grad_()
    for check in (torch.autograd.gradcheck, torch.autograd.gradgradcheck):
        assert check(lambda x, bias: nvfp4_linear(x, *weight, bias), leaves)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("shape", [(256,), (2, 3, 256)])
def test_gradients_are_those_of_the_decoded_weight(shape, compiled, device):
    x, *weight, bias = inputs(device, shape, bias=FP32)
    function = torch.compile(nvfp4_linear, backend="aot_eager", fullgraph=True) if compiled else nvfp4_linear
    y = function(x.requires_grad_(), *weight, bias.requires_grad_())
    grad = torch.randn_like(y)
    grad_x, grad_bias = torch.autograd.grad(y, (x, bias), grad)
    decoded, grad = format_oracles.dequantize_nvfp4(*(t.cpu() for t in weight), dtype=FP64), grad.cpu().double()
    assert_accurate(grad_x, grad @ decoded, slack=2.0**-8 * (grad.abs() @ decoded.abs()))
    assert_accurate(grad_bias, grad.view(-1, 48).sum(0), operands=1.0)


@pytest.mark.parametrize("rows", [3, 500])
@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_autocast_casts_x_as_for_a_linear_layer(dtype, rows, device):
    x, *others = inputs(device, (rows, 256), FP32, bias=FP32)
    with torch.autocast(device, dtype):
        results = [nvfp4_linear(x, *others) for _ in range(2)]
        assert results[0].dtype == F.linear(x, x).dtype
    assert_same_bits(results, [nvfp4_linear(x.to(dtype), *others)] * 2)


def test_a_repeated_call_follows_a_change_of_autocasts_dtype(device):
    args = inputs(device, (3, 256))
    for dtype in (BF16, BF16, FP16, FP16, BF16):
        with torch.autocast(device, dtype):
            assert nvfp4_linear(*args).dtype == dtype


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 16])
def test_few_rows_allocate_only_the_output(rows):
    assert_allocates_no_copy("nvfp4_linear", inputs("cuda", (rows, 1024), outputs=4096), {})


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [3, 64])
def test_a_repeated_call_skips_the_op_and_reads_the_new_tensors(rows, monkeypatch):
    first, second = (inputs("cuda", (rows, 512), bias=BF16) for _ in range(2))
    expected = verified(second)
    nvfp4_linear(*first)
    monkeypatch.setattr(torch.ops.blockops.nvfp4_linear, "default", None)
    assert_same_bits(nvfp4_linear(*second), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("rows, width", [(1, 1024), (16, 1040), (64, 1024)])
def test_each_operand_may_come_from_the_kernel_before(rows, width):
    def chain(x, weight, wait):
        for _ in range(4):
            g = wait(torch_blockops.nvfp4_global_scale(weight))
            data, scales = wait(torch_blockops.quantize_nvfp4(weight, g))
            for _ in range(2):
                x = wait(nvfp4_linear(x, data, scales, g, x[-1]))
            weight = wait(torch_blockops.lp_normalize(weight, 2, 0))
        return x

    def finished(result):
        torch.cuda.synchronize()
        return result

    for _ in range(3):
        x, weight = randn((rows, width), BF16, "cuda"), randn((width, width), BF16, "cuda") / 32
        torch.cuda._sleep(20_000_000)
        queued = chain(x, weight, lambda result: result)
        assert queued.isfinite().all()
        assert_same_bits(queued, chain(x, weight, finished))


@pytest.mark.gpu
@pytest.mark.parametrize("rows, width", [(1, 16384), (40, 16384), (3, 16400)])
def test_a_weight_of_more_than_2_to_the_32_bytes(rows, width):
    x, data, scales, g = inputs("cuda", (rows, width), outputs=64)
    y = nvfp4_linear(x, data.repeat(8200, 1), scales.repeat(8200, 1), g)
    exact, magnitudes = format_oracles.nvfp4_linear(*(t.cpu() for t in (x, data, scales, g)))
    assert_accurate(y[:, -64:], exact, slack=1e-6 * magnitudes)
