"""`python -m benchmarks.products`, on the CPU and with a clock that counts rows."""

import copy
import sys
from dataclasses import replace

import pytest
import torch

from benchmarks import timing
from benchmarks.products import __main__ as command
from benchmarks.products import jobs, report, weights
from benchmarks.products.contenders import CONTENDERS
from benchmarks.products.results import BASELINE, Results, Timing
from benchmarks.results import LAYER_WEIGHTS

OWN = [name for name in CONTENDERS if name.split(":")[0] in ("cublas", "ours", "decode", "copy")]


@pytest.fixture
def measured(monkeypatch):
    monkeypatch.setitem(weights.MODELS, "tiny", dict.fromkeys(LAYER_WEIGHTS, (256, 128)))
    monkeypatch.setattr(timing, "set_count", lambda size: 2)
    monkeypatch.setattr(jobs, "Clock", lambda: lambda copies, x: (float(len(x)), copies[-1](x)))

    def measure(*names):
        job, results = jobs.ProductsJob(names, ["tiny"], [1, 5], device="cpu"), Results("Some card", {})
        for record in (*job.prepare(), *job.measure()):
            results.add(record)
        return results

    return measure


def test_each_of_our_own_is_right_and_summed(measured):
    results = measured(*OWN)
    assert not results.failures
    assert results.layer("tiny") == {name: {1: 4} if "copy" in name else {1: 4, 5: 20} for name in OWN}


def test_a_wrong_or_broken_contender_is_reported_and_stops_no_other(measured, monkeypatch):
    def loses_a_row(weight, rows):
        product = CONTENDERS[BASELINE].build(weight, rows)
        return lambda x: product(x) * (torch.arange(len(x)) != 3)[:, None]

    monkeypatch.setitem(CONTENDERS, "humming:nvfp4", replace(CONTENDERS["humming:nvfp4"], build=loses_a_row))
    monkeypatch.setitem(CONTENDERS, "quack:nvfp4", replace(CONTENDERS["quack:nvfp4"], build=lambda *_: 1 / 0))
    results = measured("quack:nvfp4", "humming:nvfp4", BASELINE)
    assert results.layer("tiny") == {"humming:nvfp4": {1: 4}, BASELINE: {1: 4, 5: 20}}
    text = report.markdown(results)
    assert "`humming:nvfp4`: tiny qkv, 5 rows: wrong" in text and "ZeroDivisionError" in text


@pytest.mark.parametrize("name", [name for name in OWN if "copy" not in name])
def test_a_copy_has_weights_of_its_own(name):
    weight, x = weights.random_weight(CONTENDERS[name].format, 128, 128, "cpu"), torch.randn(1, 128).bfloat16()
    first = CONTENDERS[name].build(weight, [1])
    second = copy.deepcopy(first)
    (first.args[0] if name == BASELINE else weight.data).view(torch.uint8).zero_()
    assert second(x).any() and not first(x).any()


def test_the_jobs_share_out_every_product_once():
    work = jobs.jobs(["ours:nvfp4"], ["llama3-8b", "qwen3-4b"], command.ROWS, True)
    points = [(shape, rows) for job in work for shape, own in job.own_rows().items() for rows in own]
    assert len(work) > 1 and len(points) == len(set(points)) == 8 * len(command.ROWS)


@pytest.mark.full
def test_saved_results_give_a_table_and_a_plot(tmp_path, monkeypatch):
    pytest.importorskip("matplotlib")
    results = Results("Some card", {"torch": "0"})
    times = {BASELINE: 40, "ours:mxfp4": 10, "humming:mxfp4": 15, "triton_kernels:mxfp4": 30, "copy:mxfp4": 8}
    for name, time in (times | {"humming:nvfp4": 1}).items():
        for product in LAYER_WEIGHTS:
            results.add(Timing("llama3-8b", name, product, {1: time, 16: 2 * time}))
    results.save(tmp_path / "products.json")
    monkeypatch.setattr(sys, "argv", ["products", "--report", str(tmp_path / "products.json")])
    assert command.main() == 0
    text = (tmp_path / "products.md").read_text()
    assert "| 16 | 320.0 | 80.0 | 120.0 | 240.0 | 8.0 |" in text and "| 16 | 4.00x / 1.50x |" in text
    assert (tmp_path / "products.png").read_bytes().startswith(b"\x89PNG")


def test_a_name_that_matches_nothing_is_refused():
    assert command.chosen(["*:fp8"]) == ["ours:fp8", "humming:fp8", "copy:fp8"]
    with pytest.raises(ValueError, match="'marlin' matches none"):
        command.chosen(["marlin"])
