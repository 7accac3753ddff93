"""Which quantized layers a step fuses."""

import copy

import pytest
import torch
from looping import assert_same_tokens, fast, loop_everywhere, peaked, prompt  # noqa: F401
from tiny_models import LAYERS, counted_ops
from unrounded import choose_as_on_a_gpu

from torch_blockops import patch, quantize
from torch_blockops.generation import step
from torch_blockops.nn import FP8Linear
from torch_blockops.nn.channel_fp8_linear import ChannelFP8Linear
from torch_blockops.nn.fp8_linear import FEW_ROWS

pytestmark = pytest.mark.full


def by_channel(linear):
    layer, weight = ChannelFP8Linear._like(linear), linear.weight.detach()
    layer.weight_scale_inv = weight.abs().amax(1, keepdim=True) / 440
    layer.weight = (weight / layer.weight_scale_inv).to(torch.float8_e4m3fn)
    return layer


def quantized(model, format):
    if format != "fp8 by channel":
        return quantize(model, format)
    for name, module in list(model.model.named_modules()):
        if isinstance(module, torch.nn.Linear):
            model.model.set_submodule(name, by_channel(module))
    return model


@pytest.fixture
def steps(monkeypatch):
    launch, counted = step.Step._launch, []

    def counting(self):
        with counted_ops() as counts:
            launch(self)
        counted.append(counts)

    monkeypatch.setattr(step.Step, "_launch", counting)
    return counted


# Phi-3 has one layer for gate and up. With 192 outputs each, they share a block's scale.
@pytest.mark.parametrize("family, size", [("qwen2", 256), ("phi3", 256), ("phi3", 192)])
@pytest.mark.parametrize("format", ["mxfp4", "fp8", "fp8 by channel"])
def test_a_layer_is_four_products(format, family, size, steps, monkeypatch):
    choose_as_on_a_gpu(monkeypatch, multiplies_fp8=False)
    stock = quantized(peaked(family, intermediate_size=size), format)
    assert_same_tokens(patch(copy.deepcopy(stock)), stock, **prompt("cpu", 2), max_new_tokens=8)
    expected = {"fused_linear": 4 * LAYERS + 1, "decode_attention": LAYERS, "sample_tokens": 1}
    assert steps[-1] == expected | ({"swiglu": LAYERS} if (format, size) == ("fp8", 192) else {})


def test_layers_that_round_their_input_are_not_fused(steps, monkeypatch):
    choose_as_on_a_gpu(monkeypatch)
    model = patch(quantize(peaked(dtype=torch.bfloat16), "fp8"))

    def rounded_products(batch):
        fast(model, input_ids=torch.ones(batch, 3, dtype=torch.long), max_new_tokens=2)
        return steps[-1].get("fp8_linear", 0)

    assert [rounded_products(batch) for batch in (FEW_ROWS + 1, FEW_ROWS)] == [7 * LAYERS, 0]
    for module in model.modules():
        if isinstance(module, FP8Linear):
            module.activations = "fp8"
    assert rounded_products(FEW_ROWS) == 7 * LAYERS


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["mxfp4", "fp8"])
def test_a_graph_of_16_bit_steps_follows_the_models_forward(format):
    model = patch(quantize(peaked("llama", "cuda", torch.bfloat16), format))
    ids = fast(model, **prompt("cuda", length=4), max_new_tokens=24)
    logits = model(ids[:, :-1]).logits[:, -24:].float()
    regret = logits.amax(-1, keepdim=True) - logits.gather(-1, ids[:, -24:, None])
    assert (regret <= 0.2 * logits.std()).all()
