import functools
import json
import math
import os
import re
import shutil
import signal
import weakref

import pytest
import torch
import torch.nn.functional as F
from stored_models import (
    UP,
    decoded_layer,
    edited_json,
    edited_tensors,
    multimodal_gemma,
    names_of,
    run_blockops,
    same_bytes,
    save_tiny,
    stock,
    tensors_in,
)
from tiny_models import relative_error, tiny, token_ids, transformers

import torch_blockops as ops
from torch_blockops.checkpoints.shards import ShardWriter
from torch_blockops.nn import NVFP4Linear
from torch_blockops.quantization import layer_quantizer


@pytest.fixture(scope="module")
def single(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("single"))


@pytest.fixture(scope="module")
def sharded(tmp_path_factory):
    folder = save_tiny(tmp_path_factory.mktemp("sharded"), "llama", torch.bfloat16, "40KB", tie_word_embeddings=True)
    files = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    assert len({files[f"model.layers.0.self_attn.{x}_proj.weight"] for x in "qkv"}) > 1
    return folder


@pytest.fixture
def blockops(capsys):
    return functools.partial(run_blockops, capsys)


@pytest.mark.parametrize(("format", "rule"), [("nvfp4", None), ("nvfp4", "max"), ("fp8", None)])
def test_it_writes_what_quantize_makes(format, rule, sharded, blockops, device, tmp_path, monkeypatch):
    monkeypatch.setattr(layer_quantizer, "_SLAB_VALUES", 1)
    out, skip = tmp_path / "new" / "out", ["layers.1.mlp", "o_proj"]
    options = ["--skip", *skip, "--device", device, *(["--scale-rule", rule] if rule else [])]
    blockops("quantize", sharded, out, "--format", format, *options)
    model = ops.quantize(stock(sharded), format, skip=skip, scale_rule=rule)
    expected, written = model.state_dict(), tensors_in(out)
    assert written.keys() == expected.keys() - {"lm_head.weight"}
    assert all(same_bytes(tensor, expected[key]) for key, tensor in written.items())
    assert json.loads((out / "config.json").read_text())["quantization_config"] == model.config.quantization_config
    assert sorted(os.listdir(out)) == sorted(os.listdir(sharded)) and os.listdir(out.parent) == ["out"]
    assert (out / "tokenizer.json").read_bytes() == (sharded / "tokenizer.json").read_bytes()
    assert {path.stat().st_mode for path in out.iterdir()} == {(sharded / "config.json").stat().st_mode}
    assert torch.equal(ops.load(out)(token_ids("cpu")).logits, model(token_ids("cpu")).logits)


def test_a_model_whose_files_have_other_names(blockops, tmp_path):
    (model := multimodal_gemma()).save_pretrained(tmp_path / "stock")
    blockops("quantize", tmp_path / "stock", tmp_path / "out", "--format", "nvfp4", "--device", "cpu")
    expected = ops.quantize(model, "nvfp4")(token_ids("cpu")).logits
    assert torch.equal(ops.load(tmp_path / "out")(token_ids("cpu")).logits, expected)


def test_readers_are_told_that_routers_and_skipped_experts_are_not_quantized(blockops, tmp_path):
    from transformers.integrations.finegrained_fp8 import replace_with_fp8_linear

    tiny("mixtral", num_local_experts=2).save_pretrained(source := tmp_path / "stock")
    blockops("quantize", source, tmp_path / "out", "--format", "fp8", "--skip", "experts")
    written = json.loads((tmp_path / "out" / "config.json").read_text())["quantization_config"]
    ours = ops.quantize(stock(source), "fp8", skip="experts")
    for settings in (written, ours.config.quantization_config):
        left, theirs = settings["modules_to_not_convert"], stock(source)
        assert "model.layers.0.mlp.gate" in left
        # What `from_pretrained` does on a GPU.
        replace_with_fp8_linear(theirs, left, transformers.FineGrainedFP8Config.from_dict(settings), True)
        assert theirs.state_dict().keys() == ours.state_dict().keys()


