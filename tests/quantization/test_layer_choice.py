import copy
import functools
import logging
import pickle
import warnings

import pytest
import torch
import torch.nn.functional as F
from stored_models import names_of
from tiny_families import tiny_family
from tiny_models import LAYERS, relative_error, tiny, token_ids, transformers
from torch.nn import Linear

import torch_blockops as ops
from torch_blockops.nn import FP8Linear, NVFP4Linear
from torch_blockops.quantization.formats import FORMATS, NVFP4
from torch_blockops.quantization.layer_choice import choose_layers

IDS = token_ids("cpu")


def left_in(model):
    """The last part of the name of each layer that stayed, but for the head."""
    return {name.rpartition(".")[2] for name in names_of(model, Linear)} - {"lm_head", "head"}


@pytest.mark.parametrize(
    ("family", "left"),
    [
        ("jamba", {"dt_proj"}),
        ("mamba", {"dt_proj", "x_proj", "out_proj"}),
        ("mamba2", {"out_proj"}),  # read only in training
        ("rwkv", {"output", "value"}),  # read by the model, through a loop over its blocks
        ("bloom", set()),  # read only under a setting that is off
        ("qwen2_moe", {"shared_expert_gate"}),
        ("qwen3_moe", set()),
        ("gemma4_text", {"proj"}),
        ("jetmoe", {"layer"}),  # a router that only its top-k gives away
    ],
)
def test_what_must_stay_stays_and_the_model_runs(family, left):
    model = ops.quantize(tiny_family(family), "nvfp4")
    # Jamba's router is a `Linear` in some releases.
    assert left_in(model) - {"router"} == left and not [
        each for each in names_of(model, NVFP4Linear) if "router" in each
    ]
    assert model.generate(IDS, max_new_tokens=2, min_new_tokens=2).shape == (2, 18)
    assert model.train()(IDS, use_cache=False).logits.isfinite().all()


def test_a_router_that_weighs_and_does_not_pick_stays():
    assert "modality_router" in left_in(ops.quantize(tiny_family("gemma3n_text"), "fp8"))


def with_mlp(forward):
    model = tiny("llama")
    for layer in model.model.layers:
        layer.mlp.__class__ = type("Changed", (type(layer.mlp),), {"forward": forward})
    return model


def product(layer, x):
    return F.linear(x, layer.weight)


def reads_through_a_function(self, x):
    return self.down_proj(product(self.up_proj, x))


def reads_while_decoding(self, x):
    return self.down_proj(product(self.up_proj, x) if x.shape[1] == 1 else self.up_proj(x))


def reads_on_a_gpu(self, x):
    return self.down_proj(F.linear(x, self.up_proj.weight) if x.is_cuda else self.up_proj(x))


def reads_a_dtype(self, x):
    return self.down_proj(self.up_proj(x.to(getattr(self.up_proj, "weight", x).dtype)))


@pytest.mark.parametrize("forward", [reads_through_a_function, reads_while_decoding, reads_on_a_gpu, reads_a_dtype])
def test_a_read_of_a_weight_is_found_in_any_code(forward):
    assert left_in(ops.quantize(with_mlp(forward), "fp8")) == {"up_proj"}


def decoded_product(layer, x):
    """With FP8 codes for a weight it raises nothing, and is wrong."""
    return F.linear(x, layer.weight.to(x.dtype))


@pytest.mark.parametrize(
    "change",
    [
        pytest.param(lambda mlp: setattr(mlp, "forward", lambda x: mlp.down_proj(x @ mlp.up_proj.weight.T)), id="own"),
        pytest.param(
            lambda mlp: setattr(mlp, "forward", functools.partial(reads_through_a_function, mlp)), id="partial"
        ),
        pytest.param(lambda mlp: mlp.register_forward_hook(lambda own, _, y: y * own.up_proj.weight[0, 0]), id="hook"),
    ],
)
def test_a_read_by_what_was_added_to_an_owner_is_found(change):
    model = tiny("llama")
    change(model.model.layers[0].mlp)
    assert names_of(ops.quantize(model, "nvfp4"), Linear) == ["model.layers.0.mlp.up_proj", "lm_head"]
    assert model(IDS).logits.isfinite().all()


def through_a_variable(self, x):
    layer = self.first
    return self.last(F.linear(x, layer.weight.to(x.dtype)))


def through_a_helper(self, x):
    return self.last(decoded_product(self.first, x))


