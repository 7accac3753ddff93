"""What the command checks of its source before any work, what it copies, and what it says of the rest."""

import json
import os

import pytest
import torch
from stored_models import edited_json, edited_tensors, run_blockops, save_tiny, stock
from tiny_families import tiny_family
from tiny_models import token_ids

import torch_blockops as ops
from torch_blockops.checkpoints.shards import Shards

IDS = token_ids("cpu")


def without(key):
    def damage(folder):
        with edited_tensors(folder) as tensors:
            del tensors[key]

    return damage


def with_tensor(key):
    def damage(folder):
        with edited_tensors(folder) as tensors:
            tensors[key] = torch.ones(1)

    return damage


def with_settings(name, **settings):
    def damage(folder):
        with edited_json(folder / name) as config:
            config |= settings

    return damage


def cut(name):
    return lambda folder: (folder / name).write_bytes((folder / name).read_bytes()[:-20])


def dangling(name):
    def damage(folder):
        (folder / name).unlink(missing_ok=True)
        (folder / name).symlink_to("gone")

    return damage


def with_module(path):
    return lambda folder: (folder / "modules.json").write_text(json.dumps([{"path": path}]))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (without("model.norm.weight"), "has no tensor model.norm.weight"),
        (without("lm_head.weight"), "has no tensor lm_head.weight"),
        (with_settings("config.json", vocab_size=100), "has shape [96, 128], but must have [100, 128]"),
        (with_settings("config.json", attention_bias=True), "has no tensor model.layers.0.self_attn.k_proj.bias"),
        (with_settings("config.json", transformers_weights="../model.safetensors"), "not a safetensors file beside"),
        (with_settings("generation_config.json", max_new_tokens=-1), "generation_config.json has a bad setting"),
        (with_settings("config.json", num_hidden_layers=1), "has model.layers.1, but its config.json describes only 1"),
        (with_tensor("model.layers.0.mlp.up_proj.weight_scale"), "up_proj.weight_scale, which is no part of"),
        (with_tensor("lm_head.weight_scale"), "lm_head.weight_scale, which is no part of"),
        (with_settings("generation_config.json", watermarking_config=3), "generation_config.json has a bad setting"),
        (lambda folder: (folder / "tokenizer.model").write_text("version https://git-lfs.github.com/spec/v1"), "LFS"),
        (cut("generation_config.json"), "generation_config.json is not valid JSON"),
        (cut("tokenizer.json"), "tokenizer.json is not valid JSON"),
        (dangling("tokenizer.json"), "tokenizer.json is a link to gone"),
        (dangling("LICENSE"), "LICENSE is a link to gone"),
        (lambda folder: (with_module("1_Pooling")(folder), dangling("1_Pooling")(folder)), "1_Pooling is a link"),
        (with_module("../other"), "outside its folder"),
    ],
)
def test_a_damaged_source_is_refused_before_a_tensor_is_read(damage, message, capsys, tmp_path, monkeypatch):
    damage(source := save_tiny(tmp_path / "model"))
    monkeypatch.setattr(Shards, "read", lambda *_: pytest.fail("a tensor was read"))
    assert message in run_blockops(capsys, "quantize", source, tmp_path / "out", "--format", "nvfp4", status=1)
    assert os.listdir(tmp_path) == ["model"]


def test_tensors_that_the_model_does_not_use_are_named(capsys, tmp_path):
    source = save_tiny(tmp_path / "model", num_nextn_predict_layers=1)
    for key in ("v_head.weight", "model.layers.2.enorm.weight"):
        with_tensor(key)(source)
    report = run_blockops(capsys, "quantize", source, tmp_path / "out", "--format", "nvfp4")
    assert "no place for these tensors: model.layers.2.enorm.weight, v_head.weight" in report


def test_the_family_decides_where_the_architecture_is_of_another(tmp_path):
    with_settings("config.json", architectures=["MistralForCausalLM"])(save_tiny(tmp_path, "qwen2"))
    assert torch.equal(ops.load(tmp_path)(IDS).logits, stock(tmp_path)(IDS).logits)


