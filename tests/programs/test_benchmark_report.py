import contextlib
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from benchmarks import cases, checks, report, run
from benchmarks.results import (
    CHANNELS_LAST,
    CONTIGUOUS,
    CUBLAS,
    LARGE,
    LAYER_WEIGHTS,
    MEDIUM,
    OURS,
    SMALL,
    FirstCall,
    OpTiming,
    Results,
    WallTiming,
)


def timing(op="rms_norm", variant="", tokens=LARGE, ours=100.0, copy=100.0, peer=100.0, group="inference", **rest):
    copies, peers = {"clone": 2 * copy, "elementwise copy": copy}, {"slow": 2 * peer, "fast": peer}
    return OpTiming(group, op, variant, tokens, ours, copies, peers, bytes_moved=1000, **rest)


def timing_of(name, setting=LARGE, **rest):
    """Goes through the real case, so that a table cannot lose its case to a new name."""
    case = cases.CASES[name]
    assert setting in case.settings([SMALL, MEDIUM, LARGE])
    return timing(case.ours[0].name, case.variant, setting, group=case.group, **rest)


@pytest.fixture
def small_cpu_inputs(monkeypatch):
    maps, attention = cases.inputs.maps, cases.inputs.attention
    monkeypatch.setattr(cases.inputs, "DEVICE", "cpu")
    monkeypatch.setattr(cases.inputs, "maps", lambda shape, layout: maps([min(size, 7) for size in shape], layout))
    monkeypatch.setattr(cases.inputs, "attention", lambda batch, keys, *sizes: attention(min(batch, 2), 24, *sizes))


@pytest.fixture
def small_weights(monkeypatch):
    for name, size in (("HIDDEN", 64), ("MLP", 96), ("HEAD_DIM", 2)):
        monkeypatch.setattr(cases.inputs, name, size)


def results_of(*records):
    results = Results("Some card", {"torch": "0"})
    for record in records:
        results.add(record)
    return results


@pytest.mark.parametrize("prefix", ["fused_linear:nvfp4-", "fused_linear:bf16-"])
def test_a_layer_sums_those_who_have_all_four_times(prefix):
    layer = [timing_of(prefix + name, 16, ours=25.0, copy=20.0) for name in LAYER_WEIGHTS]
    layer = [replace(each, peers={CUBLAS: 10.0 * at + 35}) for at, each in enumerate(layer)]
    layer[0].peers["partial"] = 1.0
    for render in (report.markdown, report.summary):
        assert render(results_of(*layer)).count("| 16 | 100.0 | 200.0 | 80.0 | 2.00x |") == 1
        assert "summed" not in render(results_of(*layer[1:]))
    assert "| 16 | 200.0 | 80.0 | - |" in report.markdown(results_of(replace(layer[0], ours=None), *layer[1:]))


def test_contenders_from_separate_processes_are_reported_together():
    results = results_of(WallTiming("model_compile", {"Inductor": 2e7}), WallTiming("model_compile", {OURS: 3e7}))
    assert "Inductor 20.0 s, ours 30.0 s" in report.markdown(results)


def test_the_report_gives_the_error_of_the_scale_search():
    results = results_of(timing_of("quantize_nvfp4:mse", squared_error=0.74))
    assert "`quantize_nvfp4:mse`, 16384 tokens: 0.740 of" in report.markdown(results)


def test_the_model_jobs_take_turns_on_the_card(monkeypatch, tmp_path):
    waves = []
    monkeypatch.setattr(run.os, "environ", dict(run.os.environ))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "Some card")
    monkeypatch.setattr(run.workers, "run", lambda jobs, *_: waves.append([job.name for job in jobs]) or [])
    run.run(tmp_path / "results.json", ["block", "model_*"], ["model_decode"], [LARGE], "usual")
    assert [wave for wave in waves if wave] == [
        ["block"],
        ["model_prefill", "model_graphed_decode"],
        ["model_training", "model_compile", "model_compile"],
        ["model_nvfp4_decode"] * 3,
        ["model_fused_loss"],
        ["model_lora"],
        ["model_lora_memory", "model_fp8_training"],
        ["model_load"],
    ]


def test_skip_takes_wildcards():
    assert list(run._select(["quantize_mx*"], ["*:swizzled"], [LARGE])) == ["quantize_mxfp4", "quantize_mxfp8"]


def test_only_takes_groups_and_tokens_leave_fixed_shapes_alone():
    chosen = run._select(["vision", "embeddings"], [], [MEDIUM])
    assert {cases.CASES[name].group for name in chosen} == {"vision", "embeddings"}
    assert chosen["lp_normalize:width128"] == [MEDIUM]
    assert chosen["global_avg_pool:1x2048x7x7"] == [CONTIGUOUS, CHANNELS_LAST]
    assert "lp_normalize:width4096-p1" not in chosen


def test_search_lowers_the_squared_error(small_cpu_inputs):
    case = cases.CASES["quantize_nvfp4:mse"]
    inputs = case.inputs(16)
    assert case.squared_error(case.formula(*inputs), inputs) == 1
    assert case.squared_error(case.ours[0].load()(*inputs), inputs) < 0.8


