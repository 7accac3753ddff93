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


def test_the_warm_up_is_short():
    model, lengths = peaked(), []
    model.register_forward_pre_hook(lambda module, args: lengths.append(1))
    generate._warm_up(model, {"input_ids": torch.tensor([[5, 6]]), "max_new_tokens": 100})
    assert len(lengths) == 3
