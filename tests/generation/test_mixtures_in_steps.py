"""What a step makes of a mixture of experts, and which routers it takes."""

import collections
import copy

import pytest
import torch
import torch.nn.functional as F
from looping import assert_same_tokens, fast, loop_everywhere, prompt  # noqa: F401
from tiny_families import tiny_family
from torch.utils._python_dispatch import TorchDispatchMode

from torch_blockops import patch, quantize
from torch_blockops.generation import step
from torch_blockops.models.recognition.routers import ROUTERS
from torch_blockops.nn import experts

pytestmark = pytest.mark.full

SIZES = dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts"], 16) | dict(n_group=4, topk_group=2)
LAYERS = 2


@torch.no_grad()
def mixture(family):
    model = tiny_family(family, **SIZES, first_k_dense_replace=0)
    for name, tensor in model.state_dict().items():
        if name.endswith("bias"):
            tensor.normal_(std=0.1)
    return model


@pytest.fixture
def steps(monkeypatch):
    """The ops of each step that are no views. The CPU chooses as a GPU does."""
    launch, counted = step.Step._launch, []

    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if not func.is_view:
                counted[-1][func.overloadpacket.__name__] += 1
            return func(*args, **(kwargs or {}))

    def counting(self):
        counted.append(collections.Counter())
        with Counting():
            launch(self)

    monkeypatch.setattr(step.Step, "_launch", counting)
    monkeypatch.setattr(experts, "FUSED_ON", ("cpu",))
    monkeypatch.setattr(experts, "has_kernels", lambda device: True)
    return counted


@pytest.mark.parametrize(
    "family, format", [("qwen3_moe", "nvfp4"), ("gpt_oss", "mxfp4"), ("qwen3_moe", None), ("mixtral", None)]
)
def test_a_layer_is_eight_ops(family, format, steps):
    model = mixture(family).bfloat16()
    fast(patch(quantize(model, format) if format else model), **prompt(), max_new_tokens=3, eos_token_id=None)
    a_layer = {"fused_linear": 3, "decode_attention": 1, "rms_norm": 1, "route_tokens": 1, "experts_mlp": 1}
    expected = {name: LAYERS * count for name, count in (a_layer | {"fused_add_rms_norm": 1}).items()}
    expected["fused_linear"] += 1
    assert {name: steps[-1].pop(name, 0) for name in expected} == expected
    assert max(count for name, count in steps[-1].items() if name != "embedding") == 1


@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral", "gpt_oss", "glm4_moe", "granitemoe", "qwen3_5_moe_text"])
@pytest.mark.parametrize("format", [None, "nvfp4"])
def test_the_tokens_are_the_stock_ones(family, format, steps):
    stock = quantize(mixture(family), format) if format else mixture(family)
    assert_same_tokens(patch(copy.deepcopy(stock)), stock, **prompt("cpu", 2), max_new_tokens=8, eos_token_id=None)
    assert steps[-1]["route_tokens"] == LAYERS


def test_a_router_that_changes_between_calls_is_followed(steps):
    stock = mixture("qwen3_moe")
    ours = patch(copy.deepcopy(stock))
    for changes in ({}, {"top_k": 5}, {"norm_topk_prob": not stock.config.norm_topk_prob}):
        for model in (ours, stock):
            vars(model.model.layers[1].mlp.gate).update(changes)
        assert_same_tokens(ours, stock, **prompt(), max_new_tokens=8, eos_token_id=None)
        assert steps[-1]["route_tokens"] == LAYERS


def _usual(logits):
    weights, indices = logits.softmax(-1).topk(2)
    return logits, weights / weights.sum(-1, keepdim=True), indices


def _worst(logits):
    weights, indices = logits.softmax(-1).topk(2, largest=False)
    return logits, weights, indices


def _across_tokens(logits):
    weights, indices = logits.softmax(0).topk(2)
    return logits, weights, indices


def _clamped_far_away(logits):
    weights, indices = logits.clamp(max=100.0).softmax(-1).topk(2)
    return logits, weights, indices


def _with_a_larger_floor(logits):
    weights, indices = logits.softmax(-1).topk(2)
    return logits, weights / (weights.sum(-1, keepdim=True) + 1e-6), indices


def _with_a_hidden_write(logits):
    logits[..., 0] -= 1e-6
    return _usual(logits)


def _in_another_order(logits):
    _, weights, indices = _usual(logits)
    return indices, logits, weights


@pytest.mark.parametrize(
    "choose",
    [_usual, _worst, _across_tokens, _clamped_far_away, _with_a_larger_floor, _with_a_hidden_write, _in_another_order],
)
def test_near_misses_are_left(choose):
    class Router(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.randn(8, 32))

        def forward(self, x):
            return choose(F.linear(x, self.weight))

    assert (ROUTERS.of(Router()) is not None) == (choose in (_usual, _in_another_order))


@pytest.mark.gpu
@pytest.mark.parametrize("family, format", [("qwen3_moe", "nvfp4"), ("gpt_oss", "mxfp4"), ("glm4_moe", None)])
def test_a_graph_of_16_bit_steps_follows_the_models_forward(family, format):
    """A near tie in a router may change a token's experts, so a few tokens may differ."""
    model = mixture(family).to("cuda", torch.bfloat16)
    stock = quantize(model, format) if format else model
    ids = fast(patch(copy.deepcopy(stock)), **prompt("cuda", length=4), max_new_tokens=24, eos_token_id=None)
    logits = stock(ids[:, :-1]).logits[:, -24:].float()
    regret = logits.amax(-1, keepdim=True) - logits.gather(-1, ids[:, -24:, None])
    assert (regret > 0.2 * logits.std()).sum() <= 2