def test_an_adapter_in_the_folder_is_not_passed_over_in_silence(capsys, tmp_path):
    (save_tiny(source := tmp_path / "model") / "adapter_config.json").write_text("{}")
    with pytest.warns(UserWarning, match="also holds an adapter"):
        ops.load(source)
    assert "also holds an adapter" in run_blockops(capsys, "quantize", source, tmp_path / "out", "--format", "nvfp4")


def test_a_linked_folder_within_a_module_is_copied(capsys, tmp_path):
    with_module("1_Router")(source := save_tiny(tmp_path / "model"))
    (source / "1_Router").mkdir()
    (source / "1_Router" / "query").symlink_to(save_tiny(tmp_path / "query"))
    run_blockops(capsys, "quantize", source, tmp_path / "out", "--format", "nvfp4")
    assert sorted(os.listdir(tmp_path / "out/1_Router/query")) == sorted(os.listdir(tmp_path / "query"))


def test_a_missing_expert_is_refused(capsys, tmp_path):
    tiny_family("mixtral").save_pretrained(source := tmp_path / "model")
    without("model.layers.0.block_sparse_moe.experts.1.w1.weight")(source)
    command = "quantize", source, tmp_path / "out", "--format", "fp8"
    assert "no tensor model.layers.0.block_sparse_moe.experts.1.w1.weight" in run_blockops(capsys, *command, status=1)
    assert "cannot assemble" in run_blockops(capsys, *command, "--skip", "experts", status=1)


def test_the_modules_of_an_embedder_are_copied_and_the_rest_is_named(capsys, tmp_path):
    source, out = save_tiny(tmp_path / "model"), tmp_path / "out"
    modules = [{"path": path} for path in ("", "1_Pooling", "2_Dense", "3_Normalize")]
    copied = {"modules.json": json.dumps(modules), "1_Pooling/config.json": "{}", "2_Dense/model.safetensors": "dense"}
    for name, text in (copied | {"onnx/model.onnx": "", "mine.py": ""}).items():
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_text(text)
    assert "Not copied: mine.py, onnx\n" in run_blockops(capsys, "quantize", source, out, "--format", "nvfp4")
    assert {name: (out / name).read_text() for name in copied} == copied


def test_the_file_that_the_configuration_names_is_the_one_read(capsys, tmp_path):
    source, other = save_tiny(tmp_path / "model"), save_tiny(tmp_path / "other", initializer_range=0.1)
    (other / "model.safetensors").rename(source / "other.safetensors")
    with_settings("config.json", transformers_weights="other.safetensors")(source)
    assert torch.equal(ops.load(source)(IDS).logits, stock(source)(IDS).logits)
    run_blockops(capsys, "quantize", source, tmp_path / "out", "--format", "nvfp4", "--device", "cpu")
    assert torch.equal(ops.load(tmp_path / "out")(IDS).logits, ops.quantize(stock(source), "nvfp4")(IDS).logits)


def test_it_says_what_it_left_and_what_others_will_misread(capsys, tmp_path):
    tiny_family("qwen2_moe").save_pretrained(tmp_path / "mixture")
    report = run_blockops(capsys, "quantize", tmp_path / "mixture", tmp_path / "a", "--format", "nvfp4")
    assert "Left, since it is a router or a gate: model.layers.0.mlp.shared_expert_gate" in report
    assert "from_pretrained drops the global scales" in report and "which is under half" not in report
    command = "quantize", tmp_path / "mixture", tmp_path / "c", "--format", "nvfp4", "--skip", "experts"
    assert "which is under half" in run_blockops(capsys, *command)
    report = run_blockops(capsys, "quantize", save_tiny(tmp_path / "dense"), tmp_path / "b", "--format", "fp8")
    assert "Warning: servers such as vLLM misplace the scales" in report and "layers.1.self_attn.k_proj" in report
