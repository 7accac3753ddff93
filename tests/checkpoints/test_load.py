import json
import shutil
from pathlib import Path

import pytest
import torch
from stored_models import (
    UP,
    decoded_layer,
    decoded_nvfp4,
    edited_json,
    edited_tensors,
    multimodal_gemma,
    names_of,
    safetensors,
    save_tiny,
    stock,
    with_weights,
)
from tiny_families import tiny_family
from tiny_models import LAYERS, relative_error, tiny, token_ids, transformers
from torch.utils._python_dispatch import TorchDispatchMode

import torch_blockops as ops
from torch_blockops.nn import FP8Linear, NVFP4Linear

IDS = token_ids("cpu")
LAYER_CLASSES = {"nvfp4": NVFP4Linear, "fp8": FP8Linear}
RELEASED = Path(__file__).parents[1] / "released"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folders = {format: tmp_path_factory.mktemp(format) for format in LAYER_CLASSES}
    for format, folder in folders.items():
        ops.quantize(tiny("llama"), format).save_pretrained(folder)
    return folders


@pytest.mark.parametrize("format", LAYER_CLASSES)
@pytest.mark.parametrize(
    ("family", "dtype", "tied"),
    [("llama", torch.float32, True), ("qwen2", torch.float16, False), ("gemma3", torch.bfloat16, True)],
)
def test_a_saved_model_comes_back_to_the_bit(format, family, dtype, tied, device, tmp_path):
    source = save_tiny(tmp_path / "stock", family, dtype, tie_word_embeddings=tied)
    model, ids = ops.quantize(stock(source).to(device), format, skip="layers.0.mlp"), token_ids(device)
    model.generation_config.max_new_tokens = 3
    model.save_pretrained(tmp_path / "once", max_shard_size="20KB")
    loaded = ops.load(tmp_path / "once", device=device)
    assert names_of(loaded, LAYER_CLASSES[format]) == names_of(model, LAYER_CLASSES[format])
    assert (loaded.lm_head.weight is loaded.model.embed_tokens.weight) == tied
    assert not any(module.training for module in loaded.modules())
    assert not any(parameter.requires_grad for parameter in loaded.parameters())
    assert torch.equal(loaded(ids).logits, model(ids).logits)
    assert loaded.generate(ids).shape == (2, 19)
    loaded.save_pretrained(tmp_path / "twice")
    assert torch.equal(ops.load(str(tmp_path / "twice"), device=device)(ids).logits, model(ids).logits)


@pytest.mark.parametrize("format", LAYER_CLASSES)
def test_a_released_checkpoint_still_opens(format):
    """These files and their logits stand for what users hold, and must never be made again."""
    expected = safetensors.load_file(RELEASED / f"{format}-logits.safetensors")
    model = ops.load(RELEASED / format, dtype=torch.float32)
    assert len(names_of(model, LAYER_CLASSES[format])) == 6
    assert relative_error(model(expected["ids"]).logits, expected["logits"]) < 1e-5


@pytest.mark.parametrize("format", LAYER_CLASSES)
def test_no_quantized_weight_is_ever_held_as_floats(format, saved, device):
    sizes = []

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor) and not result.is_meta and result.dtype.itemsize > 1:
                sizes.append(result.untyped_storage().nbytes() // result.itemsize)
            return result

    with pytest.MonkeyPatch.context() as patch, Watching():
        patch.setenv("HF_DEACTIVATE_ASYNC_LOAD", "1")  # a mode does not see other threads
        model = ops.load(saved[format], device=device, dtype=torch.bfloat16)
    assert model.dtype is torch.bfloat16 and model.model.rotary_emb.inv_freq.dtype is torch.float32
    assert max(sizes) == model.lm_head.weight.numel() < 128 * 128


@pytest.mark.parametrize("kept", [["model.embed_tokens"], ["lm_head"], ["model.embed_tokens", "lm_head"]])
def test_tied_embeddings_may_be_stored_under_either_name(kept, tmp_path):
    model = ops.quantize(tiny("llama", tie_word_embeddings=True), "nvfp4")
    model.save_pretrained(tmp_path)
    with edited_tensors(tmp_path) as tensors:
        embeddings = tensors.pop("model.embed_tokens.weight")
    files = dict.fromkeys(tensors, (tmp_path / "model.safetensors").rename(tmp_path / "rest.safetensors").name)
    for name in kept:
        safetensors.save_file({f"{name}.weight": embeddings}, tmp_path / f"{name}.safetensors")
        files[f"{name}.weight"] = f"{name}.safetensors"
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    loaded = ops.load(tmp_path)
    assert loaded.lm_head.weight is loaded.model.embed_tokens.weight
    assert torch.equal(loaded(IDS).logits, model(IDS).logits)


@pytest.mark.parametrize(
    "make",
    [
        multimodal_gemma,
        pytest.param(lambda: tiny("mixtral", num_local_experts=2), id="experts"),
        pytest.param(lambda: transformers.LlamaForSequenceClassification(tiny("llama").config).eval(), id="classifier"),
    ],
)
def test_models_whose_files_have_other_names_or_heads(make, tmp_path):
    model = ops.quantize(make(), "nvfp4")
    model.save_pretrained(tmp_path)
    loaded = ops.load(tmp_path)
    assert type(loaded) is type(model)
    assert torch.equal(loaded(IDS).logits, model(IDS).logits)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e8m0fnu])
