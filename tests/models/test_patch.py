import copy
import pickle

import pytest
import torch
from rewriting import Rewriting
from tiny_models import (
    FAMILIES,
    LAYERS,
    assert_as_accurate_as_stock,
    counted_ops,
    logits_and_gradients,
    relative_error,
    tiny,
    token_ids,
    transformers,
)

from torch_blockops import patch

_LLAMA = {"rms_norm": LAYERS + 1, "fused_add_rms_norm": LAYERS, "apply_rope_table": LAYERS, "swiglu": LAYERS}
COUNTS = dict.fromkeys(("llama", "mistral", "qwen2"), _LLAMA) | {
    "qwen3": {"rms_norm": LAYERS + 1, "fused_add_rms_norm": LAYERS, "qk_norm_rope": LAYERS, "swiglu": LAYERS},
    "gemma3": {"rms_norm": 3 * LAYERS + 1, "fused_add_rms_norm": LAYERS, "qk_norm_rope": LAYERS, "geglu": LAYERS},
}
IDS = token_ids("cpu")
each_family = pytest.mark.parametrize("family", FAMILIES)


def ops_of(model, ids=IDS):
    with counted_ops() as counts:
        model(ids)
    return counts


@each_family
def test_ops_and_accuracy(family, device):
    assert ops_of(patch(tiny(family, device=device)), token_ids(device)) == COUNTS[family]
    assert_as_accurate_as_stock(family, device, patch)


@each_family
@torch.no_grad()
def test_it_traces_to_one_graph(family):
    torch._dynamo.reset()
    compiled = torch.compile(patch(tiny(family)), backend=Rewriting(), fullgraph=True)
    assert relative_error(compiled(IDS).logits, tiny(family)(IDS).logits) < 1e-5


@each_family
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_a_left_padded_batch_generates_the_stock_tokens(family, cache, device):
    ids = token_ids(device)
    ids[0, :5] = 0
    options = {"attention_mask": ids > 0, "max_new_tokens": 8, "cache_implementation": cache, "disable_compile": True}
    stock = tiny(family, device=device)
    assert torch.equal(patch(copy.deepcopy(stock)).generate(ids, **options), stock.generate(ids, **options))


@each_family
def test_hidden_states_and_attentions_stay(family):
    options = {"output_hidden_states": True, "output_attentions": True}
    ours, stock = (convert(tiny(family, attn_implementation="eager"))(IDS, **options) for convert in (patch, copy.copy))
    assert len(stock.attentions) == LAYERS
    torch.testing.assert_close((ours.hidden_states, ours.attentions), (stock.hidden_states, stock.attentions))


def test_only_that_model_changes_and_only_once():
    model, other = tiny("llama"), tiny("llama")
    keys = list(model.state_dict())
    assert patch(model) is model
    classes = [type(module) for module in model.modules()]
    assert [type(module) for module in patch(model).modules()] == classes
    assert list(model.state_dict()) == keys
    assert (ops_of(model), ops_of(other), ops_of(tiny("llama"))) == (_LLAMA, {}, {})


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
@torch.no_grad()
def test_a_copy_is_patched_and_has_its_own_weights(duplicate):
    model = patch(tiny("qwen3"))
    expected, twin = model(IDS).logits, duplicate(model)
    for parameter in model.parameters():
        parameter.zero_()
    assert torch.equal(twin(IDS).logits, expected)
    assert ops_of(twin) == COUNTS["qwen3"]


def test_what_it_saves_is_a_stock_model(tmp_path):
    patch(tiny("gemma3")).save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert torch.equal(loaded(IDS).logits, tiny("gemma3")(IDS).logits)


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(reentrant, device):
    model, ids = patch(tiny("llama", device=device)).train(), token_ids(device)
    expected = logits_and_gradients(model, model, ids)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    with counted_ops() as counts:
        torch.testing.assert_close(logits_and_gradients(model, model, ids), expected)
    assert counts["swiglu"] == 2 * LAYERS


@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma3"])
def test_autocast(family, device):
    stock, ids = tiny(family, device=device), token_ids(device)
    with torch.autocast(device, torch.bfloat16):
        ours, theirs = (model(ids).logits for model in (patch(copy.deepcopy(stock)), stock))
    assert ours.dtype is theirs.dtype
    assert relative_error(ours, stock(ids).logits) <= 1.1 * relative_error(theirs, stock(ids).logits)


def test_a_wider_norm_weight_promotes_as_in_stock():
    x = torch.randn(3, 128, dtype=torch.bfloat16)
    assert [convert(tiny("llama")).model.norm(x).dtype for convert in (patch, copy.copy)] == [torch.float32] * 2


@pytest.mark.parametrize("name", ["post_attention_layernorm", "mlp.act_fn"])
def test_a_hook_still_acts(name):
    ours, stock = patch(tiny("llama")), tiny("llama")
    for model in (ours, stock):
        model.model.layers[0].get_submodule(name).register_forward_hook(lambda module, args, y: 2 * y)
    assert relative_error(ours(IDS).logits, stock(IDS).logits) < 1e-5


def test_another_activation_is_left():
    ours, stock = patch(tiny("llama", hidden_act="gelu")), tiny("llama", hidden_act="gelu")
    assert "swiglu" not in ops_of(ours)
    assert relative_error(ours(IDS).logits, stock(IDS).logits) < 1e-5


def test_a_layer_takes_positional_arguments():
    ours, stock = (convert(tiny("gemma3")).model.layers[0] for convert in (patch, copy.copy))
    x, angles = torch.randn(1, 4, 128), torch.randn(1, 4, 16).repeat(1, 1, 2)
    assert relative_error(ours(x, (angles.cos(), angles.sin())), stock(x, (angles.cos(), angles.sin()))) < 1e-5


def test_offloaded_weights():
    model = patch(pytest.importorskip("accelerate").cpu_offload(tiny("llama"), torch.device("cpu")))
    assert ops_of(model) == {"rms_norm": 2 * LAYERS + 1, "apply_rope_table": LAYERS, "swiglu": LAYERS}
    assert relative_error(model(IDS).logits, tiny("llama")(IDS).logits) < 1e-5


def test_what_it_does_not_know_is_refused():
    with pytest.raises(ValueError, match="Linear has no RMSNorm, gated activation or RoPE"):
        patch(torch.nn.Linear(2, 2))
    with pytest.raises(TypeError, match="model is a str"):
        patch("gpt2")
