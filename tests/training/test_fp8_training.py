"""`fp8_training`, against fp64 products of the operands as an independent quantizer rounds them."""

import copy
import gc
import logging
import pickle

import format_oracles
import pytest
import torch
from stored_models import multimodal_gemma, names_of
from tiny_families import tiny_family
from tiny_models import LAYERS, counted_ops, relative_error, tiny, token_ids
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from tuning import IDS, adapted, gradients, lora, saved_by_autograd, trained
from verify import FP8_ACCUMULATOR_ERROR

import torch_blockops as ops
from torch_blockops.nn.fp8_training_linear import FP8TrainingLinear


def converted(*layers):
    return ops.fp8_training(nn.ModuleList(layers))


def product(a, b, block):
    """`a @ b.T` in fp64, and the sum of its terms' magnitudes."""
    a, b = (each.detach().cpu().contiguous() for each in (a, b))
    return format_oracles.fp8_linear(
        *format_oracles.quantize_fp8(a), *format_oracles.quantize_fp8(b, block=block), block
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(144,), (6, 144), (2, 131, 144)])
def test_all_three_products_are_those_of_the_rounded_operands(shape, dtype, device):
    (layer,) = converted(nn.Linear(144, 272, device=device, dtype=dtype))
    # Tokens of very different sizes show a scale that is paired with the wrong block.
    x, grad = (torch.randn(*shape[:-1], width) * torch.randn(*shape[:-1], 1).mul(2).exp() for width in (144, 272))
    x, grad = x.to(device, dtype).requires_grad_(), grad.to(device, dtype)
    nn.init.zeros_(layer.bias)
    (y := layer(x)).backward(grad)
    rows, grads = x.reshape(-1, 144), grad.reshape(-1, 272)
    for result, (exact, magnitudes) in (
        (y, product(rows, layer.weight, "128x128")),
        (x.grad, product(grads, layer.weight.T, "128x128")),
        (layer.weight.grad, product(grads.T, rows.T, "1x128")),
    ):
        slack = (FP8_ACCUMULATOR_ERROR if device == "cuda" else 1e-6) * magnitudes + torch.finfo(
            dtype
        ).eps * exact.abs()
        assert result.dtype is dtype and ((result.cpu().reshape(exact.shape) - exact).abs() <= slack).all()
    torch.testing.assert_close(layer.bias.grad, grads.sum(0))


def test_no_tokens_give_gradients_of_zero(device):
    (layer,) = converted(nn.Linear(32, 16, device=device))
    layer(x := torch.zeros(3, 0, 32, device=device, requires_grad=True)).sum().backward()
    assert x.grad.shape == x.shape and torch.equal(layer.weight.grad, torch.zeros_like(layer.weight))


@pytest.mark.parametrize("is_patched", [False, True])
def test_a_second_derivative_raises_and_does_not_lose_terms(is_patched, device):
    model = ops.fp8_training(tiny("llama", device=device))
    mlp = (ops.patch(model) if is_patched else model).model.layers[0].mlp
    x = torch.randn(4, 128, device=device, requires_grad=True)
    with pytest.raises(RuntimeError, match="fp8_training has no second derivative"):
        torch.autograd.functional.hvp(lambda x: mlp(x).square().sum(), x, x)
    with pytest.raises(RuntimeError, match="fp8_training has no second derivative"):
        torch.autograd.grad(mlp(x).sum(), x, create_graph=True)


def test_only_an_fp8_copy_of_the_input_is_saved_and_siblings_share_it(device):
    layers = converted(*(nn.Linear(128, 256, device=device) for _ in range(3)))
    x = torch.randn(2, 128, 128, device=device, requires_grad=True)

    def saved_bytes():
        outputs = []
        saved = saved_by_autograd(lambda: outputs.extend(layer(x) for layer in layers))
        return sum({each.data_ptr(): each.nbytes for each in saved if not isinstance(each, nn.Parameter)}.values())

    assert saved_bytes() == x.numel() + 4 * x.numel() // 128
    layers.requires_grad_(False)
    assert saved_bytes() == 0


