"""Has FP8 layers choose their product on the CPU as they do on a GPU."""

from torch_blockops.nn import fp8_linear


def choose_as_on_a_gpu(monkeypatch, multiplies_fp8=True):
    monkeypatch.setattr(fp8_linear, "UNROUNDED_ON", ("cuda", "cpu"))
    monkeypatch.setattr(fp8_linear, "has_blockwise_gemm", lambda index: multiplies_fp8)
