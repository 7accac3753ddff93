"""When an FP8 layer rounds its input."""

import format_oracles
import pytest
import torch
from op_inputs import quantized_weight
from rewriting import Rewriting
from tensors import BF16, FP16, FP32, randn
from unrounded import choose_as_on_a_gpu
from verify import assert_accurate, assert_same_bits

import torch_blockops as ops
from torch_blockops.nn import FP8Linear
from torch_blockops.nn.channel_fp8_linear import ChannelFP8Linear
from torch_blockops.nn.fp8_linear import FEW_ROWS

WIDTH, OUTPUTS = 256, 136
LAYERS = pytest.mark.parametrize("layer_class", [FP8Linear, ChannelFP8Linear])


def make(layer_class, device):
    layer = layer_class(WIDTH, OUTPUTS, device=device, dtype=BF16)
    scaled_by = "block" if layer_class is FP8Linear else "channel"
    layer.weight, layer.weight_scale_inv = quantized_weight("fp8", device, OUTPUTS, WIDTH, scaled_by=scaled_by)
    torch.nn.init.normal_(layer.bias)
    return layer


def is_rounded(layer, x, compiled=None):
    """Rounding x to E4M3 costs 2.7%, and rounding the result to bf16 costs 0.2%."""
    tensors = (each.detach().cpu() for each in (x, layer.weight, layer.weight_scale_inv, layer.bias))
    exact, _ = format_oracles.fp8_weight_linear(*tensors)
    error = ((layer if compiled is None else compiled)(x).cpu() - exact).norm() / exact.norm()
    assert error < 0.005 or 0.015 < error < 0.04
    return bool(error > 0.005)


@LAYERS
def test_the_cpu_always_rounds(layer_class):
    assert is_rounded(make(layer_class, "cpu"), randn((1, WIDTH)))


@LAYERS
def test_hopper_rounds_many_rows_and_fp32(layer_class, device, monkeypatch):
    if device == "cpu":
        choose_as_on_a_gpu(monkeypatch)
    elif torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("cuBLAS has the blockwise product on Hopper alone")
    layer, shapes = make(layer_class, device), [(), (1,), (FEW_ROWS,), (FEW_ROWS + 1,), (3, FEW_ROWS // 2)]
    assert [is_rounded(layer, randn((*each, WIDTH), BF16, device)) for each in shapes] == [False] * 3 + [True] * 2
    x = randn((1, WIDTH), FP32, device)
    assert is_rounded(layer, x)
    with torch.autocast(device, BF16):
        assert layer(x).dtype is BF16
        assert_same_bits(layer(x), layer(x.bfloat16()))


@LAYERS
@pytest.mark.parametrize("dtype", [BF16, FP16, FP32])
def test_other_gpus_never_round(layer_class, dtype, device, monkeypatch):
    choose_as_on_a_gpu(monkeypatch, multiplies_fp8=False)
    assert not is_rounded(make(layer_class, device), randn((200, WIDTH), dtype, device))


@LAYERS
@pytest.mark.parametrize("multiplies_fp8", [False, True])
def test_fp8_activations_are_always_rounded(layer_class, multiplies_fp8, device, monkeypatch):
    choose_as_on_a_gpu(monkeypatch, multiplies_fp8)
    layer = make(layer_class, device)
    layer.activations = "fp8"
    assert is_rounded(layer, randn((1, WIDTH), BF16, device))


@LAYERS
def test_gradients_of_few_rows(layer_class, device, monkeypatch):
    choose_as_on_a_gpu(monkeypatch)
    layer, x = make(layer_class, device), randn((1, WIDTH), BF16, device).requires_grad_()
    layer(x).backward(grad := randn((1, OUTPUTS), BF16, device))
    weight = format_oracles.fp8_weight_linear(torch.eye(WIDTH), layer.weight.cpu(), layer.weight_scale_inv.cpu())[0].T
    exact = grad.cpu().double()
    assert_accurate(x.grad, exact @ weight, slack=2.0**-8 * (exact.abs() @ weight.abs()))
    assert_same_bits(layer.bias.grad, grad[0])


@pytest.mark.full
@pytest.mark.parametrize("multiplies_fp8", [False, True])
@torch.no_grad()
def test_a_dynamic_number_of_rows_compiles_once_and_counts_as_many(multiplies_fp8, device, monkeypatch):
    choose_as_on_a_gpu(monkeypatch, multiplies_fp8)
    torch._dynamo.reset()
    layer, backend = make(FP8Linear, device), Rewriting()
    compiled = torch.compile(layer, backend=backend, fullgraph=True)
    for rows in (3, FEW_ROWS, 200):
        torch._dynamo.mark_dynamic(x := randn((rows, WIDTH), BF16, device), 0)
        assert is_rounded(layer, x, compiled) == multiplies_fp8
    assert backend.graphs == 1
    assert not is_rounded(layer, randn((1, WIDTH), BF16, device), compiled)


@pytest.mark.full
@torch.no_grad()
def test_the_backend_fuses_the_quantizer_of_many_rows(device, monkeypatch):
    if device == "cpu":
        choose_as_on_a_gpu(monkeypatch)
    elif torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("cuBLAS has the blockwise product on Hopper alone")
    model = torch.nn.Sequential(ops.nn.RMSNorm(WIDTH, device=device, dtype=BF16), make(FP8Linear, device))
    for rows, expected in {3: {"rms_norm", "fp8_weight_linear"}, 200: {"rms_norm_fp8", "fp8_linear"}}.items():
        torch._dynamo.reset()
        backend, x = Rewriting(), randn((rows, WIDTH), BF16, device)
        assert_same_bits(torch.compile(model, backend=backend, fullgraph=True)(x), model(x))
        assert set(backend.counts) == expected
