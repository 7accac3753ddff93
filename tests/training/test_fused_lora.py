"""LoRA whose sums the products make, against PEFT's own arithmetic on the stock model in fp64."""

import copy
import pickle

import pytest
import torch
from tiny_models import LAYERS, relative_error, tiny
from tuning import IDS, adapted, gradients, learning, lora, quantized

import torch_blockops as ops

peft = pytest.importorskip("peft")

from torch_blockops.interop.peft import fusing  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:blockops.*(servers such as|under half)")


@pytest.fixture
def fused(monkeypatch):
    """For each call of an adapter's layer, whether it was fused."""
    calls, choose = [], fusing._plain_adapter

    def spy(*args):
        calls.append((adapter := choose(*args)) is not None)
        return adapter

    monkeypatch.setattr(fusing, "_plain_adapter", spy)
    return calls


def twins(device="cpu", **options):
    stock = adapted(tiny("qwen2", device=device), lora(lora_alpha=6, **options))
    return ops.patch(copy.deepcopy(stock)), stock.double()


def assert_same_gradients(model, exact, most_error=2e-5):
    ids = IDS.to(model.device)
    for ours, expected in zip(gradients(model, ids), gradients(exact, ids), strict=True):
        assert relative_error(ours, expected) < most_error


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_gradients(reentrant, device, fused):
    model, exact = twins(device)
    if reentrant is not None:
        model.train().gradient_checkpointing_enable({"use_reentrant": reentrant})
    model(IDS.to(device), labels=IDS.to(device)).loss.backward()
    assert len(fused) >= 7 * LAYERS and all(fused)
    fused.clear()
    found = torch.cat([each.grad.flatten() for each in learning(model).values()])
    assert relative_error(found, gradients(exact, IDS.to(device))[1]) < 2e-5
    assert fused and not any(fused)


def test_adapters_that_come_after_the_patch_a_pickle_or_quantizing(fused):
    for base in (pickle.loads(pickle.dumps(ops.patch(tiny("qwen2")))), quantized()):
        adapted(base, lora())(IDS)
    assert fused == [True] * 14 * LAYERS


def test_fp32_adapters_on_a_bf16_model_are_fused_only_under_autocast(device, fused):
    model = adapted(ops.patch(tiny("qwen2", torch.bfloat16, device)), lora())
    loss, expected = gradients(model, IDS.to(device))
    assert not any(fused)
    fused.clear()
    with torch.autocast(device, torch.bfloat16):
        found = gradients(model, IDS.to(device))
    assert all(fused) and found[1].dtype is torch.float32
    assert relative_error(found[0], loss) < 0.01 and relative_error(found[1], expected) < 0.05


def test_dropout_draws_what_peft_draws(fused):
    results = []
    for model in twins(lora_dropout=0.5):
        torch.manual_seed(5)
        results.append(gradients(model.float().train()))
    assert any(fused) and max(map(relative_error, *results)) < 2e-5


def test_second_derivatives_and_a_retained_graph():
    def results(layer, x):
        y = layer(x.requires_grad_()).square().sum()
        first, again = (torch.autograd.grad(y, x, retain_graph=True)[0] for _ in range(2))
        (slope,) = torch.autograd.grad(y, x, create_graph=True)
        return first, again, *torch.autograd.grad(slope.square().sum(), [x, *learning(layer).values()])

    ours, exact = (each.base_model.model.model.layers[0].mlp.up_proj for each in twins())
    x = torch.randn(2, 3, ours.in_features)
    assert max(map(relative_error, results(ours, x.clone()), results(exact, x.double()))) < 2e-5


def hooked(name):
    def change(model):
        for _, each in filter(lambda pair: pair[0].endswith(name), model.named_modules()):
            each.register_forward_hook(lambda _, __, y: 2 * y)

    return change


def with_two_adapters(model):
    torch.manual_seed(3)
    model.float().add_adapter("second", lora())
    model.base_model.set_adapter(["default", "second"])


@pytest.mark.parametrize(
    "options, change",
    [
        ({}, hooked("lora_A.default")),
        ({}, hooked("lora_B.default")),
        ({}, hooked("base_layer")),
        ({}, with_two_adapters),
        ({"use_dora": True}, None),
        ({"lora_bias": True, "targets": ["q_proj"]}, None),
    ],
)
def test_any_other_adapter_is_left_to_peft(options, change, fused):
    models = twins(**options)
    for each in models if change else ():
        change(each)
    assert_same_gradients(*models)
    assert fused and not any(fused)


def test_a_disabled_or_merged_adapter_is_not_added(fused):
    model, exact = twins()
    with model.disable_adapter(), exact.disable_adapter():
        assert relative_error(model(IDS).logits, exact(IDS).logits) < 2e-5
    model.merge_adapter()
    assert relative_error(model(IDS).logits, exact(IDS).logits) < 2e-5 and not any(fused)


def test_selective_checkpointing_that_keeps_the_products(fused):
    from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

    ours, exact = (each.base_model.model.model.layers[0].mlp for each in twins())
    x = torch.randn(2, 3, ours.up_proj.in_features, requires_grad=True)
    y = checkpoint(
        ours,
        x,
        use_reentrant=False,
        context_fn=lambda: create_selective_checkpoint_contexts([torch.ops.aten.mm.default]),
    )
    found = torch.autograd.grad(y.square().sum(), x)[0]
    assert all(fused) and relative_error(found, torch.autograd.grad(exact(x.double()).square().sum(), x)[0]) < 2e-5
