"""The benchmark's models and checks, at tiny sizes on the CPU."""

import pytest
import torch

pytest.importorskip("transformers")

from benchmarks import generate, timing
from benchmarks.experts import __main__ as program
from benchmarks.experts import contenders, jobs, models
from torch_blockops.generation import entry

pytestmark = pytest.mark.full
TINY = dict(num_hidden_layers=2, vocab_size=160, hidden_size=128, num_attention_heads=4, num_key_value_heads=2)


@pytest.fixture(params=models.MODELS)
def mixture(request):
    real = models.MODELS[request.param]
    experts = {
        name: 16 if "experts" in name else 64 for name in real.settings if name.endswith(("experts", "ate_size"))
    }
    # The jobs turn gradients off for their process.
    with torch.no_grad():
        yield real._replace(settings=real.settings | TINY | experts)


def found(job):
    return {each.keys: each.value for each in [*job.prepare(), *job.measure()] if isinstance(each, jobs.Record)}


@pytest.mark.parametrize("name, parameters", [("qwen3-30b-a3b", 30.5e9), ("gpt-oss-20b", 20.9e9)])
def test_the_models_have_their_published_sizes(name, parameters):
    assert models.skeleton(models.MODELS[name]).num_parameters() == pytest.approx(parameters, rel=0.002)


def test_a_layer_is_checked_and_a_wrong_peer_is_reported(mixture, monkeypatch):
    monkeypatch.setattr(timing, "gpu_microseconds", lambda functions, *_, **__: dict.fromkeys(functions, 5.0))
    monkeypatch.setattr(jobs, "_bytes_per_microsecond", lambda: 1e4)
    monkeypatch.setitem(contenders.CONTENDERS, "wrong", lambda experts: lambda tokens: tokens.x)
    names = ["wrong", *(name for name in contenders.CONTENDERS if name.startswith(("ours", "stock")))]
    names = [name for name in names if contenders.applies(name, mixture.format, 3)]
    records = found(jobs.LayerJob("tiny", mixture, names, [3], device="cpu"))
    failures = {keys[1]: records.pop(keys) for keys in list(records) if keys[0] == "failures"}
    assert [name.split(",")[0] for name in failures] == ["wrong"]
    row = {keys[-1]: value for keys, value in records.items()}
    assert row.keys() == {*names[1:], "experts chosen", "read", "routing"}
    text = program.report({"card": "CPU", "layer": {"tiny": {"3": row}}, "failures": failures})
    assert "| best stock / ours | 1 |" in text and "Failed: wrong" in text


def test_generate_is_checked(mixture, monkeypatch):
    monkeypatch.setattr(entry, "EVERYWHERE", True)
    setting = generate.Setting(prompt=32, tokens=4, device="cpu")
    records = found(jobs.GenerateJob("tiny", mixture, setting=setting))
    assert {keys[0] for keys in records} == {"generate"} and ("generate", "tiny", "tokens_per_second") in records