def test_fp8_with_partial_blocks_and_narrow_scales(dtype, device, tmp_path):
    model, ids = ops.quantize(tiny("llama", device=device, hidden_size=192), "fp8"), token_ids(device)
    with pytest.warns(UserWarning, match=r"torch_blockops\.load"):
        model.save_pretrained(tmp_path)
    with edited_tensors(tmp_path) as tensors:
        for key in [key for key in tensors if key.endswith("scale_inv")]:
            tensors[key] = tensors[key].to(dtype)
            model.get_buffer(key).copy_(tensors[key].float())
    assert torch.equal(ops.load(tmp_path, device=device)(ids).logits, model(ids).logits)


def test_stock_transformers_reads_our_nvfp4(tmp_path):
    pytest.importorskip("compressed_tensors")
    model = ops.quantize(stock(save_tiny(tmp_path / "stock", "qwen2", torch.bfloat16)), "nvfp4", skip="layers.0.mlp")
    model.save_pretrained(tmp_path / "ours")
    theirs = stock(tmp_path / "ours")
    assert_same_model(model, theirs)


def assert_same_model(ours, theirs):
    """compressed-tensors decodes, on the first call, to bf16."""
    logits = theirs(IDS).logits
    names = names_of(ours, NVFP4Linear)
    assert len(names) == 7 * LAYERS - 3
    weights = {name: decoded_layer(ours.get_submodule(name)) for name in names}
    for name, weight in weights.items():
        torch.testing.assert_close(theirs.get_submodule(name).weight.double(), weight, rtol=2**-8, atol=0)
    # Two bf16 runs of a tiny model differ by 1%, and quantizing it changes its logits by over 20%.
    assert relative_error(ours(IDS).logits, logits) < 0.02


@pytest.mark.parametrize("preset", ["NVFP4A16", "NVFP4"])
def test_we_read_what_compressed_tensors_writes(preset, tmp_path):
    library = pytest.importorskip("compressed_tensors")
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    def write(folder, preset):
        model = tiny("qwen2", torch.bfloat16).requires_grad_(False)
        config = QuantizationConfig(config_groups={preset: ["Linear"]}, ignore=["lm_head", r"re:.*layers\.0\.mlp"])
        apply_quantization_config(model, config)
        for layer in [module for module in model.modules() if hasattr(module, "weight_global_scale")]:
            layer.weight_global_scale.copy_(generate_gparam(*layer.weight.aminmax()))
            extremes = layer.weight.unflatten(-1, (-1, 16)).aminmax(dim=-1)
            scales, _ = calculate_qparams(*extremes, layer.quantization_scheme.weights, layer.weight_global_scale)
            layer.weight_scale.copy_(scales)
            if hasattr(layer, "input_global_scale"):
                layer.input_global_scale.fill_(100.0)
        compressor = library.ModelCompressor.from_pretrained_model(model)
        compressor.compress_model(model)
        model.save_pretrained(folder)
        compressor.update_config(folder)
        return folder

    # We leave activations alone, so both presets must give the logits of the one that does too.
    assert_same_model(ops.load(write(tmp_path / "read", preset)), stock(write(tmp_path / "expected", "NVFP4A16")))


