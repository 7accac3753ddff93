"""`route_tokens` against fp64, and against the stock routers."""

import math

import expert_oracles
import pytest
import torch
from op_inputs import make_inputs
from tensors import BF16, FP16, FP32, FP64
from tiny_families import tiny_family
from verify import assert_same_bits, verify

import torch_blockops as ops

DEEPSEEK = dict(bias=FP32, score="sigmoid", groups=8, top_groups=4, scale=2.5)
# By name: the number of experts, the dtype and the options.
RULES = {
    "qwen3": (128, BF16, dict(top_k=8)),
    "gpt-oss": (32, BF16, dict(top_k=4)),
    "mixtral": (8, FP16, dict(top_k=2, weights=FP32)),
    "unnormalized": (60, FP32, dict(renormalize=False)),
    "deepseek": (256, FP32, dict(top_k=8, **DEEPSEEK)),
    "groups-across-lanes": (160, FP32, dict(top_k=6, groups=8, top_groups=3)),
    "softmax-with-bias": (512, BF16, dict(top_k=10, bias=BF16)),
    "one-sigmoid": (16, BF16, dict(top_k=1, score="sigmoid", renormalize=False)),
    "groups-of-one": (32, FP32, dict(top_k=32, **DEEPSEEK | dict(groups=32, top_groups=32))),
    "some-groups-of-one": (12, FP32, dict(top_k=2, **DEEPSEEK | dict(groups=12))),
    "beyond-the-kernel": (1100, BF16, dict(top_k=40)),
}


def inputs(rule, device, tokens=37):
    experts, dtype, options = RULES[rule]
    return make_inputs("route_tokens", device, (tokens, experts), dtype, **options)


@pytest.mark.parametrize("rule", RULES)
def test_against_fp64(rule, device):
    for tokens in (0, 1, 37):
        verify("route_tokens", *inputs(rule, device, tokens))


@pytest.mark.parametrize("rule", RULES)
def test_the_lower_index_wins_a_tie(rule, device):
    (logits, top_k, *bias), kwargs = inputs(rule, device)
    logits = logits.round().clamp(-1, 1)
    logits[0], logits[1, ::2] = 0.0, -0.0
    _, indices = verify("route_tokens", (logits, top_k, *map(torch.zeros_like, bias)), kwargs)
    assert indices[0].tolist() == list(range(top_k))


@pytest.mark.parametrize("rule", RULES)
def test_a_bad_token_spoils_only_itself(rule, device):
    args, kwargs = inputs(rule, device)
    clean, logits = ops.route_tokens(*args, **kwargs), args[0]
    logits[0], logits[1, -1], logits[2, 3], logits[3], logits[4, 1] = math.nan, math.nan, -math.nan, -math.inf, math.inf
    weights, indices = ops.route_tokens(*args, **kwargs)
    assert_same_bits((weights[5:], indices[5:]), [each[5:] for each in clean])
    assert weights[:3].isnan().all()
    assert all(len(set(picks) & set(range(logits.shape[-1]))) == args[1] for picks in indices.tolist())


def test_masked_experts_and_distant_logits(device):
    (logits, top_k), kwargs = inputs("qwen3", device)
    logits[0, 5:], logits[1] = -math.inf, logits[1] * 1000
    weights, indices = verify("route_tokens", (logits, top_k), kwargs)
    assert indices[0, 5:].tolist() == [5, 6, 7] and not weights[0, 5:].any()


@pytest.mark.parametrize("rule", RULES)
def test_gradient(rule, device):
    (logits, *rest), kwargs = inputs(rule, device, 5)
    weights, indices = ops.route_tokens(logits.requires_grad_(), *rest, **kwargs)
    wide, grad = logits.detach().double().requires_grad_(), torch.randn_like(weights)
    (exact,) = torch.autograd.grad(expert_oracles.routing_weights(indices, wide, *rest, **kwargs), wide, grad.double())
    (actual,) = torch.autograd.grad(weights, logits, grad)
    torch.testing.assert_close(actual.double(), exact, rtol=torch.finfo(logits.dtype).eps, atol=2e-6)


def test_second_derivative():
    logits = torch.randn(3, 8, dtype=FP64, requires_grad=True)
    assert torch.autograd.gradgradcheck(lambda logits: ops.route_tokens(logits, 3, renormalize=False)[0], logits)


@pytest.mark.full
@pytest.mark.parametrize(
    "family, options",
    [
        ("qwen3_moe", dict(renormalize=False)),
        ("mixtral", {}),
        ("gpt_oss", {}),
        ("deepseek_v3", dict(score="sigmoid", groups=4, top_groups=2, scale=2.5)),
    ],
)
def test_against_the_stock_router(family, options):
    sizes = dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts"], 16)
    mlp = tiny_family(family, **sizes, n_group=4, topk_group=2).model.layers[1].mlp
    router = mlp.router if family == "gpt_oss" else mlp.gate
    bias = getattr(router, "e_score_correction_bias", None)
    if bias is not None:
        bias.normal_(std=0.1)
    logits, weights, indices = router(torch.randn(50, 128))
    ours, picks = ops.route_tokens(logits, 2, bias, **options)
    blank = torch.zeros_like(logits)
    torch.testing.assert_close(blank.scatter(1, picks, ours), blank.scatter(1, indices, weights))


@pytest.mark.full
@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize("rule", list(RULES)[:-1])
def test_builds(rule, capability, tmp_path):
    pytest.importorskip("cutlass")
    from compile_only import kernels_of

    from cute_kernels.runtime import cache

    (kernel,) = kernels_of("route_tokens", *inputs(rule, "cpu"), capability)
    cache._compile(kernel, tmp_path / "kernel.o")
    assert (tmp_path / "kernel.o").read_bytes().count(b"\x7fELF") >= 2
