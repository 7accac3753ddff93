import pytest

from benchmarks import calibration, generate


@pytest.mark.full
def test_every_phase_is_timed():
    sizes = {"vocab_size": 512, "hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
    seconds = calibration.measure(generate.Setting(layers=2, prompt=64, device="cpu", sizes=sizes), "nvfp4", 2)
    assert len(seconds) == 6 and min(seconds.values()) > 0
