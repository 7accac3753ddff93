import pytest
import torch
import torch.nn.functional as F
from rewriting import cases, rewritten


def halves(gate, up):
    gate, up = torch.cat((gate, up), -1).chunk(2, -1)
    return F.silu(gate) * up


@cases(
    halves,
    plain=lambda gate, up: F.silu(gate) * up,
    up_first=lambda gate, up: torch.mul(up, F.silu(gate, inplace=False)),
    written_out=lambda gate, up: gate * gate.sigmoid() * up,
    in_fp32=lambda gate, up: (F.silu(gate.float()) * up.float()).to(gate.dtype),
    permuted=lambda gate, up: F.silu(gate.transpose(0, 1)) * up.transpose(0, 1),
)
def test_swiglu_is_found(function, device):
    assert rewritten(function, *torch.randn(2, 3, 8, 8, dtype=torch.bfloat16, device=device)) == {"swiglu": 1}


@pytest.mark.parametrize("dynamic", [False, True])
def test_geglu_is_found(dynamic, device):
    inputs = torch.randn(2, 3, 8, device=device)
    assert rewritten(lambda gate, up: F.gelu(gate, approximate="tanh") * up, *inputs, dynamic=dynamic) == {"geglu": 1}


def returns_its_activation(gate, up):
    activated = F.silu(gate)
    return activated * up, activated


def activates_in_place(gate, up):
    gate = gate.clone()
    return F.silu(gate, inplace=True) * up, gate


@cases(
    returns_its_activation,
    activates_in_place,
    exact_gelu=lambda gate, up: F.gelu(gate) * up,
    glu=lambda gate, up: gate.sigmoid() * up,
    quick_gelu=lambda gate, up: gate * torch.sigmoid(1.702 * gate) * up,
    another_sigmoid=lambda gate, up: gate * up.sigmoid() * gate,
    broadcast=lambda gate, up: F.silu(gate) * up[:1],
    number=lambda gate, up: F.silu(gate) * 2,
    mask=lambda gate, up: F.silu(gate) * (up > 0),
    mixed_dtypes=lambda gate, up: F.silu(gate) * up.detach().half(),
    added=lambda gate, up: F.silu(gate) + up,
)
def test_a_near_miss_is_left(function):
    assert rewritten(function, *torch.randn(2, 3, 8, 8)) == {}
