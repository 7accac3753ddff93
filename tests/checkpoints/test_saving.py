import copy
import json
import warnings

import pytest
import torch
from stored_models import (
    decoded_parameters,
    edited_json,
    edited_tensors,
    multimodal_gemma,
    names_of,
    save_tiny,
    stock,
    tensors_in,
    with_parameters,
)
from tiny_families import tiny_family
from tiny_models import relative_error, tiny, token_ids

import torch_blockops as ops
from torch_blockops.nn import FP8Linear, NVFP4Linear

IDS = token_ids("cpu")


def settings_in(folder):
    return json.loads((folder / "config.json").read_text()).get("quantization_config")


def by_hand(model):
    mlp = model.model.layers[0].mlp
    mlp.down_proj = FP8Linear.from_linear(mlp.down_proj)


def with_a_layer_put_back(model):
    linear = model.model.layers[0].mlp.down_proj
    ops.quantize(model, "fp8").model.layers[0].mlp.down_proj = linear


@pytest.mark.parametrize(
    "change",
    [
        pytest.param(lambda model: ops.quantize(model.model, "fp8"), id="the base model"),
        pytest.param(lambda model: ops.quantize(model.model.layers[1], "fp8"), id="a block"),
        pytest.param(lambda model: ops.quantize(torch.nn.ModuleDict({"inner": model}), "fp8"), id="a wrapper"),
        pytest.param(lambda model: ops.quantize(torch.compile(model, backend="eager"), "fp8"), id="compiled"),
        by_hand,
        with_a_layer_put_back,
    ],
)
def test_the_file_describes_the_layers_however_they_came(change, tmp_path):
    change(model := tiny("llama"))
    model.save_pretrained(tmp_path)
    settings = settings_in(tmp_path)
    assert settings["quant_method"] == "fp8" and settings["modules_to_not_convert"] == names_of(model, torch.nn.Linear)
    assert torch.equal(ops.load(tmp_path)(IDS).logits, model(IDS).logits)


def test_a_part_is_saved_under_its_own_names(tmp_path):
    model = ops.quantize(tiny("llama"), "nvfp4", skip="layers.0.mlp.down_proj")
    before = model.config.quantization_config
    model.model.save_pretrained(tmp_path)
    assert settings_in(tmp_path)["ignore"] == ["layers.0.mlp.down_proj"] and model.config.quantization_config == before
    assert torch.equal(ops.load(tmp_path)(IDS).last_hidden_state, model.model(IDS).last_hidden_state)


def test_a_model_that_shares_the_configuration_is_saved_as_stock(tmp_path):
    model = tiny("llama")
    other = type(model)(model.config)
    ops.quantize(model.model.layers[0], "nvfp4")
    model.save_pretrained(tmp_path / "ours")
    other.save_pretrained(tmp_path / "stock")
    assert settings_in(tmp_path / "ours") and "quantization_config" not in (tmp_path / "stock/config.json").read_text()


def test_formats_may_be_mixed(tmp_path):
    pytest.importorskip("compressed_tensors")
    model = original = stock(save_tiny(tmp_path / "stock", dtype=torch.bfloat16))
    model = ops.quantize(ops.quantize(copy.deepcopy(model), "fp8", skip="mlp"), "mxfp4", skip="layers.0")
    ops.quantize(model, "nvfp4").save_pretrained(tmp_path / "mixed")
    assert settings_in(tmp_path / "mixed")["format"] == "mixed-precision"
    assert torch.equal(ops.load(tmp_path / "mixed")(IDS).logits, model(IDS).logits)
    expected = with_parameters(original, decoded_parameters(model, original))(IDS).logits
    assert relative_error(stock(tmp_path / "mixed")(IDS).logits, expected) < 0.02


@pytest.mark.parametrize(("format", "key"), [("nvfp4", "ignore"), ("fp8", "modules_to_not_convert")])
def test_what_is_left_is_listed_by_its_name_in_the_files_too(format, key, tmp_path):
    model = ops.quantize(multimodal_gemma(), format, skip="down_proj")
    model.save_pretrained(tmp_path)
    plain = {name for name, each in tensors_in(tmp_path).items() if each.ndim == 2 and each.itemsize == 4}
    layers = {name.removesuffix(".weight") for name in plain if name.endswith(("_proj.weight", "fc1.weight"))}
    assert layers and layers | set(names_of(model, torch.nn.Linear)) <= set(settings_in(tmp_path)[key])


