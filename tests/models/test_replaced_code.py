"""Code that a user has put in the place of `transformers`' own runs, whether that came before or after `patch`."""

import copy
import functools
import pickle

import pytest
import torch
from tiny_models import counted_ops, relative_error, tiny, token_ids, transformers

from torch_blockops import patch
from torch_blockops.models import fp8_inputs, patched

LLAMA = transformers.models.llama.modeling_llama
IDS = token_ids("cpu")


def halved(function):
    @functools.wraps(function)
    def replacement(*args, **kwargs):
        result = function(*args, **kwargs)
        return (result[0] / 2, *result[1:]) if isinstance(result, tuple) else result / 2

    return replacement


REPLACEMENTS = {
    "rotation": (LLAMA, "apply_rotary_pos_emb", halved),
    "another family's": (LLAMA, "rotate_half", lambda _: transformers.models.cohere.modeling_cohere.rotate_half),
    "attention function": (LLAMA, "eager_attention_forward", halved),
    "attention": (LLAMA.LlamaAttention, "forward", halved),
    "norm": (LLAMA.LlamaRMSNorm, "forward", halved),
    "mlp": (LLAMA.LlamaMLP, "forward", halved),
    "layer": (LLAMA.LlamaDecoderLayer, "forward", halved),
    "activation": (type(transformers.activations.ACT2FN["silu"]), "forward", halved),
}


@pytest.fixture
def first_use(monkeypatch):
    """Have the subclasses made anew, as in a process that has patched nothing yet."""
    monkeypatch.setattr(patched, "subclass", functools.cache(patched.subclass.__wrapped__))


@pytest.mark.parametrize("name", REPLACEMENTS)
@pytest.mark.parametrize("order", ["before", "after", "before unpickling"])
@torch.no_grad()
def test_a_replacement_is_kept(name, order, monkeypatch, request):
    ours, stock = (tiny("llama", attn_implementation="eager") for _ in range(2))
    original = stock(IDS).logits
    for module in ours.modules():
        # With `kernels` installed, a model that holds these cannot be unpickled once its rotation is replaced.
        if (name, order) == ("rotation", "before unpickling") and hasattr(module, "_kernel_funcs"):
            pytest.skip("the stock model could not be unpickled either")
    stored = None if order == "before" else pickle.dumps(patch(ours))
    request.getfixturevalue("first_use")
    owner, attribute, replace = REPLACEMENTS[name]
    monkeypatch.setattr(owner, attribute, replace(getattr(owner, attribute)))
    ours = pickle.loads(stored) if order == "before unpickling" else patch(ours)
    assert relative_error(stock(IDS).logits, original) > 1e-2
    assert relative_error(ours(IDS).logits, stock(IDS).logits) < 1e-5


@torch.no_grad()
def test_a_compiled_model_has_our_ops_until_the_replacement(monkeypatch):
    torch._dynamo.reset()
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph.code)
        return graph

    compiled = torch.compile(patch(tiny("llama")), backend=backend, fullgraph=True)
    compiled(IDS)
    assert all(name in graphs[0] for name in ("apply_rope_table", "fused_add_rms_norm", "swiglu"))
    rotate_half = LLAMA.rotate_half
    monkeypatch.setattr(LLAMA, "rotate_half", lambda x: -rotate_half(x))
    assert relative_error(compiled(IDS).logits, tiny("llama")(IDS).logits) < 1e-5


def test_our_ops_return_with_the_original(monkeypatch):
    model = patch(tiny("llama"))
    with monkeypatch.context() as scope, counted_ops() as meanwhile:
        scope.setattr(LLAMA, "apply_rotary_pos_emb", halved(LLAMA.apply_rotary_pos_emb))
        model(IDS)
    with counted_ops() as afterwards:
        model(IDS)
    assert afterwards - meanwhile == {"apply_rope_table": 2}


@torch.no_grad()
def test_a_class_bound_to_a_stock_name_is_not_taken_for_it(monkeypatch, first_use):
    ours, stock = tiny("llama"), tiny("llama")
    monkeypatch.setattr(LLAMA, "LlamaRMSNorm", torch.nn.LayerNorm)
    twin = pickle.loads(pickle.dumps(patch(ours).model.norm))
    assert isinstance(twin, type(stock.model.norm))
    assert relative_error(ours(IDS).logits, stock(IDS).logits) < 1e-5


@torch.no_grad()
def test_an_activation_is_not_known_by_its_name_alone():
    class SiLU(torch.nn.Module):
        def forward(self, x):
            return x.tanh()

    ours, stock = patch(tiny("llama")), tiny("llama")
    for model in (ours, stock):
        model.model.layers[0].mlp.act_fn = SiLU()
    assert relative_error(ours(IDS).logits, stock(IDS).logits) < 1e-5


def ramped(tables):
    """Their halves differ, which those of the stock tables never do."""
    return tuple(table * torch.linspace(0.1, 1, table.shape[-1]) for table in tables)


def with_ramp(forward):
    return lambda *args, **kwargs: ramped(forward(*args, **kwargs))


