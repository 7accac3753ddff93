"""`experts_mlp` with FP8 activations, against fp64 with the same roundings.

A gated value that differs in its last bit may round to another E4M3 value, so tokens are compared by their norms.
"""

import functools
import math

import expert_oracles
import pytest
import torch
from op_inputs import make_inputs
from tensors import BF16, FP16, FP32, FP64
from verify import assert_same_bits, snapshot

import torch_blockops as ops

EXPERTS = 8
# One step of E4M3 is up to an eighth, and a single gated value may carry a token. Without the roundings, the mean error
# would be 3% to 6%.
MOST_ERROR, MOST_MEAN_ERROR = 1 / 8, 0.015
KINDS = {
    "nvfp4": (320, BF16, dict(inner=192, bias=None, inverse_global_scale=True)),
    "mxfp4": (1088, BF16, dict(inner=320, format="mxfp4", activation="clamped_swiglu", limit=2.0)),
    "mxfp4-aligned": (512, FP16, dict(inner=512, format="mxfp4", activation="geglu", index=torch.int32)),
    "no-kernel": (96, FP32, dict(inner=64)),
}


def inputs(kind, device, tokens):
    hidden, dtype, options = KINDS[kind]
    return make_inputs("experts_mlp", device, (tokens, hidden), dtype, experts=EXPERTS, **options)


def oracle(dtype, *args, **kwargs):
    rounds = functools.partial(expert_oracles.in_fp8_rows, dtype=dtype)
    return expert_oracles.experts_mlp(*args, **kwargs, decode=expert_oracles.rounded_again, rounds=rounds)[0]


def errors(actual, exact):
    return (actual.cpu() - exact).norm(dim=-1) / exact.norm(dim=-1)


def check(args, kwargs):
    y = ops.experts_mlp(*args, **kwargs, fp8_activations=True)
    found = errors(y, oracle(y.dtype, *snapshot(args), **kwargs))
    assert y.dtype is args[0].dtype and found.max() < MOST_ERROR and found.mean() < MOST_MEAN_ERROR
    return y


@pytest.mark.parametrize("kind", ["nvfp4", *(pytest.param(each, marks=pytest.mark.full) for each in list(KINDS)[1:])])
def test_sanitized_routings(kind, device):
    args, kwargs = inputs(kind, device, 37)
    # Tokens of unlike sizes, so that a scale that goes astray shows.
    args[0].mul_(2 ** torch.linspace(-2, 1, len(args[0]), device=device)[:, None])
    args[1][0, 0], args[1][1, 1], args[1][2] = EXPERTS, -1, EXPERTS - 1
    y = check(args, kwargs)
    assert errors(ops.experts_mlp(*args, **kwargs), y.double().cpu()).mean() > MOST_MEAN_ERROR
    args[0][0, 5] = math.nan
    spoiled = ops.experts_mlp(*args, **kwargs, fp8_activations=True)
    assert spoiled[0].isnan().all()
    assert_same_bits(spoiled[1:], y[1:])


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["nvfp4", "mxfp4"])
def test_every_tile(kind):
    from cute_kernels.experts.tuning import SORTED_FP8

    for picks_an_expert in SORTED_FP8:
        check(*inputs(kind, "cuda", (picks_an_expert or max(SORTED_FP8) + 1) * EXPERTS // 2))


def test_gradients_pass_straight_through_the_roundings(device):
    def gradients(function, args, dtype):
        x, weights = leaves = [each.to(dtype).detach().requires_grad_() for each in (args[0], args[2])]
        y = function(x, args[1], weights, *args[3:], **kwargs)
        return torch.autograd.grad(y, leaves, grad.to(y))

    args, kwargs = inputs("no-kernel", device, 5)
    grad = torch.randn_like(args[0])
    actual = gradients(functools.partial(ops.experts_mlp, fp8_activations=True), args, FP32)
    for ours, exact in zip(actual, gradients(functools.partial(oracle, FP32), snapshot(args), FP64), strict=True):
        assert errors(ours.flatten(), exact.flatten()) < 0.005


def test_opcheck(device):
    args, kwargs = inputs("mxfp4", device, 3)
    # opcheck cannot compare FP8 tensors.
    args = *args[:4], [each.view(torch.uint8) for each in args[4]], *args[5:]
    results = torch.library.opcheck(torch.ops.blockops.experts_mlp.default, args, kwargs | {"fp8_activations": True})
    assert set(results.values()) == {"SUCCESS"}