@pytest.mark.parametrize("family", ["mixtral", "llama4_text"])
@pytest.mark.parametrize(("format", "skip"), [("nvfp4", ["experts"]), ("mxfp4", [])])
@pytest.mark.filterwarnings("error:.*from_pretrained")
def test_stock_transformers_reads_our_mixtures_in_bf16(family, format, skip, tmp_path):
    pytest.importorskip("compressed_tensors")
    tiny_family(family).bfloat16().save_pretrained(tmp_path / "stock")
    model = ops.quantize(stock(tmp_path / "stock"), format, skip=skip)
    model.save_pretrained(tmp_path / "ours")
    # Rounding may send a token to another expert, so the typical token is compared.
    errors = map(relative_error, *(each(IDS).logits.flatten(0, 1) for each in (stock(tmp_path / "ours"), model)))
    assert torch.tensor(list(errors)).median() < 0.02


def test_llama_4_opens_with_its_experts_stacked_but_not_with_one_missing(tmp_path):
    model = ops.quantize(tiny_family("llama4_text"), "nvfp4", skip="experts")
    model.save_pretrained(tmp_path)
    with edited_tensors(tmp_path) as tensors:
        del tensors["model.layers.0.feed_forward.experts.1.up_proj.weight"]
    with pytest.raises(ValueError, match=r"experts\.1\.up_proj\.weight"):
        ops.load(tmp_path)
    with edited_tensors(tmp_path) as tensors:
        tensors.clear()
        tensors |= model.state_dict()
    assert torch.equal(ops.load(tmp_path)(IDS).logits, model(IDS).logits)


def test_fp8_siblings_that_servers_would_misplace_are_named(tmp_path):
    with pytest.warns(UserWarning, match=r"misplace the scales.*layers\.0\.self_attn\.k_proj") as caught:
        ops.quantize(tiny("llama"), "fp8").save_pretrained(tmp_path)
    assert "gate_proj" not in str(caught[0].message)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        ops.quantize(tiny("llama", num_key_value_heads=4), "fp8").save_pretrained(tmp_path)


def test_so_are_those_that_a_family_holds_joined(tmp_path):
    with pytest.warns(UserWarning, match=r"misplace the scales.*\.0\.self_attn\.qkv_proj.*\.0\.mlp\.gate_up_proj"):
        ops.quantize(tiny("phi3", intermediate_size=64), "fp8").save_pretrained(tmp_path)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        ops.quantize(tiny("phi3", num_key_value_heads=4), "fp8").save_pretrained(tmp_path)


def test_nvfp4_siblings_with_different_global_scales_are_named(tmp_path):
    model = ops.quantize(ops.quantize(tiny("llama"), "nvfp4", skip="layers.1.mlp.up_proj"), "nvfp4")
    with pytest.warns(UserWarning, match=r"global scales: model.layers.1.mlp.gate_proj, model.layers.1.mlp.up_proj;"):
        model.save_pretrained(tmp_path)


def test_layers_that_transformers_would_initialize_are_named(tmp_path):
    with pytest.warns(UserWarning, match=r"from_pretrained raises.*attn\.c_proj") as caught:
        ops.quantize(tiny_family("gpt_bigcode"), "nvfp4").save_pretrained(tmp_path)
    assert "c_attn" not in str(caught[0].message)


def test_settings_are_kept_while_they_are_true(tmp_path):
    ops.quantize(tiny("llama"), "fp8", skip="mlp").save_pretrained(tmp_path)
    with edited_tensors(tmp_path) as tensors:
        tensors |= {key: each.log2().ceil().exp2() for key, each in tensors.items() if key.endswith("scale_inv")}
    with edited_json(tmp_path / "config.json") as config:
        added = {"scale_fmt": "ue8m0", "fmt": "e4m3", "activation_scheme": "static", "ignored_layers": ["stale"]}
        config["quantization_config"] |= added
    model = ops.load(tmp_path)
    model.save_pretrained(tmp_path / "again")
    kept = settings_in(tmp_path / "again")
    assert [kept.get(key) for key in added] == ["ue8m0", "e4m3", "dynamic", None]
    ops.quantize(model.model.layers[0], "fp8")
    with pytest.warns(UserWarning, match=r"not powers of two: model\.layers\.0\.mlp"):
        model.save_pretrained(tmp_path / "part")
    ops.quantize(model, "fp8").save_pretrained(tmp_path / "more")
    assert "scale_fmt" not in settings_in(tmp_path / "more")