def test_it_reports_sizes_errors_and_layers_that_do_not_fit(blockops, tmp_path):
    source, out = save_tiny(tmp_path / "stock", intermediate_size=40), tmp_path / "out"
    report = blockops("quantize", source, out, "--format", "nvfp4")
    before, after = ((folder / "model.safetensors").stat().st_size / 1000 for folder in (source, out))
    assert f"{before:.1f} kB before, {after:.1f} kB after" in report
    ours, original = ops.load(out), stock(source)
    share = sum(original.get_submodule(name).weight.numel() for name in names_of(ours, NVFP4Linear))
    assert f"held {share / original.num_parameters():.1%} of the weights' bytes" in report and "Warning" not in report
    errors = {
        name: relative_error(decoded_layer(ours.get_submodule(name)), original.get_submodule(name).weight)
        for name in names_of(ours, NVFP4Linear)
    }
    worst = sorted(errors, key=errors.get, reverse=True)[:5]
    assert re.findall(r"(\S+%)  (\S+)", report) == [(f"{errors[name]:.2%}", name) for name in worst]
    assert report.split("multiple of 16:")[1].split()[1::2] == [f"model.layers.{i}.mlp.down_proj" for i in (0, 1)]


def test_it_holds_one_shard_at_a_time(sharded, blockops, tmp_path, monkeypatch):
    write, earlier, alive = ShardWriter.write, [], []

    def watching(self, tensors):
        alive.append(sum(reference() is not None for reference in earlier))
        earlier.extend(weakref.ref(tensor) for tensor in tensors.values())
        write(self, tensors)

    monkeypatch.setattr(ShardWriter, "write", watching)
    blockops("quantize", sharded, tmp_path / "out", "--format", "nvfp4")
    # The last layer's three tensors may outlive their shard.
    assert len(alive) > 8 and max(alive) <= 3


def truncate(folder):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-100])


def set_value(key, value):
    def damage(folder):
        with edited_tensors(folder) as tensors:
            tensors[key].view(-1)[7] = value

    return damage


def drop_weight(folder):
    with edited_tensors(folder) as tensors:
        del tensors[f"{UP}.weight"]


def set_scheme(folder):
    with edited_json(folder / "config.json") as config:
        config["quantization_config"] = {"quant_method": "awq"}


def index_to(name):
    def damage(folder):
        (folder / "model.safetensors").rename(folder / "part.safetensors")
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"absent": name}}))

    return damage


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (truncate, "model.safetensors is truncated"),
        (set_value(f"{UP}.weight", math.nan), rf"{UP}.weight in \S+ holds NaN"),
        (set_value(f"{UP}.weight", math.inf), rf"{UP}.weight in \S+ holds NaN or infinity"),
        (set_value("model.norm.weight", math.nan), r"model.norm.weight in \S+ holds NaN"),
        (drop_weight, f"has no tensor {UP}.weight"),
        (set_scheme, "config.json has quant_method 'awq'"),
        (index_to("gone.safetensors"), "gone.safetensors does not exist"),
        (index_to("part.safetensors"), "part.safetensors has no tensor absent"),
        (index_to("../part.safetensors"), "not the name of a file beside it"),
        (lambda folder: (folder / "config.json").write_text("{"), "config.json is not valid JSON"),
        (lambda folder: (folder / "model.safetensors").rename(folder / "pytorch_model.bin"), "pickled weights"),
        (shutil.rmtree, "model does not exist"),
    ],
)
def test_a_bad_checkpoint_gets_one_line_and_leaves_nothing(damage, message, single, blockops, tmp_path):
    damage(source := shutil.copytree(single, tmp_path / "model"))
    assert re.search(message, blockops("quantize", source, tmp_path / "out", "--format", "nvfp4", status=1))
    assert set(os.listdir(tmp_path)) <= {"model"}


