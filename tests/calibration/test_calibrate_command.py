import functools
import json
import re
import sys

import pytest
import torch
import tqdm
from stored_models import edited_json, run_blockops, same_bytes, save_tiny, stock, tensors_in
from tiny_families import tiny_family
from tiny_models import relative_error, token_ids, transformers

import torch_blockops as ops
from torch_blockops.calibration import streaming
from torch_blockops.calibration.text import read_documents, token_batches
from torch_blockops.checkpoints import calibration_text
from torch_blockops.checkpoints.tokenizing import window_length
from torch_blockops.cli.main import main

WORDS = [f"w{token}" for token in token_ids("cpu", 1, 1020)[0].tolist()]
IDS = token_ids("cpu", 9, 128)[8:]


@pytest.fixture
def source(tmp_path):
    (tmp_path / "text.txt").write_text(" ".join(WORDS))
    return save_tiny(tmp_path / "model", shard_size="200KB", attention_bias=True, tie_word_embeddings=True)


@pytest.fixture
def quantize(source, capsys):
    def run(*options, out="out", status=0, device="cpu"):
        command = "quantize", source, source.parent / out, "--format", "nvfp4", "--device", device
        return run_blockops(capsys, *command, *options, status=status)

    return run


def same_files(a, b):
    a, b = tensors_in(a), tensors_in(b)
    return a.keys() == b.keys() and all(same_bytes(a[key], b[key]) for key in a)


def batches_of(path, source, tokens=10**6):
    return token_batches(read_documents(path), transformers.AutoTokenizer.from_pretrained(source), tokens, 256)


@pytest.mark.parametrize("family", ["llama", "mixtral", "gpt_oss"])
def test_it_writes_what_the_function_makes(family, source, quantize, device, tmp_path):
    if family != "llama":
        for path in source.glob("model*"):
            path.unlink()
        (model := tiny_family(family)).config.max_position_embeddings = 256
        model.save_pretrained(source, max_shard_size="1MB")
    batches = batches_of(tmp_path / "text.txt", source)
    report = quantize("--calibrate", tmp_path / "text.txt", "--head", "fp8", device=device)
    assert f"Calibrated on {sum(map(torch.numel, batches))} tokens" in report
    ops.quantize(stock(source).to(device), "nvfp4", head="fp8", calibration=batches).save_pretrained(tmp_path / "saved")
    assert same_files(tmp_path / "out", tmp_path / "saved")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model", "out", "saved", "text.txt"]


def test_one_block_is_in_memory_at_a_time(quantize, tmp_path, monkeypatch):
    stock_holding, counts = streaming.StreamedModel.holding, []

    def holding(self, block):
        counts.append(sum(not next(each.parameters()).is_meta for each in self.model.model.layers))
        return stock_holding(self, block)

    monkeypatch.setattr(streaming.StreamedModel, "holding", holding)
    quantize("--calibrate", tmp_path / "text.txt")
    assert counts and not any(counts)


def test_without_a_file_the_model_writes_its_text_and_repeats(source, quantize, tmp_path):
    with edited_json(source / "config.json") as config:
        config["max_position_embeddings"] = 32
    for out in "ab":
        assert "Calibrated on 1024 tokens" in quantize("--calibration-tokens", 1024, "--calibrate", out=out)
        torch.rand(3)
    assert same_files(tmp_path / "a", tmp_path / "b")
    models = ops.load(tmp_path / "a"), ops.quantize(stock(source), "nvfp4")
    ours, plain = (relative_error(each(IDS).logits, stock(source)(IDS).logits) for each in models)
    assert ours < 0.9 * plain


def test_a_copy_that_does_not_fit_asks_for_a_file(quantize, tmp_path, monkeypatch):
    (meminfo := tmp_path / "model" / "meminfo").write_text("MemTotal: 99999999 kB\nMemAvailable:    1 kB\n")
    monkeypatch.setattr(calibration_text, "_MEMINFO", meminfo)
    assert "give --calibrate a file" in quantize("--calibrate", status=1)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model", "text.txt"]