@pytest.mark.parametrize("format", ["fp8", "nvfp4"])
def test_a_save_that_an_earlier_one_hides_is_refused(format, tmp_path):
    model = ops.quantize(stock(save_tiny(tmp_path)), format)
    with pytest.warns(UserWarning, match="model.safetensors is from an earlier save"):
        model.save_pretrained(tmp_path, max_shard_size="100KB")
    with pytest.raises(ValueError, match=r"model\.safetensors holds no quantized layer"):
        ops.load(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    assert torch.equal(ops.load(tmp_path)(IDS).logits, model(IDS).logits)


def test_a_single_file_is_read_before_a_stale_index_but_not_against_the_configuration(tmp_path):
    save_tiny(tmp_path, shard_size="100KB")
    ops.quantize(tiny("llama"), "nvfp4").save_pretrained(tmp_path)
    assert (tmp_path / "model.safetensors.index.json").exists() and names_of(ops.load(tmp_path), NVFP4Linear)
    save_tiny(tmp_path, shard_size="100KB")
    with pytest.raises(ValueError, match=r"config\.json has no quantization_config"):
        ops.load(tmp_path)


@pytest.mark.parametrize("format", ["fp8", "nvfp4"])
def test_a_plain_model_with_a_quantized_ones_configuration_is_saved_as_stock(format, tmp_path):
    quantized = ops.quantize(tiny("llama"), format)
    model = type(quantized)(quantized.config).eval()
    model.save_pretrained(tmp_path)
    assert settings_in(tmp_path) is None and quantized.config.quantization_config
    assert torch.equal(stock(tmp_path)(IDS).logits, model(IDS).logits)


@pytest.mark.parametrize("format", ["fp8", "nvfp4"])
def test_a_given_state_must_hold_the_layers_codes(format, tmp_path):
    model = ops.quantize(tiny("llama"), format)
    for state in (tiny("llama").state_dict(), {key: each.half() for key, each in model.state_dict().items()}):
        with pytest.raises(ValueError, match=r"state_dict has .*q_proj\.weight\w* in torch\.float"):
            model.save_pretrained(tmp_path / "out", state_dict=state)
    assert not (tmp_path / "out").exists()
    model.save_pretrained(tmp_path / "out", state_dict=model.state_dict())
    assert torch.equal(ops.load(tmp_path / "out")(IDS).logits, model(IDS).logits)


def test_another_librarys_codes_beside_ours_are_refused(tmp_path):
    model = ops.quantize(tiny("llama"), "nvfp4", skip="layers.0.mlp.up_proj")
    model.model.layers[0].mlp.up_proj.weight = torch.nn.Parameter(torch.zeros(256, 128, dtype=torch.int8), False)
    with pytest.raises(ValueError, match="another library has quantized"):
        model.save_pretrained(tmp_path)


def test_an_offloaded_model_is_saved(tmp_path):
    model = ops.quantize(tiny("llama"), "nvfp4")
    expected = model(IDS).logits
    places = dict.fromkeys(("model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"), "cpu")
    places["model.layers"] = "disk"
    pytest.importorskip("accelerate").dispatch_model(model, places, offload_dir=tmp_path / "disk", offload_buffers=True)
    model.save_pretrained(tmp_path / "out")
    assert torch.equal(ops.load(tmp_path / "out")(IDS).logits, expected)


@pytest.mark.parametrize("layer_class", [FP8Linear, NVFP4Linear])
def test_a_stored_layer_whose_weight_is_read_is_decoded(layer_class, tmp_path):
    """Release 0.1.0 and other programs write such files."""
    model = tiny_family("mamba")
    mixer = model.backbone.layers[0].mixer
    mixer.in_proj, mixer.dt_proj, linear = *map(layer_class.from_linear, (mixer.in_proj, mixer.dt_proj)), mixer.dt_proj
    model.save_pretrained(tmp_path)
    linear.weight.data, mixer.dt_proj = mixer.dt_proj._decoded_weight(torch.float32), linear
    with pytest.warns(UserWarning, match=r"were decoded.*: backbone\.layers\.0\.mixer\.dt_proj$"):
        loaded = ops.load(tmp_path)
    assert names_of(loaded, layer_class) == ["backbone.layers.0.mixer.in_proj"]
    assert relative_error(loaded(IDS).logits, model(IDS).logits) < 1e-5


def test_a_layer_whose_weight_is_read_only_in_training_is_loaded_as_stored(tmp_path):
    mixer = (model := tiny_family("mamba2")).backbone.layers[0].mixer
    mixer.out_proj = NVFP4Linear.from_linear(mixer.out_proj)
    model.save_pretrained(tmp_path)
    assert names_of(ops.load(tmp_path), NVFP4Linear) == ["backbone.layers.0.mixer.out_proj"]
