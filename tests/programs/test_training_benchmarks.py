"""The jobs' checks and steps, on a tiny model on the CPU. The peers need a GPU."""

import pytest
import torch

import torch_blockops
from benchmarks import timing
from benchmarks.models import fine_tuning, llama, loading

pytest.importorskip("peft")
pytestmark = pytest.mark.full

SIZES = {"vocab_size": 96, "hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1}


@pytest.fixture(autouse=True)
def tiny_and_on_the_cpu(monkeypatch):
    config = llama.CONFIG | SIZES | {"num_attention_heads": 2, "num_key_value_heads": 1, "initializer_range": 0.05}
    for name, value in {"CONFIG": config, "DEVICE": "cpu", "TOKENS": 32, "VOCABULARY": 96}.items():
        monkeypatch.setattr(llama, name, value)
    monkeypatch.setattr(fine_tuning, "_ALL_LAYERS", 2)
    monkeypatch.setattr(loading, "_LAYERS", 2)
    monkeypatch.setattr(timing, "_orders", lambda names, _: [names])
    for name in ("synchronize", "memory_allocated", "max_memory_allocated", "reset_peak_memory_stats"):
        monkeypatch.setattr(torch.cuda, name, lambda: 0)


def measured(job):
    list(job.prepare())
    (result,) = job.measure()
    return result


@pytest.mark.parametrize(
    ("job", "ours"),
    [
        (fine_tuning.FusedLossJob, {"ours fused"}),
        (fine_tuning.LoraJob, {"ours fused", "ours fused, NVFP4"}),
        (fine_tuning.Fp8LayerJob, {"ours FP8"}),
    ],
)
def test_our_forms_pass_their_checks(job, ours):
    result = measured(job(True))
    assert result.failures == {} and result.times.keys() == result.peak_bytes.keys() == {"stock", "ours patched", *ours}


def test_a_wrong_gradient_is_caught(monkeypatch):
    product = torch_blockops.fp8_linear
    monkeypatch.setattr("torch_blockops.nn.fp8_training_linear.fp8_linear", lambda *a, **k: 1.2 * product(*a, **k))
    assert measured(fine_tuning.Fp8LayerJob(True)).failures.keys() == {"ours FP8"}


def test_the_whole_model_learns_and_loads(tmp_path):
    assert measured(fine_tuning.LoraMemoryJob()).times.keys() == {"ours"}
    assert len(measured(loading.LoadJob(tmp_path)).times) == 3