def test_it_refuses_an_existing_out_a_quantized_model_and_a_wrong_skip(single, blockops, tmp_path):
    out, again = tmp_path / "out", tmp_path / "again"
    assert "already exists" in blockops("quantize", single, tmp_path, "--format", "fp8", status=1)
    assert "'proj'" in blockops("quantize", single, out, "--format", "fp8", "--skip", "proj", status=1)
    blockops("quantize", single, out, "--format", "fp8")
    assert "already quantized" in blockops("quantize", out, again, "--format", "nvfp4", status=1)
    assert os.listdir(tmp_path) == ["out"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGXCPU])
def test_an_interruption_leaves_nothing(number, sharded, blockops, tmp_path, monkeypatch):
    write = ShardWriter.write

    def interrupted(self, tensors):
        write(self, tensors)
        assert list(tmp_path.rglob("*.safetensors")) and not (tmp_path / "out").exists()
        signal.raise_signal(number)

    monkeypatch.setattr(ShardWriter, "write", interrupted)
    # A job in the background of a shell starts with some signals ignored.
    before = signal.signal(number, lambda *_: pytest.fail("the command did not take the signal"))
    try:
        assert "interrupted" in blockops("quantize", sharded, tmp_path / "out", "--format", "fp8", status=130)
    finally:
        signal.signal(number, before)
    assert not os.listdir(tmp_path)


def test_a_hang_up_under_nohup_does_not_stop_it(single, blockops, tmp_path, monkeypatch):
    write = ShardWriter.write
    monkeypatch.setattr(
        ShardWriter, "write", lambda *arguments: (signal.raise_signal(signal.SIGHUP), write(*arguments))
    )
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        blockops("quantize", single, tmp_path / "out", "--format", "fp8")
    finally:
        signal.signal(signal.SIGHUP, before)


@torch.no_grad()
def test_compare_prints_the_textbook_figures(single, blockops, device, tmp_path):
    model, tokens = ops.quantize(stock(single), "nvfp4"), token_ids("cpu", 1, 350)[0]
    model.save_pretrained(tmp_path / "ours")
    (text := tmp_path / "text").write_text("\r\n".join(f"w{token}" for token in tokens), encoding="utf-8-sig")
    report = blockops("compare", single, tmp_path / "ours", "--text", text, "--context", 200, "--device", device)
    windows = [F.pad(window, (1, 0), value=1)[None] for window in tokens.split(199)]
    p, q = (torch.cat([each(ids).logits[0, :-1] for ids in windows]).log_softmax(-1) for each in (stock(single), model))
    expected = [
        F.cross_entropy(p, tokens).exp(),
        F.cross_entropy(q, tokens).exp(),
        F.kl_div(q, p, log_target=True, reduction="batchmean"),
        100 * (p.argmax(-1) == q.argmax(-1)).float().mean(),
    ]
    assert report.startswith("350 tokens predicted, in windows of 200, in float32")
    printed = re.findall(r": +([\d.]+)", report)
    for figure, value in zip(printed, expected, strict=True):
        assert float(figure) == pytest.approx(value.item(), abs=10 ** -len(figure.split(".")[1]))


@pytest.mark.parametrize(
    ("content", "message"), [(None, "No such file"), (b"", "too short"), ("w2 w3".encode("utf-16"), "not UTF-8")]
)
def test_compare_names_a_bad_text(content, message, single, blockops, tmp_path):
    if content is not None:
        (tmp_path / "text").write_bytes(content)
    line = blockops("compare", single, single, "--text", tmp_path / "text", status=1)
    assert message in line and str(tmp_path / "text") in line


def test_compare_names_a_bad_model(single, blockops, tmp_path):
    (text := tmp_path / "text").write_text("w2 w3 w4")
    ops.quantize(stock(single), "nvfp4").save_pretrained(ours := tmp_path / "ours")
    assert "has no tokenizer" in blockops("compare", ours, single, "--text", text, status=1)
    with edited_tensors(ours) as tensors:
        del tensors[f"{UP}.weight_scale"]
    assert f"has no tensor {UP}.weight_scale" in blockops("compare", single, ours, "--text", text, status=1)
    other = save_tiny(tmp_path / "other", vocab_size=100)
    assert "vocabulary of 100" in blockops("compare", single, other, "--text", text, status=1)