def test_a_changed_input_is_quantized_again():
    first, second = converted(nn.Linear(32, 32), nn.Linear(32, 32))
    x, later = torch.randn(2, 4, 32)
    first(x)
    assert torch.equal(second(x.copy_(later)), second(later))
    first(x), second(x)
    x.data.neg_()
    assert torch.equal(first(x), first(-later))
    with torch.inference_mode():
        first(x := x.clone())
        assert torch.equal(second(x.copy_(later)), second(later))
    with torch.no_grad():
        first(later)
    second(later).sum().backward()
    assert second.weight.grad.count_nonzero() > 0


def test_the_shared_copy_goes_with_the_input():
    (layer,) = converted(nn.Linear(32, 32))
    x = torch.randn(4, 32)
    copies = [StorageWeakRef(each.untyped_storage()) for each in saved_by_autograd(lambda: layer(x))[1:]]  # noqa: F821
    gc.collect()
    assert len(copies) == 2 and not any(each.expired() for each in copies)
    del x
    assert all(each.expired() for each in copies)


@pytest.mark.parametrize("is_patched", [False, True])
def test_a_model_keeps_its_state_and_nearly_its_gradients(is_patched, device):
    stock, ids = tiny("qwen2", device=device), IDS.to(device)
    model = ops.fp8_training(copy.deepcopy(stock))
    model = ops.patch(model, fused_loss=True) if is_patched else model
    assert len(names_of(model, FP8TrainingLinear)) == 7 * LAYERS and type(model.lm_head) is nn.Linear
    torch.testing.assert_close(model.state_dict(), stock.state_dict(), rtol=0, atol=0)
    with counted_ops() as counts:
        loss, gradient = gradients(model, ids)
    # Seven gradients of outputs in a layer, and four inputs, three of which a patched one's producers quantize.
    assert (counts["fp8_linear"], counts["quantize_fp8_dual"]) == (21 * LAYERS, (8 if is_patched else 11) * LAYERS)
    expected_loss, expected = gradients(stock, ids)
    assert relative_error(loss, expected_loss) < 0.01 and 0.01 < relative_error(gradient, expected) < 0.2
    assert torch.equal(gradients(pickle.loads(pickle.dumps(model)), ids)[0], loss)


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_checkpointing_and_autocast_keep_the_gradients_bits(is_reentrant):
    model, results = ops.fp8_training(tiny("llama")).train(), []
    for _ in range(2):
        model.zero_grad()
        with torch.autocast("cpu", torch.bfloat16):
            output = model(IDS, labels=IDS, use_cache=False)
        output.loss.backward()
        results.append([each.grad for each in model.parameters()])
        model.gradient_checkpointing_enable({"use_reentrant": is_reentrant})
    assert output.logits.dtype is torch.bfloat16 and {each.dtype for each in results[0]} == {torch.float32}
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_compiled_siblings_share_their_input_for_any_number_of_tokens(device):
    from functorch.compile import make_boxed_func, min_cut_rematerialization_partition
    from torch._dynamo.backends.common import aot_autograd

    layers, graphs = converted(*(nn.Linear(128, 48, device=device) for _ in range(3))), []

    def run(x):
        return sum(layer(x).sin() for layer in layers)

    def record(graph, _):
        graphs.append([str(node.target) for node in graph.graph.nodes])
        return make_boxed_func(graph)

    backend = aot_autograd(fw_compiler=record, partition_fn=min_cut_rematerialization_partition)
    compiled = torch.compile(run, backend=backend, fullgraph=True, dynamic=True)
    for tokens in (130, 257, 300):
        x = torch.randn(2, tokens, 128, device=device, requires_grad=True)
        ours, eager = (torch.autograd.grad(each(x).sum(), [x, *layers.parameters()]) for each in (compiled, run))
        torch.testing.assert_close(ours, eager)
    assert len(graphs) == 2 and graphs[0].count("blockops.quantize_fp8_dual.default") == 1


