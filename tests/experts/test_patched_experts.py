"""Stock experts with 16-bit weights, under `patch`."""

import copy
import pickle

import pytest
import torch
from stored_models import names_of
from tiny_families import tiny_family
from tiny_models import counted_ops, relative_error, token_ids

import torch_blockops as ops
from torch_blockops.nn import experts as experts_module
from torch_blockops.nn.experts import QuantizedExperts

pytestmark = pytest.mark.full


@pytest.fixture(autouse=True)
def on_the_cpu_too(monkeypatch):
    monkeypatch.setattr(experts_module, "has_kernels", lambda device: True)


def patched(family="qwen3_moe", device="cpu"):
    model = ops.patch(tiny_family(family).to(device, torch.bfloat16))
    return model, next(each for name, each in model.named_modules() if name.endswith(".experts"))


def routing(device="cpu"):
    weights, indices = torch.rand(9, 4, device=device).topk(2)
    return torch.randn(9, 128, dtype=torch.bfloat16, device=device), indices, weights


def takes_the_op(experts, inputs):
    with counted_ops() as counts:
        experts(*inputs)
    return bool(counts)


@pytest.mark.parametrize("family", ["qwen3_moe", "gemma4_text", "deepseek_v3"])
@torch.no_grad()
def test_against_the_stock_module_in_fp64(family, device):
    (_, experts), inputs = patched(family, device), routing(device)
    exact = copy.deepcopy(experts).cpu().double()
    exact.config._experts_implementation = "eager"
    assert takes_the_op(experts, inputs)
    x, indices, weights = (each.cpu() for each in inputs)
    assert relative_error(experts(*inputs).cpu(), exact(x.double(), indices, weights.double())) < 0.01


def test_what_stays_with_the_stock_code():
    (model, experts), inputs = patched(), routing()
    experts(*inputs).sum().backward()
    assert experts.down_proj.grad.any() and not takes_the_op(experts, inputs)
    assert takes_the_op(experts.requires_grad_(False), inputs)
    model.set_experts_implementation("eager")
    assert not takes_the_op(experts, inputs)
    with torch.no_grad():
        assert not takes_the_op(patched("gpt_oss")[1], inputs) and not takes_the_op(patched("nemotron_h")[1], inputs)


@torch.no_grad()
def test_pickled_and_compiled():
    (_, experts), inputs = patched(), routing()
    assert takes_the_op(pickle.loads(pickle.dumps(experts)), inputs)
    torch._dynamo.reset()
    assert torch.equal(torch.compile(experts, backend="aot_eager", fullgraph=True)(*inputs), experts(*inputs))


def test_a_patched_model_is_quantized_and_saved(tmp_path):
    model, ids = ops.quantize(patched()[0], "fp8"), token_ids("cpu")
    assert len(names_of(model, QuantizedExperts)) == 2
    model.save_pretrained(tmp_path)
    loaded = ops.load(tmp_path)
    # The cast to bf16 has rounded this model's frequencies.
    loaded.model.rotary_emb.bfloat16()
    assert torch.equal(ops.patch(loaded)(ids).logits, model(ids).logits)
