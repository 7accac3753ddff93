"""A pretrained model in fp32, where our rounding is too small to change a token."""

import copy
import sys

import pytest
import torch
from rewriting import Rewriting
from tiny_models import transformers

from examples import generate
from torch_blockops import patch
from torch_blockops.generation import entry, workspace

NAME, TOKENS = "HuggingFaceTB/SmolLM2-135M-Instruct", 64
pytestmark = pytest.mark.xdist_group("real_model")


@pytest.fixture(scope="module")
def stock():
    try:
        return transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    except OSError as error:
        pytest.skip(f"{NAME} cannot be downloaded: {error}")


@pytest.fixture(scope="module")
def continues_like_stock(stock):
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME, padding_side="left")
    prompts = ["Once upon a time", "The three laws of thermodynamics are, in plain words,"]
    batch = tokenizer(prompts, padding=True, return_tensors="pt")
    assert not batch.attention_mask.all()
    options = {**batch, "min_new_tokens": TOKENS, "max_new_tokens": TOKENS, "do_sample": False}
    expected = stock.generate(**options)
    return lambda model, cache: torch.equal(model.generate(**options, cache_implementation=cache), expected)


@pytest.mark.parametrize("cache", ["dynamic", pytest.param("static", marks=pytest.mark.full)])
def test_the_patch_gives_the_stock_tokens(stock, continues_like_stock, cache):
    assert continues_like_stock(patch(copy.deepcopy(stock)), cache)


@pytest.mark.full
def test_our_loop_gives_the_stock_tokens(stock, continues_like_stock, monkeypatch):
    monkeypatch.setattr(entry, "EVERYWHERE", True)
    model = patch(copy.deepcopy(stock))
    assert continues_like_stock(model, "dynamic") and model in workspace._IDLE


@pytest.mark.full
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_the_rewrites_give_the_stock_tokens(stock, continues_like_stock, cache):
    torch._dynamo.reset()
    model, backend = copy.deepcopy(stock), Rewriting()
    model.forward = torch.compile(model.forward, backend=backend, fullgraph=True, dynamic=cache == "dynamic")
    assert continues_like_stock(model, cache)
    assert backend.counts["apply_rope_table"] == backend.graphs * model.config.num_hidden_layers > 0


def test_the_example_shows_the_same_text_twice(stock, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["generate.py", "--tokens", "8"])
    generate.main()
    _, before, after, _ = (part.splitlines() for part in capsys.readouterr().out.split("\n\n"))
    assert "tokens a second" in before[0] and "tokens a second" in after[0]
    assert before[1:] == after[1:] and "sky" in after[1]


def test_the_example_names_a_folder_that_holds_no_model(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "argv", ["generate.py", str(tmp_path)])
    with pytest.raises(SystemExit, match=f"Cannot load {tmp_path}"):
        generate.main()
