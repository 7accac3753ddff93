import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from benchmarks import cases, checks, report, run
from benchmarks.models.steps import DecodeJob, GraphedDecodeJob, PrefillJob, TrainingJob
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
from benchmarks.targets import judge
from benchmarks.train_step import TrainStepJob


def timing(op="rms_norm", variant="", tokens=LARGE, ours=100.0, copy=100.0, peer=100.0, group="inference", **rest):
    copies, peers = {"clone": 2 * copy, "elementwise copy": copy}, {"slow": 2 * peer, "fast": peer}
    return OpTiming(group, op, variant, tokens, ours, copies, peers, bytes_moved=1000, **rest)


def timing_of(name, setting=LARGE, **rest):
    """Goes through the real case, so that a target cannot lose its case to a new name."""
    case = cases.CASES[name]
    assert setting in case.settings([SMALL, MEDIUM, LARGE])
    return timing(case.ours[0].name, case.variant, setting, group=case.group, **rest)


def around(name, setting=LARGE, **bound):
    """Timings just above and just below a bound on the copy's or the peer's time."""
    ((which, us),) = bound.items()
    return [timing_of(name, setting, **{which: us + step}) for step in (0.1, -0.1)]


def both_ways(peers):
    return replace(timing_of("qk_norm_rope:with-backward"), peers=peers)


def step(times, peak_bytes=None):
    return WallTiming(TrainStepJob.name, times, peak_bytes=peak_bytes or {})


def model_times(job, ours, peer, bound):
    assert {ours, peer} <= set(job.forms)
    return [WallTiming(job.name, {ours: 100, peer: bound + step}) for step in (0.1, -0.1)]


@pytest.fixture
def small_cpu_inputs(monkeypatch):
    maps = cases.inputs.maps
    monkeypatch.setattr(cases.inputs, "DEVICE", "cpu")
    monkeypatch.setattr(cases.inputs, "maps", lambda shape, layout: maps([min(size, 7) for size in shape], layout))


def results_of(*records):
    results = Results("Some card", {"torch": "0"})
    for record in records:
        results.add(record)
    return results


