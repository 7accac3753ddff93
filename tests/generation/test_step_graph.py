"""When a step runs eagerly, is captured or is replayed. A stand-in takes the place of the capture itself."""

import types

import pytest
import torch

from torch_blockops.generation import cuda, refusal


@pytest.fixture
def history(monkeypatch):
    """Run a step under each key in turn. A capture under the key "!" fails."""
    events = []

    def capture(self, step):
        events.append("capture")
        if self._key == "!":
            raise RuntimeError("on purpose")
        self._graph, self._is_captured = types.SimpleNamespace(replay=lambda: events.append("replay")), True

    def run(keys):
        graph = cuda.StepGraph(torch.device("cpu"))
        for key in keys:
            graph.select(key)
            graph.run(lambda: events.append("eager"))
        return " ".join(events)

    monkeypatch.setattr(torch.cuda, "Stream", lambda device: None)
    monkeypatch.setattr(cuda.StepGraph, "_capture", capture)
    monkeypatch.setattr(refusal, "_REPORTED", set())
    return run


def test_a_graph_is_never_replayed_under_another_key(history):
    assert history("aaabaa") == "eager capture replay replay eager eager capture replay"


def test_a_failed_capture_loses_no_step_and_is_not_tried_again(history, caplog):
    assert history("!!!aa") == "eager capture eager eager eager capture replay"
    assert "without a CUDA graph, since capture failed: on purpose" in caplog.text
