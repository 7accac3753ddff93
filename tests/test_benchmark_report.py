import subprocess
import sys
from pathlib import Path

import pytest
import torch

from benchmarks import cases, checks, report, run
from benchmarks.results import LARGE, MEDIUM, OURS, SMALL, FirstCall, OpTiming, Results, WallTiming
from benchmarks.targets import judge


def timing(op="rms_norm", variant="", tokens=LARGE, ours=100.0, copy=100.0, peer=100.0, **rest):
    copies, peers = {"clone": 2 * copy, "elementwise copy": copy}, {"slow": 2 * peer, "fast": peer}
    return OpTiming(op, variant, tokens, ours, copies, peers, bytes_moved=1000, **rest)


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
        ("16 tokens", timing(tokens=SMALL), timing(tokens=SMALL, peer=99.9)),
        ("2048 tokens", timing(tokens=MEDIUM), timing(tokens=MEDIUM, ours=None)),
        ("memory", timing(scratch_bytes=4), timing(scratch_bytes=400)),
        ("F.rms_norm", *(WallTiming("host", {OURS: us, "F.rms_norm": 10}) for us in (15, 15.1))),
        ("quack's", *(WallTiming("host", {OURS: us, "quack": 50, "quack forward only": 20}) for us in (19, 20))),
        ("decode", *(WallTiming("block decode", {"ours eager": 100, "twin eager": us}) for us in (141, 139))),
        ("first call", FirstCall(1.0, 1, []), FirstCall(1.0, 1, ["kernel.o"])),
        ("first call", FirstCall(1.0, 1, []), FirstCall(1.0, 0, [])),
    ],
)
def test_targets(target, just_met, just_missed):
    def outcome(*records):
        (verdict,) = (verdict for verdict in judge(results_of(*records)) if target in verdict.target)
        return verdict.outcome

    assert outcome() == "not measured"
    assert outcome(just_met) == "met"
    assert outcome(just_missed) == "missed"


def test_targets_leave_out_the_search_and_the_gemm():
    slow = [timing("quantize_nvfp4", "mse", copy=50), timing("fp8_linear", tokens=SMALL, peer=50)]
    assert not any(verdict.misses for verdict in judge(results_of(*slow)))


def test_skip_takes_wildcards():
    assert list(run._select(["quantize_mx*"], ["*:swizzled"], [LARGE])) == ["quantize_mxfp4", "quantize_mxfp8"]


def test_search_lowers_the_squared_error(monkeypatch):
    monkeypatch.setattr(cases.inputs, "DEVICE", "cpu")
    case = cases.CASES["quantize_nvfp4:mse"]
    inputs = case.inputs(16)
    assert case.squared_error(case.formula(*inputs), inputs) == 1
    assert case.squared_error(case.ours[0].load()(*inputs), inputs) < 0.8


def test_only_our_failures_fail_the_run():
    assert not results_of(timing(failures={"quack": "not installed"})).ours_failed
    assert results_of(timing(ours=None, failures={OURS: "wrong"})).ours_failed


def test_summary_stays_short_when_much_fails():
    records = [
        timing(form.name, case.variant, tokens, failures={"peer": f"{case.name} {tokens} " * 30})
        for case in cases.CASES.values()
        for form in case.ours
        for tokens in (SMALL, MEDIUM, LARGE)
        if case.only_at in (None, tokens)
    ]
    assert len(report.summary(results_of(*records))) < 9000


def test_report_redraws_saved_results(tmp_path):
    pytest.importorskip("matplotlib")
    results = results_of(timing(ours=50.0), WallTiming("host", {OURS: 1.0}), FirstCall(1.0, 1, []))
    results.save(tmp_path / "results.json")
    assert Results.load(tmp_path / "results.json") == results
    command = [sys.executable, "-m", "benchmarks", "--report", tmp_path / "results.json"]
    subprocess.run(command, cwd=Path(__file__).parent.parent, check=True)
    assert "| `rms_norm` | 50.0 | 100.0 | 200.0% | 2.00x |" in (tmp_path / "results.md").read_text()
    assert (tmp_path / "results.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("case", cases.CASES.values(), ids=cases.CASES)
def test_check_accepts_our_op_and_refuses_a_lost_row(case, monkeypatch):
    monkeypatch.setattr(cases.inputs, "DEVICE", "cpu")
    inputs = case.inputs(5)
    for form in case.ours:
        outputs = checks.as_tuple(form.load()(*(tensor.clone() for tensor in inputs)))
        case.verify(outputs, inputs)
        torch.atleast_1d(outputs[0])[-1].zero_()
        with pytest.raises(checks.WrongOutputError):
            case.verify(outputs, inputs)