@pytest.mark.full
@pytest.mark.parametrize("backend", ["inductor", "blockops"])
def test_a_compiled_model_trains(backend, device):
    model, ids = ops.fp8_training(tiny("llama", device=device)), token_ids(device, 3, 50)
    ours, eager = (gradients(each, ids)[1] for each in (torch.compile(model, backend=backend, fullgraph=True), model))
    # A last bit that the compiler moves can move a code.
    assert relative_error(ours, eager) < 0.05


def test_trainer_follows_the_plain_model_with_accumulation(tmp_path):
    options = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "gradient_checkpointing": True}
    losses = trained(model := ops.fp8_training(tiny("llama")), tmp_path, **options)
    assert losses == pytest.approx(trained(tiny("llama"), tmp_path), rel=0.02) and losses[-1] < losses[0] - 0.5
    model.save_pretrained(tmp_path / "trained")
    torch.testing.assert_close(ops.load(tmp_path / "trained").state_dict(), model.state_dict(), rtol=0, atol=0)


def test_adapters_stay_plain_over_a_base_in_fp8():
    stock = adapted(tiny("llama"), lora(r=16))
    model = ops.fp8_training(copy.deepcopy(stock))
    assert {name.rpartition(".")[2] for name in names_of(model, FP8TrainingLinear)} == {"base_layer"}
    assert relative_error(gradients(model)[1], gradients(stock)[1]) < 0.2


def test_what_is_left_is_logged(caplog):
    with caplog.at_level(logging.INFO, "torch_blockops.fp8_training"):
        model = ops.fp8_training(tiny_family("qwen2_moe"), skip="o_proj")
    left = {name.rpartition(".")[2] for name, each in model.named_modules() if type(each) is nn.Linear}
    assert left == {"o_proj", "shared_expert_gate", "lm_head"}
    assert "a router or a gate" in caplog.text and "a stack of experts" in caplog.text
    assert ops.fp8_training(model, skip="q_proj") is model
    attention = model.model.layers[0].self_attn
    assert (type(attention.q_proj), type(attention.o_proj)) == (nn.Linear, FP8TrainingLinear)
    with pytest.raises(ValueError, match="since its class is NVFP4Linear"):
        ops.fp8_training(ops.quantize(tiny("llama"), "nvfp4"))
    with pytest.raises(ValueError, match="fp8_training: skip holds 'head'"):
        ops.fp8_training(model, skip="head")
    with pytest.raises(ValueError, match=r"can run in FP8\. Left, since one of its sizes is not a multiple of 16: 0"):
        converted(nn.Linear(16, 10))


def test_wrappers_and_accelerates_hooks_change_nothing():
    hooks = pytest.importorskip("accelerate.hooks")
    hooked = multimodal_gemma()
    plain = ops.fp8_training(copy.deepcopy(hooked))
    hooks.attach_execution_device_hook(hooked, "cpu")
    ops.fp8_training(nn.DataParallel(hooked))
    assert names_of(hooked, FP8TrainingLinear) == names_of(plain, FP8TrainingLinear)
    assert torch.equal(hooked(IDS).logits, plain(IDS).logits)


def test_a_trained_model_can_be_quantized():
    model = ops.fp8_training(tiny("llama"))
    with pytest.raises(ValueError, match="skip holds"):
        ops.quantize(model, "nvfp4", skip="nothing")
    assert len(names_of(model, FP8TrainingLinear)) == 7 * LAYERS
    ours, expected = (ops.quantize(each, "nvfp4", skip="down_proj") for each in (model, tiny("llama")))
    assert torch.equal(ours(IDS).logits, expected(IDS).logits)