@pytest.mark.parametrize(
    ("target", "just_met", "just_missed"),
    [
        ("SwiGLU, quantize, of copy", timing(copy=95.1), timing(copy=94.9)),
        ("the same, over", timing(ours=101.9), timing(ours=102.1)),
        ("dequantize, of copy", timing("swiglu_nvfp4", copy=90.1), timing("swiglu_nvfp4", copy=89.9)),
        ("quantize_nvfp4 over", timing("quantize_nvfp4", peer=401), timing("quantize_nvfp4", "swizzled", peer=399)),
        ("RoPE over", timing("apply_rope", peer=111), timing("apply_rope_table_inplace", peer=109)),
        ("other widths", timing(variant="width128", copy=86), timing(variant="width576", copy=84)),
        ("quantizers, of copy", timing("quantize_mxfp4", copy=95.1), timing("quantize_fp8", "128x128", copy=94.9)),
        ("quantizers, over", timing("quantize_fp8", ours=101.9), timing("quantize_mxfp8", "swizzled", ours=102.1)),
        ("other FP8", timing("swiglu_mxfp8", copy=90.1), timing("quantize_block_scaled", "256", copy=89.9)),
        ("norm_fp8 over", *(timing("fused_add_rms_norm_fp8", peer=us) for us in (126, 124))),
        ("swiglu_fp8 over", *(timing("swiglu_fp8", peer=us) for us in (171, 169))),
        ("plain NVFP4", *(timing("quantize_nvfp4", "mse", peer=us) for us in (101, 99))),
        ("squared error", *(timing("quantize_nvfp4", "mse", squared_error=share) for share in (0.79, 0.81))),
        ("FP8 block", *(WallTiming("block prefill", {"FP8 compiled": 100, "twin compiled": us}) for us in (136, 134))),
        ("16 tokens:", timing(tokens=SMALL), timing(tokens=SMALL, peer=99.9)),
        ("2048 tokens", timing(tokens=MEDIUM), timing(tokens=MEDIUM, ours=None)),
        ("memory beyond", timing(scratch_bytes=4), timing(scratch_bytes=400)),
        ("F.rms_norm", *(WallTiming("host", {OURS: us, "F.rms_norm": 10}) for us in (15, 15.1))),
        ("quack's", *(WallTiming("host", {OURS: us, "quack": 50, "quack forward only": 20}) for us in (19, 20))),
        ("block decode", *(WallTiming("block decode", {"ours eager": 100, "twin eager": us}) for us in (141, 139))),
        ("first call", FirstCall(1.0, 1, []), FirstCall(1.0, 1, ["kernel.o"])),
        ("first call", FirstCall(1.0, 1, []), FirstCall(1.0, 0, [])),
        ("pools of 7x7", *around("global_max_pool:1024x2048x7x7", CHANNELS_LAST, copy=80)),
        ("pools of 7x7", *around("global_lp_pool:1024x2048x7x7-p1", CONTIGUOUS, copy=80)),
        ("contiguous average", *around("global_avg_pool:1024x2048x7x7", CONTIGUOUS, peer=250)),
        ("pools of 56x56", *around("global_lp_pool:256x256x56x56", CONTIGUOUS, copy=85)),
        ("pools of 56x56", *around("global_avg_pool:8x3x2048x2048", CHANNELS_LAST, copy=85)),
        ("lp_normalize of rows", *around("lp_normalize:width128", copy=95)),
        ("lp_normalize of channels", *around("lp_normalize:64x512x64x64", CONTIGUOUS, copy=70)),
        ("faithful", *around("l2_normalize_faithful:width4096", copy=85)),
        ("every Lp norm", *around("global_max_pool:1x2048x7x7", CONTIGUOUS, peer=98)),
        ("every Lp norm", *around("lp_normalize:width4096", SMALL, peer=98)),
        ("RMSNorm backward, of copy", *around("rms_norm_backward:residual", copy=90)),
        ("without a residual", *around("rms_norm_backward", peer=110)),
        *(("qk_norm_rope, of copy", *around(name, copy=90)) for name in ("swiglu_backward", "apply_rope_backward")),
        *(("qk_norm_rope, over", *around(name, peer=98)) for name in ("qk_norm_rope", "apply_rope_table_backward")),
        *(("qk_norm_rope, of copy", *around(name, copy=90)) for name in ("geglu", "geglu_backward")),
        *(("qk_norm_rope, over", *around(name, peer=98)) for name in ("geglu", "geglu_backward")),
        (
            "backward, over Inductor",
            *(both_ways({"Inductor": 200, "Inductor too": us, "Liger": 1}) for us in (131, 129)),
        ),
        ("step, eager, over the eager", *(step({"ours eager": 100, "twin eager": us}) for us in (121, 119))),
        ("eager, over Liger", *(step({"ours eager": 100, "Liger": us}) for us in (100, 99))),
        ("step, compiled", *(step({"ours compiled": 100, "twin compiled": us}) for us in (100, 99))),
        ("peak, eager", *(step({}, {"ours eager": peak, "twin eager": 100}) for peak in (80, 81))),
        ("peak, compiled", *(step({}, {"ours compiled": peak, "twin compiled": 100}) for peak in (100, 101))),
        ("decode over stock", *model_times(DecodeJob, "ours patched", "stock", 130)),
        ("decode over Liger", *model_times(DecodeJob, "ours patched", "Liger", 100)),
        ("prefill over stock", *model_times(PrefillJob, "ours patched", "stock", 115)),
        ("prefill over Liger", *model_times(PrefillJob, "ours patched", "Liger", 100)),
        ("training over stock", *model_times(TrainingJob, "ours patched", "stock", 115)),
        ("training over Liger", *model_times(TrainingJob, "ours patched", "Liger with its unfused loss", 100)),
        ("backend's prefill", *model_times(PrefillJob, "ours compiled", "Inductor", 100)),
        ("graphed decode", *model_times(GraphedDecodeJob, "ours compiled", "Inductor", 100)),
        ("FP8 prefill", *model_times(PrefillJob, "ours FP8", "Inductor", 130)),
        ("compile time", *(WallTiming("model_compile", {OURS: us, "Inductor": 100}) for us in (119, 121))),
    ],
)
def test_targets(target, just_met, just_missed):
    def outcome(*records):
        (verdict,) = (verdict for verdict in judge(results_of(*records)) if target in verdict.target)
        return verdict.outcome

    assert outcome() == "not measured"
    assert outcome(just_met) == "met"
    assert outcome(just_missed) == "missed"


