import re

import pytest
import torch
from looping import letter_tokenizer, loop_everywhere, on_our_loop, peaked  # noqa: F401
from tiny_models import transformers

from torch_blockops.cli import generate
from torch_blockops.cli.main import main

TEMPLATE = "{% for each in messages %}[{{ each.content }}]{% endfor %}{% if add_generation_prompt %}A:{% endif %}"


def save(folder, model, template=TEMPLATE):
    tokenizer = letter_tokenizer()
    tokenizer.chat_template = template
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return tokenizer


@pytest.fixture
def command(tmp_path, capsys):
    def run(*arguments, status=0):
        capsys.readouterr()
        assert main(["generate", str(tmp_path), "--prompt", "Why?", "--max-new-tokens", "9", *arguments]) == status
        return capsys.readouterr()

    return run


@pytest.mark.parametrize(("template", "text"), [(TEMPLATE, "[Why?]A:"), (None, "Why?")], ids=["chat", "plain"])
def test_it_streams_the_stock_answer_and_its_speed(template, text, command, tmp_path, device):
    stock = peaked("llama", device)
    tokenizer = save(tmp_path, stock, template)
    expected = stock.generate(**tokenizer(text, return_tensors="pt").to(device), max_new_tokens=9)[0, len(text) :]
    with on_our_loop():
        out, err = command("--device", device)
    assert out == tokenizer.decode(expected, skip_special_tokens=True) + "\n"
    assert re.fullmatch(r"9 tokens: the first after [\d.]+ s, then [\d.]+ tokens a second\.\n", err)


def test_a_seed_repeats_a_sample(command, tmp_path):
    save(tmp_path, peaked())
    first, again, other = (command("--device", "cpu", "--temperature", "2", "--seed", seed).out for seed in "112")
    assert first == again != other


def test_it_says_what_costs_speed(command, tmp_path):
    model = peaked()
    model.generation_config.no_repeat_ngram_size = 2
    save(tmp_path, model)
    assert "Note: generate runs the slower stock loop, since the logits go through a NoRepeat" in command().err


def test_a_model_that_patch_does_not_know(command, tmp_path):
    save(tmp_path, transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=96, n_embd=8, n_layer=1, n_head=1)))
    err = command("--max-new-tokens", "1").err
    assert "does not know GPT2LMHeadModel" in err and "1 token, after" in err


def test_bad_input_gets_one_line(command, tmp_path):
    peaked().save_pretrained(tmp_path)
    assert re.fullmatch(r"blockops: .* has no tokenizer that can be read: .*\n", command(status=1).err)
    save(tmp_path, peaked(), template=None)
    assert command("--prompt", "", status=1).err == "blockops: the prompt has no tokens\n"
    for arguments in (["--temperature", "nan"], ["--temperature", "hot"], ["--max-new-tokens", "0"]):
        with pytest.raises(SystemExit):
            command(*arguments)
    for arguments in (["--temperature", "1e-50"], ["--seed", str(2**64)]):
        with pytest.raises(SystemExit):
            command(*arguments)
    assert re.fullmatch(r"blockops: the prompt is not \S+ text\n", command("--prompt", "a\udcff", status=1).err)
    save(tmp_path, peaked(vocab_size=90), template=None)
    assert command(status=1).err == "blockops: the tokenizer gives token 90, but the model has only 90 tokens\n"
    save(tmp_path, peaked(), template="{{ raise_exception('No system turn') }}")
    assert command(status=1).err == "blockops: the chat template failed: No system turn\n"


def test_the_answer_ends_with_a_table_of_positions(command, tmp_path):
    config = transformers.GPT2Config(vocab_size=96, n_embd=8, n_layer=1, n_head=1, n_positions=8)
    save(tmp_path, transformers.GPT2LMHeadModel(config), template=None)
    err = command().err
    assert "room for 4 new tokens" in err and "\n4 tokens: " in err
    assert "leaves none of the model's 8 positions" in command("--prompt", "Why-not?", status=1).err
    save(tmp_path, peaked(max_position_embeddings=8), template=None)
    assert command().err.startswith("9 tokens: ")


def test_one_answer_is_streamed_whatever_the_model_asks_for(command, tmp_path):
    save(tmp_path, model := peaked())
    expected = command().out
    model.generation_config.update(num_beams=3, num_return_sequences=2)
    save(tmp_path, model)
    out, err = command()
    assert out == expected and "num_beams is set to 1" in err and "num_return_sequences is set to 1" in err


def test_tokens_that_come_together_are_all_counted():
    streamer = generate._TimedStreamer(letter_tokenizer())
    for count, summary in ((5, None), (3, "3 tokens, after"), (2, "5 tokens: ")):
        streamer.put(torch.full((1, count), 7))
        assert summary is None or streamer.summary().startswith(summary)


def test_the_warm_up_is_short():
    model, lengths = peaked(), []
    model.register_forward_pre_hook(lambda module, args: lengths.append(1))
    generate._warm_up(model, {"input_ids": torch.tensor([[5, 6]]), "max_new_tokens": 100})
    assert len(lengths) == 3
