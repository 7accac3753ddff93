import pytest
import torch
from stored_models import E2M1, decoded_layer, names_of
from tiny_models import LAYERS, relative_error, tiny

import torch_blockops as ops
from torch_blockops.nn import MXFP4Linear


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_every_code_under_every_scale(dtype, device):
    """Rows of the identity read the weight back. The smallest scales give subnormals, and the largest overflow."""
    exponents = torch.arange(2, 253)
    codes = torch.arange(16, dtype=torch.uint8).repeat(2)
    data = (codes[0::2] + 16 * codes[1::2]).repeat(len(exponents), 1)
    y = ops.mxfp4_linear(
        torch.eye(32, dtype=dtype, device=device), data.to(device), exponents.byte()[:, None].to(device)
    )
    assert torch.equal(y.cpu().double(), E2M1.repeat(2)[:, None] * 2.0 ** (exponents.double() - 127))


def test_a_nan_scale_spoils_only_its_column(device):
    layer = MXFP4Linear.from_linear(torch.nn.Linear(64, 5, device=device))
    layer.weight_scale[3, 1] = 255
    assert layer(torch.ones(2, 64, device=device)).isnan().tolist() == [[False, False, False, True, False]] * 2


@pytest.mark.parametrize("width", [32, 2880])
def test_the_output_and_the_gradients_are_those_of_the_decoded_weight(width, device):
    linear = torch.nn.Linear(width, 37, device=device)
    layer, x = MXFP4Linear.from_linear(linear), torch.randn(3, 5, width, device=device, requires_grad=True)
    weight, grad = decoded_layer(layer), torch.randn(3, 5, 37, device=device)
    assert relative_error(weight, linear.weight) < 0.15
    y = layer(x)
    assert relative_error(y, x.double() @ weight.T + linear.bias) < 1e-6
    grad_x, grad_bias = torch.autograd.grad(y, (x, layer.bias), grad)
    assert relative_error(grad_x, grad.double() @ weight) < 1e-6 and relative_error(grad_bias, grad.sum((0, 1))) < 1e-6


def test_a_width_that_does_not_fit():
    with pytest.raises(ValueError, match="multiple of 32"):
        MXFP4Linear(48, 8)
    with pytest.warns(UserWarning, match=r"multiple of 32: model\.layers\.0\.mlp\.down_proj"):
        model = ops.quantize(tiny("llama", intermediate_size=48), "mxfp4")
    assert len(names_of(model, MXFP4Linear)) == 6 * LAYERS