def layer(tokens, **peers):
    """Ours takes 100 us over the four weights, and the peers' last product makes up their total."""
    each = [timing_of(f"nvfp4_linear:{name}", tokens, ours=25.0) for name in LAYER_WEIGHTS]
    totals = {CUBLAS if name == "cublas" else name: us for name, us in peers.items()}
    return [replace(t, peers={who: us - 30 if t is each[-1] else 10 for who, us in totals.items()}) for t in each]


@pytest.mark.parametrize(
    "target, tokens, peer, bound",
    [
        ("16 tokens, over cuBLAS", 1, "cublas", 200),
        ("16 tokens, over quack", 16, "quack", 140),
        ("64 tokens, over cuBLAS", 64, "cublas", 130),
        ("4096 tokens, over cuBLAS", 4096, "cublas", 100 / 1.15),
    ],
)
def test_products_are_judged_by_the_whole_layer(target, tokens, peer, bound):
    def outcomes(timings):
        return {v.target.split(", ", 1)[1]: v.outcome for v in judge(results_of(*timings)) if v.values}.popitem()

    met, missed = (layer(tokens, **{peer: bound + step}) for step in (0.1, -0.1))
    assert outcomes(met)[0].endswith(target)
    assert [outcomes(each)[1] for each in (met, missed, [replace(met[0], ours=None), *met[1:]])] == [
        "met",
        "missed",
        "missed",
    ]
    assert not any(verdict.values for verdict in judge(results_of(*met[1:])))
    assert f"| {tokens} | 100.0 | {bound + 0.1:.1f} | 400.0 |" in report.markdown(results_of(*met))


def test_the_nvfp4_model_meets_the_faster_bf16_form():
    forms = {"bf16 Inductor": (200, 1000), "bf16 our backend": (140, 1000), "ours NVFP4": (100, 290)}
    records = [WallTiming("model_nvfp4_decode", {who: us}, peak_bytes={who: size}) for who, (us, size) in forms.items()]
    assert [(v.worst, v.outcome) for v in judge(results_of(*records)) if v.values] == [(1.4, "missed"), (0.29, "met")]


def test_targets_leave_out_the_search_and_the_gemm():
    slow = [timing("quantize_nvfp4", "mse", copy=50), timing("fp8_linear", tokens=SMALL, peer=50)]
    assert not any(verdict.misses for verdict in judge(results_of(*slow)))


def test_contenders_from_separate_processes_are_judged_together():
    results = results_of(WallTiming("model_compile", {"Inductor": 2e7}), WallTiming("model_compile", {OURS: 3e7}))
    assert [verdict.worst for verdict in judge(results) if verdict.values] == [1.5]
    assert "Inductor 20.0 s, ours 30.0 s" in report.markdown(results)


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
    ]


def test_skip_takes_wildcards():
    assert list(run._select(["quantize_mx*"], ["*:swizzled"], [LARGE])) == ["quantize_mxfp4", "quantize_mxfp8"]


def test_a_miss_is_not_hidden_by_another_layout():
    name = "global_max_pool:1024x2048x7x7"
    verdicts = judge(results_of(timing_of(name, CONTIGUOUS, copy=50), timing_of(name, CHANNELS_LAST)))
    assert [miss for verdict in verdicts for miss in verdict.misses] == [f"{name}, contiguous"]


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
def test_check_accepts_our_op_and_refuses_a_lost_row(case, small_cpu_inputs, monkeypatch):
    if case.group == "products":
        for name, size in (("HIDDEN", 64), ("MLP", 96), ("HEAD_DIM", 2)):
            monkeypatch.setattr(cases.inputs, name, size)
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