@pytest.mark.parametrize("described_in", ["config.json", "hf_quant_config.json"])
def test_we_read_modelopts_layout(described_in, device, tmp_path):
    model, weights = tiny("qwen2"), {}
    model.save_pretrained(tmp_path)
    with edited_tensors(tmp_path) as tensors:
        for name in [name for name in names_of(model, torch.nn.Linear) if "layers.1" in name]:
            rows, width = tensors[f"{name}.weight"].shape
            parts = {
                "weight": torch.randint(256, (rows, width // 2), dtype=torch.uint8),
                "weight_scale": torch.randint(0x60, 0x7F, (rows, width // 16)).byte().view(torch.float8_e4m3fn),
                "weight_scale_2": (1 + torch.rand(())) * 5e-5,
            }
            weights[name] = decoded_nvfp4(*parts.values())
            tensors |= {f"{name}.{suffix}": part for suffix, part in (parts | {"input_scale": torch.rand(())}).items()}
        tensors |= {f"model.layers.{i}.self_attn.{x}_proj.{x}_scale": torch.ones(()) for i in (0, 1) for x in "kv"}
    left = ["lm_head", "model.layers.0*"]
    if described_in == "config.json":
        with edited_json(tmp_path / described_in) as config:
            config["quantization_config"] = {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": left}
    else:
        settings = {"quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8", "group_size": 16, "exclude_modules": left}
        (tmp_path / described_in).write_text(json.dumps({"producer": {"name": "modelopt"}, "quantization": settings}))
    loaded, ids = ops.load(tmp_path, device=device), token_ids(device)
    assert names_of(loaded, NVFP4Linear) == list(weights)
    assert relative_error(loaded(ids).logits.cpu(), with_weights(model, weights)(IDS).logits) < 1e-5
    loaded.save_pretrained(tmp_path / "ours")
    assert torch.equal(ops.load(tmp_path / "ours", device=device)(ids).logits, loaded(ids).logits)


def filled(value):
    return lambda tensor: torch.full(tensor.shape, value).to(tensor.dtype)


@pytest.mark.parametrize(
    ("format", "key", "change", "message"),
    [
        ("nvfp4", f"{UP}.weight_scale", None, "has no tensor"),
        ("nvfp4", f"{UP}.weight_global_scale", None, "has no tensor"),
        ("nvfp4", f"{UP}.weight_packed", None, "has no tensor"),
        ("fp8", f"{UP}.weight_scale_inv", None, "has no tensor"),
        ("fp8", "model.norm.weight", None, "has no tensor"),
        ("nvfp4", f"{UP}.weight_scale", filled(torch.nan), "holds NaN"),
        ("fp8", f"{UP}.weight", filled(torch.nan), "holds NaN"),
        ("fp8", "model.norm.weight", filled(torch.nan), "holds NaN"),
        ("fp8", f"{UP}.weight_scale_inv", filled(torch.inf), "holds infinity"),
        ("nvfp4", f"{UP}.weight_global_scale", filled(0.0), "must be a positive"),
        ("nvfp4", f"{UP}.weight_scale", lambda t: t[:, :4].clone(), r"shape \[256, 4\], but must have \[256, 8\]"),
        ("nvfp4", "model.norm.weight", lambda t: t[:4].clone(), r"shape \[4\], but must have \[128\]"),
        ("fp8", f"{UP}.weight", torch.Tensor.bfloat16, "has dtype torch.bfloat16"),
        ("nvfp4", f"{UP}.pre_quant_scale", lambda _: torch.ones(128), "no part of a scheme"),
    ],
)
def test_a_bad_tensor_is_named(format, key, change, message, saved, device, tmp_path):
    folder = shutil.copytree(saved[format], tmp_path / "model")
    with edited_tensors(folder) as tensors:
        tensor = tensors.pop(key, None)
        if change:
            tensors[key] = change(tensor)
    with pytest.raises(ValueError, match=message) as error:
        ops.load(folder, device=device)
    assert key in str(error.value)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quantization_config": {"quant_method": "gptq"}}, "quant_method 'gptq'"),
        ({"quantization_config": {"quant_method": "fp8", "weight_block_size": [1, 32]}}, r"size \[1, 32\]"),
        ({"quantization_config": {"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}}, "quant_algo 'NVFP4_AWQ'"),
        ({"quantization_config": {"quant_method": "compressed-tensors", "format": "dense"}}, "format 'dense'"),
        ({"quantization_config": "fp8"}, "must be a JSON object"),
        ({"quantization_config": None}, "is quantized, but config.json has no quantization_config"),
        ({"model_type": "mine", "auto_map": {"AutoConfig": "mine.Config"}}, "remote code is not run"),
        ({"hidden_size": "wide"}, "describes no model"),
        ({"hidden_act": "SILU"}, "'SILU' is unknown"),
        ({"num_hidden_layers": 1}, "has no torch.nn.Linear of that name"),
    ],
)
def test_a_bad_configuration_is_refused(settings, message, saved, tmp_path):
    folder = shutil.copytree(saved["fp8"], tmp_path / "model")
    with edited_json(folder / "config.json") as config:
        config |= settings
    with pytest.raises(ValueError, match=message):
        ops.load(folder)


def as_pointer(path):
    path.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n")


def as_dangling_link(path):
    path.unlink()
    path.symlink_to("../../blobs/00")


@pytest.mark.parametrize(
    ("name", "change", "error", "message"),
    [
        ("model.safetensors", as_pointer, ValueError, "is only a Git LFS pointer"),
        ("config.json", as_pointer, ValueError, "is only a Git LFS pointer"),
        ("model.safetensors", as_dangling_link, OSError, "is a link to ../../blobs/00"),
        ("config.json", as_dangling_link, OSError, "is a link to ../../blobs/00"),
        ("model.safetensors", lambda path: path.rename(path.with_stem("model-1-of-2")), OSError, "need their index"),
        ("config.json", lambda path: path.rename(path.with_stem("adapter_config")), OSError, "load its base model"),
    ],
)
def test_a_folder_that_was_fetched_in_part_says_what_it_lacks(name, change, error, message, saved, tmp_path):
    change(shutil.copytree(saved["fp8"], tmp_path / "model") / name)
    with pytest.raises(error, match=message):
        ops.load(tmp_path / "model")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("transformer.word_embeddings", "quantized embeddings cannot be read"),
        ("transformer.h.0.mlp.dense_h_to_4h", "its class is FalconLinear"),
        ("_orig_mod.lm_head", "may need a key_mapping"),
    ],
)
def test_a_quantized_module_that_cannot_be_ours_is_refused_with_the_cause(name, message, tmp_path):
    tiny_family("falcon").save_pretrained(tmp_path)
    with edited_tensors(tmp_path) as tensors:
        tensors |= FP8Linear(16, 16, bias=False).state_dict(prefix=f"{name}.")
    with edited_json(tmp_path / "config.json") as config:
        config["quantization_config"] = {"quant_method": "fp8"}
    with pytest.raises(ValueError, match=f"has {name} quantized.*{message}"):
        ops.load(tmp_path)


def test_a_quantized_layer_that_the_model_disregards_is_dropped(saved, tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.LlamaForCausalLM, "_keys_to_ignore_on_load_unexpected", ["^mtp.*"])
    for format, layer_class in LAYER_CLASSES.items():
        with edited_tensors(folder := shutil.copytree(saved[format], tmp_path / format)) as tensors:
            tensors |= layer_class(16, 16).state_dict(prefix="mtp.fc.")
        assert torch.equal(ops.load(folder)(IDS).logits, ops.load(saved[format])(IDS).logits)


def test_generation_settings_may_be_in_config_json(saved, tmp_path):
    folder = shutil.copytree(saved["fp8"], tmp_path / "model")
    (folder / "generation_config.json").unlink()
    with edited_json(folder / "config.json") as config:
        config["max_length"] = 18
    model = ops.load(folder)
    assert model.generate(IDS).shape == (2, 18)
    model.save_pretrained(tmp_path / "again")
    assert ops.load(tmp_path / "again").generation_config.max_length == 18


def test_a_missing_expert_is_refused(tmp_path):
    tiny("mixtral", num_local_experts=2).save_pretrained(tmp_path)
    with edited_tensors(tmp_path) as tensors:
        del tensors["model.layers.0.block_sparse_moe.experts.1.w1.weight"]
    with pytest.raises(ValueError, match="cannot assemble"):
        ops.load(tmp_path)


def test_rotated_weights_are_refused(saved, tmp_path):
    folder = shutil.copytree(saved["nvfp4"], tmp_path / "model")
    with edited_json(folder / "config.json") as config:
        config["quantization_config"]["transform_config"] = {"config_groups": {"u": {"type": "hadamard"}}}
    with pytest.raises(ValueError, match="transform_config"):
        ops.load(folder)


def test_code_that_a_checkpoint_names_is_not_run(saved, tmp_path):
    folder = shutil.copytree(saved["nvfp4"], tmp_path / "model")
    (folder / "mine.py").write_text("raise SystemExit('ran')")
    with edited_json(folder / "config.json") as config:
        config["auto_map"] = {"AutoConfig": "mine.Config", "AutoModelForCausalLM": "mine.Model"}
        config |= {"architectures": ["Model"], "attn_implementation": "mine"}
    assert type(ops.load(folder)) is transformers.LlamaForCausalLM