def through_a_name(self, x):
    return self.last(decoded_product(getattr(self, "first"), x))  # noqa: B009


def through_a_loop(self, x):
    return self.last(sum(F.linear(x, layer.weight.to(x.dtype)) for layer in self.row))


def through_a_block(self, x):
    return self.last(sum(F.linear(x, block.inner.weight.to(x.dtype)) for block in self.blocks))


@pytest.mark.parametrize(
    ("forward", "left"),
    [
        (through_a_variable, "first"),
        (through_a_helper, "first"),
        (through_a_name, "first"),
        (through_a_loop, "row.0"),
        (through_a_block, "blocks.0.inner"),
    ],
)
def test_a_plain_module_keeps_what_it_reads_indirectly(forward, left):
    model, x = type("Plain", (torch.nn.Module,), {"forward": forward})(), torch.randn(4, 32)
    model.first, model.last, model.row = Linear(32, 32), Linear(32, 32), torch.nn.ModuleList([Linear(32, 32)])
    model.blocks = torch.nn.ModuleList([torch.nn.ModuleDict({"inner": Linear(32, 32)})])
    expected = model(x)
    assert names_of(ops.quantize(model, "fp8"), Linear) == [left] and relative_error(model(x), expected) < 0.1


@pytest.mark.parametrize("format", ["fp8", "nvfp4"])
def test_a_state_in_which_a_gate_is_quantized_still_loads(format):
    """Release 0.1.0 wrote such states."""
    model = ops.quantize(tiny_family("qwen2_moe"), format)
    earlier, name = copy.deepcopy(model), "model.layers.0.mlp.shared_expert_gate"
    earlier.set_submodule(name, FORMATS[format].layer.from_linear(Linear(128, 1, bias=False)))
    expected = earlier.get_submodule(name)._decoded_weight(torch.float32)
    twin = pickle.loads(pickle.dumps(model))
    torch.nn.Sequential(twin).load_state_dict(torch.nn.Sequential(earlier).state_dict())
    model.load_state_dict(earlier.state_dict())
    assert all(torch.equal(each.get_submodule(name).weight, expected) for each in (model, twin))


def test_a_model_that_would_not_run_is_refused():
    model = with_mlp(lambda self, x: x.to(next(self.up_proj.parameters()).dtype))
    with pytest.raises(ValueError, match="would not run with its layers quantized"):
        ops.quantize(model, "nvfp4")
    assert not names_of(model, NVFP4Linear)
    assert ops.quantize(model, "nvfp4", skip="up_proj")(IDS).logits.isfinite().all()


class Mixture(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = torch.nn.ModuleList(Linear(16, 16) for _ in range(4))
        self.choose, self.blend, self.shared = Linear(16, 4), Linear(16, 1), Linear(16, 16)
        self.stack = torch.nn.Sequential(Linear(16, 16), Linear(16, 16))

    def forward(self, x):
        return self.last(x)

    def last(self, x):
        return x @ self.stack[1].weight


def test_a_plain_module_keeps_its_router_and_what_its_code_reads():
    assert names_of(ops.quantize(Mixture(), "fp8"), Linear) == ["choose", "blend", "stack.1"]


@pytest.mark.parametrize("name", ["_keep_in_fp32_modules", "_keep_in_fp32_modules_strict"])
@pytest.mark.parametrize("pattern", ["o_proj", "layers.*.o_proj", "attn.o_proj.weight"])
def test_what_transformers_keeps_in_fp32_stays(name, pattern):
    model = tiny("llama")
    setattr(model.model, name, {pattern})
    assert left_in(ops.quantize(torch.nn.Sequential(model), "fp8")) == {"o_proj"}


def test_the_trial_touches_nothing(capfd):
    model, calls = tiny("llama", attention_dropout=0.5), []
    model.model.layers[0].register_forward_hook(lambda *_: calls.append(1))
    state, settings, generator = copy.deepcopy(model.state_dict()), model.config.to_dict(), torch.get_rng_state()
    assert len(choose_layers(model, NVFP4, []).layers) == 7 * LAYERS
    assert not calls and torch.equal(torch.get_rng_state(), generator) and capfd.readouterr() == ("", "")
    assert model.config.to_dict() == settings and model.config._attn_implementation == "sdpa" and not model.training
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)


