import json

import pytest
import torch
from looping import loop_everywhere, on_our_loop  # noqa: F401

from benchmarks import families, generate

SIZES = {"vocab_size": 512, "hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}


@pytest.fixture
def bench():
    lengths = {"prompt": 4, "tokens": 6, "eager_tokens": 3, "batch": 2, "batch_keys": 8}
    return generate.Bench(generate.Setting(layers=1, device="cpu", sizes=SIZES, **lengths))


def test_every_case_is_measured_on_our_loop(bench, tmp_path):
    with on_our_loop():
        rows = generate.measure(bench, list(generate.CASES), tmp_path / "out.json")
    assert len(rows) == 12 and json.loads((tmp_path / "out.json").read_text())["rows"] == rows


@pytest.mark.full
@pytest.mark.parametrize("name", families.MODELS)
@torch.no_grad()
def test_a_family_is_measured_on_our_loop(name):
    sizes = families.MODELS[name] | SIZES | {"num_key_value_heads": 2, "head_dim": 32}
    with on_our_loop():
        row = families.Bench(generate.Setting(layers=4, prompt=4, tokens=6, device="cpu", sizes=sizes)).row(rounds=1)
    assert row["gigabytes"] > 0


@pytest.mark.parametrize("top_p", [None, generate.TOP_P])
def test_wrong_tokens_are_caught(bench, top_p):
    with pytest.raises(SystemExit, match="wrong"):
        generate.check(bench.stock, torch.randint(512, (2, 200)), 190, top_p)