GEMMA, LOSSES = transformers.models.gemma3.modeling_gemma3, transformers.loss.loss_utils
HELPERS = {
    "Gemma's norm": (GEMMA.Gemma3RMSNorm, "_norm", halved),
    "tables": (GEMMA.Gemma3RotaryEmbedding, "forward", with_ramp),
    "transformers' cross entropy": (LOSSES, "fixed_cross_entropy", halved),
    "torch's cross entropy": (torch.nn.functional, "cross_entropy", halved),
}


def distance(a, b):
    a, b = (model(IDS, labels=IDS) for model in (a, b))
    return max(relative_error(a.logits, b.logits), relative_error(a.loss, b.loss))


@pytest.mark.parametrize("name", HELPERS)
@pytest.mark.parametrize("order", ["before", "after"])
def test_a_replaced_helper_is_kept(name, order, monkeypatch, first_use):
    ours = tiny("gemma3") if order == "before" else patch(tiny("gemma3"))
    owner, attribute, replace = HELPERS[name]
    monkeypatch.setattr(owner, attribute, replace(getattr(owner, attribute)))
    assert distance(patch(ours), tiny("gemma3")) < 1e-5


def test_a_loss_that_is_registered_later_is_kept(monkeypatch):
    ours = patch(tiny("llama"))
    monkeypatch.setitem(LOSSES.LOSS_MAPPING, "ForCausalLM", halved(LOSSES.ForCausalLMLoss))
    assert distance(ours, tiny("llama")) < 1e-5


def test_a_method_of_one_norm_is_kept():
    ours, stock = patch(tiny("gemma3")), tiny("gemma3")
    for model in (ours, stock):
        norm = model.model.layers[0].pre_feedforward_layernorm
        norm._norm = halved(norm._norm)
    assert distance(ours, stock) < 1e-5


class Ramped(LLAMA.LlamaRotaryEmbedding):
    forward = with_ramp(LLAMA.LlamaRotaryEmbedding.forward)


@pytest.mark.parametrize(
    "change",
    [
        pytest.param(lambda rotary: setattr(rotary, "__class__", Ramped), id="subclass"),
        pytest.param(lambda rotary: setattr(rotary, "forward", with_ramp(rotary.forward)), id="forward"),
        pytest.param(lambda rotary: rotary.register_forward_hook(lambda _, __, tables: ramped(tables)), id="hook"),
    ],
)
def test_tables_of_another_form_are_read_whole(change):
    ours, stock = tiny("llama"), tiny("llama")
    for model in (ours, stock):
        change(model.model.rotary_emb)
    assert distance(patch(ours), stock) < 1e-5


def test_accelerates_hook_on_the_tables_does_not_cost_our_rotation():
    hooks, model = pytest.importorskip("accelerate.hooks"), tiny("llama")
    hooks.add_hook_to_module(model.model.rotary_emb, hooks.AlignDevicesHook("cpu"))
    with counted_ops() as counts:
        patch(model)(IDS)
    assert counts["apply_rope_table"] == 2


@pytest.mark.parametrize("has_fp8_layers", [False, True])
def test_a_child_that_becomes_none_is_not_called(has_fp8_layers, monkeypatch):
    """A process with FP8 layers runs another form of the rewired `forward`."""

    class Mlp(LLAMA.LlamaMLP):
        def forward(self, x):
            y = self.act_fn(self.gate_proj(x)) * self.up_proj(x)
            return y if self.down_proj is None else self.down_proj(y)

    monkeypatch.setattr(fp8_inputs, "may_be_wanted", lambda: has_fp8_layers)
    stock, x = Mlp(tiny("llama").config), torch.randn(2, 128)
    for change in (lambda mlp: vars(mlp).update(down_proj=None), lambda mlp: setattr(mlp, "down_proj", None)):
        ours, changed = patch(copy.deepcopy(stock)), copy.deepcopy(stock)
        with counted_ops() as counts:
            torch.testing.assert_close(ours(x), stock(x))
            change(ours), change(changed)
            torch.testing.assert_close(ours(x), changed(x))
        assert counts["swiglu"] == 1


@pytest.mark.parametrize(
    "place, replace", [("model.rotary_emb", with_ramp), ("model.layers.0.post_attention_layernorm", halved)]
)
@torch.no_grad()
def test_a_forward_that_is_put_on_a_patched_class_is_kept(place, replace, monkeypatch):
    ours, stock = patch(tiny("llama")), tiny("llama")
    compiled = torch.compile(ours, backend="eager", fullgraph=True)
    compiled(IDS, use_cache=False)
    forward = replace(type(stock.get_submodule(place)).forward)
    monkeypatch.setattr(type(ours.get_submodule(place)), "forward", forward)
    results = [model(IDS, use_cache=False).logits for model in (ours, compiled)]
    monkeypatch.setattr(type(stock.get_submodule(place)), "forward", forward)
    assert max(relative_error(each, stock(IDS).logits) for each in results) < 1e-5