def test_only_our_failures_fail_the_run():
    assert not results_of(timing(failures={"quack": "not installed"})).ours_failed
    assert results_of(timing(ours=None, failures={OURS: "wrong"})).ours_failed


def test_summary_stays_short_when_much_fails():
    records = [
        timing(form.name, case.variant, setting, group=case.group, failures={"peer": f"{case.name} {setting} " * 30})
        for case in cases.CASES.values()
        for form in case.ours
        for setting in case.settings([SMALL, MEDIUM, LARGE])
    ]
    assert len(report.summary(results_of(*records))) < 9000


def test_report_redraws_saved_results(tmp_path):
    pytest.importorskip("matplotlib")
    pool = timing_of("global_avg_pool:1x2048x7x7", CHANNELS_LAST)
    results = results_of(timing(ours=50.0), pool, WallTiming("host", {OURS: 1.0}), FirstCall(1.0, 1, []))
    results.save(tmp_path / "results.json")
    assert Results.load(tmp_path / "results.json") == results
    command = [sys.executable, "-m", "benchmarks", "--report", tmp_path / "results.json"]
    subprocess.run(command, cwd=Path(__file__).parents[2], check=True)
    assert "| `rms_norm` | 50.0 | 100.0 | 200.0% | 2.00x |" in (tmp_path / "results.md").read_text()
    assert (tmp_path / "results.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("case", cases.CASES.values(), ids=cases.CASES)
def test_check_accepts_our_op_and_refuses_a_lost_row(case, small_cpu_inputs, request):
    if case.group == "decoding":
        request.getfixturevalue("small_weights")
    inputs = case.inputs(case.only_at[-1] if case.group == "vision" else 5)
    for form in case.ours:
        outputs = checks.as_tuple(form.load()(*(tensor.clone() for tensor in inputs)))
        case.verify(form, outputs, inputs)
        torch.atleast_1d(outputs[0])[-1].zero_()
        with pytest.raises(checks.WrongOutputError):
            case.verify(form, outputs, inputs)


@pytest.mark.parametrize("name", ["rms_norm_backward", "lp_normalize_backward:width4096"])
def test_check_refuses_a_norm_gradient_without_its_reduction(name, small_cpu_inputs):
    case = cases.CASES[name]
    grad_y, x, *weight = inputs = case.inputs(5)
    scale = weight[0] / x.square().mean(-1, keepdim=True).sqrt() if weight else 1 / x.norm(dim=-1, keepdim=True)
    with pytest.raises(checks.WrongOutputError):
        case.verify(case.ours[0], (grad_y * scale, *case.formula(*inputs)[1:]), inputs)


def test_only_our_faithful_norm_is_checked_to_the_bit(small_cpu_inputs):
    case = cases.CASES["l2_normalize_faithful:width4096"]
    inputs = case.inputs(5)
    y = case.ours[0].load()(*inputs)
    y.view(torch.int16)[3, 7] ^= 1
    case.verify(case.peers[0], (y,), inputs)
    with pytest.raises(checks.WrongOutputError):
        case.verify(case.ours[0], (y,), inputs)


@pytest.mark.parametrize(
    "name", [name for name, case in cases.CASES.items() if case.ours[0].name in ("fused_linear", "sample_tokens")]
)
def test_the_peers_of_a_decoding_step_pass_the_check(name, small_cpu_inputs, small_weights):
    pytest.importorskip("transformers")
    case = cases.CASES[name]
    inputs = case.inputs(3)
    for peer in case.peers:
        arguments = [tensor.clone() for tensor in peer.arguments(inputs)]
        case.verify(peer, checks.as_tuple(peer.load()(*arguments)), inputs)


@pytest.mark.parametrize("tokens", [1, 4])
def test_cudnns_arguments_describe_the_same_attention(tokens, small_cpu_inputs, monkeypatch):
    monkeypatch.setattr(cases.attention, "sdpa_kernel", lambda backend: contextlib.nullcontext())
    case = cases.CASES["decode_attention:1x8192"]
    inputs = case.inputs(tokens)
    for peer in case.peers[1:]:
        case.verify(peer, peer.load()(*peer.arguments(inputs)), inputs)


def test_check_refuses_attention_that_leaves_the_cache_alone(small_cpu_inputs):
    case = cases.CASES["decode_attention:1x1024"]
    inputs = case.inputs(1)
    with pytest.raises(checks.WrongOutputError, match="output 1"):
        case.verify(case.ours[0], (case.formula(*inputs), *inputs[1:3]), inputs)


def test_check_refuses_a_sampler_that_ignores_its_noise(small_cpu_inputs):
    case = cases.CASES["sample_tokens:top-p"]
    inputs = case.inputs(4)
    _, noise = case.ours[0].load()(*inputs)
    with pytest.raises(checks.WrongOutputError, match="noise"):
        case.verify(case.ours[0], (case.formula(*inputs), noise), inputs)