def test_a_terminal_shows_the_blocks_done_and_the_time_left(source, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    # A tiny block can take less time than a bar waits between two displays.
    monkeypatch.setattr(tqdm, "tqdm", functools.partial(tqdm.tqdm, mininterval=0))
    options = "--format", "nvfp4", "--device", "cpu", "--calibration-tokens", "64", "--calibrate"
    assert main(["quantize", str(source), str(tmp_path / "out"), *options, str(tmp_path / "text.txt")]) == 0
    assert re.search(r"Calibrating: +50%.* 1/2 \[\d\d:\d\d<\d\d:\d\d", capsys.readouterr().err)


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("name", ["text.json", "text.txt"])
def test_a_whole_file_of_json_gives_its_records_and_not_its_syntax(name, indent, tmp_path):
    chat = [{"role": "user", "content": "w4"}]
    for content, documents in ([{"text": "é"}, {"messages": chat}], ["é", chat]), ({"messages": chat}, [chat]):
        (tmp_path / name).write_text(json.dumps(content, indent=indent), encoding="utf-8-sig", newline="\r\n")
        assert list(read_documents(tmp_path / name).values()) == documents


@pytest.mark.parametrize("text", ["[1] A note", '["Hello," she said]', "{\n    return 0;\n}"])
def test_text_may_begin_with_a_bracket(text, tmp_path):
    (tmp_path / "text.txt").write_text(text)
    assert list(read_documents(tmp_path / "text.txt").values()) == [text]


def test_json_lines_of_text_and_of_chats(source, tmp_path):
    (source / "chat_template.jinja").write_text("<s>{% for each in messages %} w9 {{ each.content }}{% endfor %}")
    lines = [{"text": "w2 w3", "id": 7}, {"messages": [{"role": "user", "content": "w4"}]}]
    # As Windows saves it, with a blank line.
    (path := tmp_path / "text.JSONL").write_bytes("\r\n\r\n".join(map(json.dumps, lines)).encode("utf-8-sig"))
    assert [each.tolist() for each in batches_of(path, source)] == [[[1, 2, 3, 1, 9, 4]]]


def test_a_template_gets_a_fixed_date_and_a_text_one_start(source, tmp_path):
    (source / "chat_template.jinja").write_text("{{ 'w5' if strftime_now('%f') == '01 Jan 2025' else 'w6' }}")
    lines = [{"text": "<s> w3"}, {"messages": [{"role": "user", "content": "w4"}]}]
    (path := tmp_path / "text.ndjson").write_text("\n".join(map(json.dumps, lines)))
    assert [each.tolist() for each in batches_of(path, source)] == [[[1, 3, 5]]]


@pytest.mark.parametrize("separator", ["\n", " "])
def test_a_long_text_is_tokenized_only_as_far_as_it_is_used(separator, source):
    tokenizer, seen = transformers.AutoTokenizer.from_pretrained(source), []

    def watched(text, **options):
        seen.append(text)
        return tokenizer(text, **options)

    watched.bos_token_id, text = tokenizer.bos_token_id, f"w20{separator}" * 10**6
    (batch,) = token_batches({"text": text}, watched, 60_000, 60_000)
    assert batch.tolist() == [[1, *[20] * 59_999]] and sum(map(len, seen)) < len(text) / 5


@pytest.mark.parametrize("family", ["roberta", "mpt"])
def test_a_window_fits_a_model_that_states_its_length_otherwise(family):
    model = tiny_family(family)
    length = window_length(10**4, model.config)
    assert model(torch.full((1, length), 5)).logits.isfinite().all()
    with pytest.raises((RuntimeError, IndexError)):
        model(torch.full((1, length + 2), 5))


def test_windows_each_begin_a_text_and_stop_at_the_limit(source, tmp_path):
    batches = batches_of(tmp_path / "text.txt", source, tokens=600)
    assert [each.shape[1] for each in batches] == [256, 256, 88] and all(each[0, 0] == 1 for each in batches)
    assert [f"w{token}" for each in batches for token in each[0, 1:].tolist()] == WORDS[:597]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", None, "No such file"),
        ("a.txt", b" \n", "is empty"),
        ("a.txt", "w2 w3".encode("utf-16"), "is not UTF-8"),
        ("a.txt", "w2 w3".encode("utf-16-le"), "is not UTF-8"),
        ("a.json", b'{"id": 1, "text": "w2"}\n{"text": ', "line 2, is not JSON"),
        ("a.jsonl", b'{"messages": [{"role": "user", "value": "w2"}]}', 'line 1, has no message with a "content"'),
        ("a.json", b'[{"text": "w2"},\n{"text": ', "is not JSON: Expecting value: line 2"),
        ("a.json", b'[{"text": "w2"}, "w3"]', "item 2, must be an object"),
        ("a.json", b'{"prompt": "w2"}\n{"prompt": "w3"}', "line 1, must be an object"),
        ("a.ndjson", b'{"prompt": "w2"}', "line 1, must be an object"),
        ("a.txt", b"w2 w3", "needs at least 64"),
        ("a.jsonl", b'{"text": "w2"}\n{"text": ', "line 2, is not JSON"),
        ("a.jsonl", b'{"prompt": "w2"}', 'line 1, must be an object with a string "text"'),
        ("a.jsonl", b'{"messages": [{"role": "user", "content": "w2"}]}', "line 1, cannot be tokenized"),
    ],
)
def test_a_bad_file_gets_one_line_that_names_it(name, content, message, quantize, tmp_path):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    line = quantize("--calibrate", tmp_path / name, status=1)
    assert name in line and message in line and not (tmp_path / "out").exists()


def test_a_count_of_tokens_alone_is_refused(quantize):
    assert "needs --calibrate" in quantize("--calibration-tokens", 100, status=1)
