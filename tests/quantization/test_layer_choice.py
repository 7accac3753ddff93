import copy
import functools
import logging
import warnings

import pytest
import torch
import torch.nn.functional as F
from stored_models import names_of
from tiny_families import tiny_family
from tiny_models import LAYERS, tiny, token_ids, transformers
from torch.nn import Linear

import torch_blockops as ops
from torch_blockops.nn import FP8Linear, NVFP4Linear
from torch_blockops.quantization.formats import NVFP4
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


def test_an_attribute_and_accelerates_placement_are_kept():
    hooks, model = pytest.importorskip("accelerate.hooks"), tiny("llama")
    mlp = model.model.layers[0].mlp
    mlp.up_proj.label = "mine"
    hooks.add_hook_to_module(mlp.up_proj, hook := hooks.AlignDevicesHook("cpu"))
    hooks.remove_hook_from_module(hooks.add_hook_to_module(mlp.down_proj, hooks.AlignDevicesHook("cpu")))
    ops.quantize(model, "nvfp4")
    assert mlp.up_proj.label == "mine" and mlp.up_proj._hf_hook is hook
    assert torch.equal(model(IDS).logits, ops.quantize(tiny("llama"), "nvfp4")(IDS).logits)
