import math

import oracles
import pytest
import torch
from op_inputs import WIDTH, make_inputs
from tensors import BF16, FP16, FP32, FP64, every_value, randn
from verify import assert_accurate, assert_same_bits, verify

import torch_blockops


def test_worked_example(device):
    gate = torch.tensor([0.0, math.log(3), -math.log(3), 100.0], device=device)  # sigmoids 1/2, 3/4, 1/4 and 1
    expected = torch.tensor([0.0, 1.5 * math.log(3), -0.5 * math.log(3), 200.0], dtype=FP64)
    assert_accurate(torch_blockops.swiglu(gate, torch.full_like(gate, 2.0)), expected)


@pytest.mark.parametrize(
    "shape", [(WIDTH,), (2, 1, 3, 2, WIDTH), (3, 1), (301, 127), (3, 576), (731, 2880), (3, 14336), (2, 131072)]
)
def test_shapes(shape, device):
    verify("swiglu", *make_inputs("swiglu", device, shape))


def test_halves_of_one_projection(device):
    verify("swiglu", randn((2, 6840), BF16, device).chunk(2, -1), {})


@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_every_gate_value(dtype, device):
    gate = every_value(dtype).view(-1, WIDTH)
    up = (torch.rand(gate.shape) / 2 + 0.5).to(dtype)
    y = torch_blockops.swiglu(gate.to(device), up.to(device)).cpu()
    wide = gate.float()
    # Accuracy is promised while the sigmoid and the products are normal fp32 numbers.
    normal = (wide >= -87) & (wide.abs() >= 2.0**-123) | (wide == 0) | wide.isnan()
    assert_accurate(y[normal], oracles.swiglu(gate, up)[normal])
    assert (y[~normal & wide.isfinite()].float().abs() < 1e-35).all()


def test_fp32_over_the_normal_range(device):
    gate = torch.linspace(-80, 80, 200 * WIDTH).view(-1, WIDTH)
    verify("swiglu", (gate.to(device), (torch.rand(gate.shape) + 1).to(device)), {})


@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_rounds_once(dtype, device):
    (gate, up), _ = make_inputs("swiglu", "cpu", (300, WIDTH), dtype)
    y = torch_blockops.swiglu(gate.to(device), up.to(device)).cpu()
    assert (y != oracles.swiglu(gate, up).to(dtype)).float().mean() < 0.005


def test_nan_and_overflow_stay_in_their_element(device):
    (gate, up), _ = make_inputs("swiglu", device, dtype=FP16)
    gate[0, 0, 0], up[0, 1, 3] = math.nan, math.nan
    gate[1, 1, 7], up[1, 1, 7] = 60000.0, -2.0
    (y,) = verify("swiglu", (gate, up), {})
    assert (y.isnan().sum().item(), y.isneginf().sum().item()) == (2, 1)


def test_bits_do_not_depend_on_an_elements_place(device):
    (gate, up), _ = make_inputs("swiglu", device, (300, 127), FP32)
    whole = torch_blockops.swiglu(gate, up)
    assert_same_bits(torch_blockops.swiglu(gate.roll(5, -1), up.roll(5, -1)), whole.roll(5, -1))
    assert_same_bits(torch_blockops.swiglu(gate[-3:], up[-3:]), whole[-3:])


def test_scalars(device):
    gate, up = torch.tensor(1.0, device=device), torch.tensor(2.0, device=device)
    assert torch.ops.blockops.swiglu(gate, up).tolist() == pytest.approx(1.4621172, rel=1e-6)
