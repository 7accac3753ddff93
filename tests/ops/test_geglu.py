import oracles
import pytest
import torch
import torch.nn.functional as F
from op_inputs import WIDTH
from tensors import BF16, FP16, FP32, FP64, every_value
from verify import assert_accurate, verify

import torch_blockops


def test_it_is_pytorchs_tanh_gelu(device):
    gate, up = torch.linspace(-3, 6, 2 * WIDTH).view(2, WIDTH), torch.randn(2, WIDTH)
    expected = F.gelu(gate.to(FP64), approximate="tanh") * up
    assert_accurate(torch_blockops.geglu(gate.to(device), up.to(device)), expected)


@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_every_gate_value(dtype, device):
    gate = every_value(dtype).view(-1, WIDTH)
    up = (torch.rand(gate.shape) / 2 + 0.5).to(dtype)
    y = torch_blockops.geglu(gate.to(device), up.to(device)).cpu()
    wide = gate.float()
    # Accuracy is promised while the sigmoid and the products are normal fp32 numbers.
    normal = (wide >= -9.9) & (wide.abs() >= 2.0**-123) | (wide == 0) | wide.isnan()
    assert_accurate(y[normal], oracles.geglu(gate, up)[normal])
    assert (y[~normal & wide.isfinite()].float().abs() < 1e-35).all()


def test_fp32_over_the_normal_range(device):
    gate = torch.linspace(-9.5, 20, 200 * WIDTH).view(-1, WIDTH)
    up, grad = (torch.rand(2, *gate.shape) + 1).to(device)
    verify("geglu", (gate.to(device), up), {})
    verify("_geglu_backward", (grad, gate.to(device), up), {})


@pytest.mark.parametrize("dtype", [BF16, FP32])
def test_gates_whose_cube_overflows(dtype, device):
    gate = torch.tensor([2.0**100, -(2.0**100)], dtype=dtype, device=device).repeat(2, WIDTH // 2).requires_grad_()
    y = torch_blockops.geglu(gate, torch.full_like(gate, 2))
    y.sum().backward()
    assert torch.equal(y, 2 * gate.relu())
    assert torch.equal(gate.grad, 2 * (gate > 0).to(dtype))
