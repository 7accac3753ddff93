"""With the fused loss, an MLP saves gate and up, and not their product."""

import copy

import pytest
import torch
from tiny_models import LAYERS, relative_error, tiny
from torch.utils._python_dispatch import TorchDispatchMode
from tuning import IDS, adapted, gradients, learning, lora, quantized, saved_by_autograd

import torch_blockops as ops

pytestmark = pytest.mark.filterwarnings("ignore:blockops.*(servers such as|under half)")
KINDS = {
    "swiglu": lambda device: tiny("qwen2", device=device),
    "geglu": lambda device: tiny("gemma2", device=device),
    "lora": lambda device: adapted(tiny("qwen2", device=device), lora()),
    "lora-on-nvfp4": lambda device: adapted(quantized(device=device), lora()),
}


def wide_tensors(model):
    shape = IDS.numel(), model.config.intermediate_size
    saved = saved_by_autograd(lambda: model(IDS.to(model.device), labels=IDS.to(model.device)))
    return len({each.data_ptr() for each in saved if (each.shape[:-1].numel(), *each.shape[-1:]) == shape})


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_one_tensor_fewer_is_saved_for_the_same_gradients(kind, autocast, device):
    stock = KINDS[kind](device)
    lean, plain = ops.patch(copy.deepcopy(stock), fused_loss=True), ops.patch(copy.deepcopy(stock))
    with torch.autocast(device, torch.bfloat16, enabled=autocast):
        assert wide_tensors(plain) - wide_tensors(lean) == LAYERS
        found = gradients(lean, IDS.to(device))
    for ours, expected in zip(found, gradients(stock, IDS.to(device)), strict=True):
        assert relative_error(ours, expected) < (0.05 if autocast else 2e-5)
    assert wide_tensors(ops.patch(lean)) == wide_tensors(plain)


@pytest.mark.parametrize("kind", ["swiglu", "lora"])
def test_a_hook_that_changes_the_product_is_obeyed(kind):
    stock = KINDS[kind]("cpu")
    for name, module in stock.named_modules():
        if name.endswith("down_proj"):
            module.register_forward_pre_hook(lambda _, args: args[0].mul_(2))
    lean = ops.patch(copy.deepcopy(stock), fused_loss=True)
    assert max(map(relative_error, gradients(lean), gradients(stock))) < 2e-5


def test_second_derivatives():
    def results(mlp, x):
        (slope,) = torch.autograd.grad(mlp(x.requires_grad_()).square().sum(), x, create_graph=True)
        (of_weight,) = torch.autograd.grad(mlp(x).square().sum(), mlp.down_proj.weight, create_graph=True)
        return torch.autograd.grad(slope.square().sum() + of_weight.square().sum(), [x, *mlp.parameters()])

    stock = tiny("qwen2")
    ours, exact = (
        each.model.layers[0].mlp for each in (ops.patch(copy.deepcopy(stock), fused_loss=True), stock.double())
    )
    x = torch.randn(2, 3, stock.config.hidden_size)
    assert max(map(relative_error, results(ours, x.clone()), results(exact, x.double()))) < 2e-5


@pytest.mark.parametrize("watcher", ["hook", "mode"])
@pytest.mark.parametrize("kind", ["swiglu", "lora-on-nvfp4"])
def test_checkpointing_with_only_the_forward_pass_watched(kind, watcher):
    class Passing(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            return op(*args, **(kwargs or {}))

    stock = KINDS[kind]("cpu")
    lean = ops.patch(copy.deepcopy(stock), fused_loss=True).train()
    lean.gradient_checkpointing_enable({"use_reentrant": False})
    down = next(each for name, each in lean.named_modules() if name.endswith("down_proj"))
    with Passing() if watcher == "mode" else down.register_forward_hook(lambda *_: None):
        loss = lean(IDS, labels=IDS).loss
    found = torch.cat([each.flatten() for each in torch.autograd.grad(loss, learning(lean).values())])
    assert relative_error(found, gradients(stock)[1]) < 2e-5