@pytest.mark.parametrize("mode", [torch.inference_mode, functools.partial(torch.device, "meta")])
def test_the_trial_runs_at_any_size_and_in_any_mode(mode):
    # Its embeddings would take 4 TB.
    config = transformers.LlamaConfig(vocab_size=1 << 26, hidden_size=1 << 14, num_hidden_layers=1)
    with torch.device("meta"):
        model = transformers.LlamaModel(config)
    model.layers[0].mlp.__class__ = type(with_mlp(reads_through_a_function).model.layers[0].mlp)
    with mode():
        assert list(choose_layers(model, NVFP4, []).reasons) == ["layers.0.mlp.up_proj"]


def global_scales(module):
    return {
        name: each.weight_global_scale.item() for name, each in module.named_children() if type(each) is NVFP4Linear
    }


def test_joined_siblings_share_a_global_scale():
    scales = global_scales(ops.quantize(tiny_family("qwen3_5_text"), "nvfp4").model.layers[0].linear_attn)
    assert scales["in_proj_qkv"] == scales["in_proj_z"] != scales["in_proj_b"] == scales["in_proj_a"]


def test_so_do_siblings_of_any_name_that_take_one_input():
    scales = global_scales(ops.quantize(tiny_family("bert"), "nvfp4").bert.encoder.layer[0].attention.self)
    assert len(scales) == 3 and len(set(scales.values())) == 1


def test_it_says_what_share_it_quantized_and_warns_under_half(caplog):
    def share(model, part):
        sizes = {name: each.nbytes for name, each in model.named_parameters()}
        return f"{sum(size for name, size in sizes.items() if part in name) / sum(sizes.values()):.1%}"

    model = tiny("llama")
    attention, both = share(model, "self_attn"), share(model, "_proj")
    with pytest.warns(UserWarning, match=f"only {attention} of the weights' bytes"):
        ops.quantize(model, "fp8", skip="mlp")
    with caplog.at_level(logging.INFO, "torch_blockops.quantization"), warnings.catch_warnings():
        warnings.simplefilter("error")
        ops.quantize(model, "fp8")
    assert f"held {both} of the weights' bytes" in caplog.text


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda layer: layer.register_full_backward_hook(print), "hooks"),
        (lambda layer: layer.register_full_backward_pre_hook(print), "hooks"),
        (lambda layer: layer.register_state_dict_pre_hook(print), "hooks"),
        (lambda layer: layer.register_load_state_dict_post_hook(print), "hooks"),
        (lambda layer: setattr(layer, "forward", lambda x: 2 * Linear.forward(layer, x)), "a forward of its own"),
        (lambda layer: layer.register_buffer("mask", torch.ones(1)), "the added mask"),
        (lambda layer: layer.add_module("extra", torch.nn.ReLU()), "the added extra"),
    ],
)
def test_a_change_that_would_be_lost_is_refused(change, message):
    model = tiny("llama")
    change(model.model.layers[1].mlp.up_proj)
    with pytest.raises(ValueError, match=rf"layers\.1\.mlp\.up_proj has {message}"):
        ops.quantize(model, "fp8")
    assert not names_of(model, FP8Linear)


def test_a_replaced_forward_of_every_linear_layer_is_refused(monkeypatch):
    monkeypatch.setattr(Linear, "forward", lambda self, x: 2 * F.linear(x, self.weight))
    with pytest.raises(ValueError, match="forward has been replaced"):
        ops.quantize(tiny("llama"), "fp8")


def test_weights_that_another_library_has_quantized_are_refused():
    torchao, model = pytest.importorskip("torchao.quantization"), tiny("llama")
    torchao.quantize_(model, torchao.Int8WeightOnlyConfig())
    with pytest.raises(TypeError, match=r"q_proj\.weight is a \w+, but must hold plain floats"):
        ops.quantize(model, "fp8")


def test_an_attribute_and_accelerates_placement_are_kept():
    hooks, model = pytest.importorskip("accelerate.hooks"), tiny("llama")
    mlp = model.model.layers[0].mlp
    mlp.up_proj.label = mlp.up_proj._label = "mine"
    hooks.add_hook_to_module(mlp.up_proj, hook := hooks.AlignDevicesHook("cpu"))
    hooks.remove_hook_from_module(hooks.add_hook_to_module(mlp.down_proj, hooks.AlignDevicesHook("cpu")))
    ops.quantize(model, "nvfp4")
    assert mlp.up_proj.label == mlp.up_proj._label == "mine" and mlp.up_proj._hf_hook is hook
    assert torch.equal(model(IDS).logits, ops.quantize(tiny("llama"), "nvfp4")(IDS).logits)
