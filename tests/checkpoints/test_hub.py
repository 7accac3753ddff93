"""Models given by name, from a cache that the test fills and with the Hub's client offline."""

import shutil
import sys

import pytest
import torch
from stored_models import edited_json, save_tiny, stock
from tiny_models import token_ids, transformers

import torch_blockops as ops
from torch_blockops.cli.main import main

hub = pytest.importorskip("huggingface_hub")

NAME, COMMIT = "tests/tiny", "0123456789" * 4
IDS = token_ids("cpu")


@pytest.fixture
def snapshot(tmp_path, monkeypatch):
    monkeypatch.setattr(hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(hub.constants, "HF_HUB_OFFLINE", True)
    repository = tmp_path / "cache" / "models--tests--tiny"
    (repository / "refs").mkdir(parents=True)
    (repository / "refs" / "main").write_text(COMMIT)
    return repository / "snapshots" / COMMIT


@pytest.fixture
def knows_of_a_licence(monkeypatch):
    """Once it has listed a repository, the client refuses offline a snapshot that lacks a file that is asked for."""
    download = hub.snapshot_download

    def refusing(*arguments, allow_patterns, **options):
        if "LICENSE*" in allow_patterns:
            raise hub.errors.LocalEntryNotFoundError("the cached snapshot is incomplete")
        return download(*arguments, allow_patterns=allow_patterns, **options)

    monkeypatch.setattr(hub, "snapshot_download", refusing)


@pytest.mark.parametrize("shard_size", ["1GB", "200KB"])
def test_what_from_pretrained_cached_is_enough(shard_size, snapshot, knows_of_a_licence, tmp_path, capsys):
    save_tiny(snapshot, shard_size=shard_size)
    assert torch.equal(ops.load(NAME)(IDS).logits, stock(snapshot)(IDS).logits)
    assert main(["quantize", NAME, str(tmp_path / "out"), "--format", "nvfp4"]) == 0
    assert "Warning: the Hub is out of reach" in capsys.readouterr().out


def test_a_name_or_a_shard_that_is_not_cached_is_named(snapshot):
    with pytest.raises(OSError, match="tests/other is not a folder, and cannot be downloaded"):
        ops.load("tests/other")
    (shard := min(save_tiny(snapshot, shard_size="200KB").glob("*.safetensors"))).unlink()
    with pytest.raises(OSError, match=shard.name):
        ops.load(NAME)


@pytest.mark.parametrize("settings", [{"quantization_config": {"quant_method": "awq"}}, {"model_type": "awq"}])
def test_a_configuration_is_refused_before_more_is_fetched(settings, snapshot, tmp_path, monkeypatch, capsys):
    with edited_json(save_tiny(remote := tmp_path / "remote") / "config.json") as config:
        config |= settings
    snapshot.mkdir(parents=True)

    def fetch(repository, name, **_):
        if not (remote / name).exists():
            raise hub.errors.LocalEntryNotFoundError(name)
        return shutil.copy(remote / name, snapshot)

    monkeypatch.setattr(hub, "hf_hub_download", fetch)
    monkeypatch.setattr(
        hub, "snapshot_download", lambda *_, **__: shutil.copytree(remote, snapshot, dirs_exist_ok=True)
    )
    with pytest.raises(ValueError, match="'awq'"):
        ops.load(NAME)
    assert (
        main(["quantize", NAME, str(tmp_path / "out"), "--format", "fp8"]) == 1 and "'awq'" in capsys.readouterr().err
    )
    assert [path.name for path in snapshot.iterdir()] == ["config.json"]


def test_a_revision_and_a_subfolder_in_another_cache(snapshot, tmp_path):
    save_tiny(snapshot)
    cache = shutil.copytree(tmp_path / "cache", tmp_path / "elsewhere")
    repository, later = cache / "models--tests--tiny", "abcdef0123" * 4
    (repository / "refs" / "later").write_text(later)
    folder = save_tiny(repository / "snapshots" / later / "inner", "qwen2", shard_size="200KB")
    model = ops.load(NAME, revision="later", subfolder="inner", cache_dir=cache, local_files_only=True, token=False)
    assert torch.equal(model(IDS).logits, stock(folder)(IDS).logits)
    with pytest.raises(OSError, match="cannot be downloaded"):
        ops.load(NAME, revision="later")


def test_the_code_may_be_of_another_revision(snapshot, tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    with edited_json(save_tiny(snapshot) / "config.json") as config:
        config["auto_map"] = {"AutoModelForCausalLM": "mine.Mine"}
    later = "abcdef0123" * 4
    for commit in (COMMIT, later):
        (folder := snapshot.with_name(commit)).mkdir(exist_ok=True)
        code = f"from transformers import LlamaForCausalLM\nclass Mine(LlamaForCausalLM):\n    commit = {commit!r}\n"
        (folder / "mine.py").write_text(code)
    options = {"trust_remote_code": True, "cache_dir": tmp_path / "cache", "local_files_only": True}
    assert ops.load(NAME, **options).commit == COMMIT
    assert ops.load(NAME, code_revision=later, **options).commit == later
