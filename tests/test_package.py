import importlib.util
import subprocess
import sys
import textwrap
import warnings
from pathlib import Path

import pytest
import torch
from samples import make_inputs
from verify import verify

import torch_blockops
from torch_blockops import gpu


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], check=True, stdout=subprocess.PIPE, text=True).stdout


def test_import_and_cpu_calls_start_neither_cuda_nor_the_dsl_nor_transformers():
    script = """
        import os, sys, torch
        environment = dict(os.environ)
        import torch_blockops
        torch.ops.blockops.rms_norm(torch.ones(2, 8))
        heavy = {"cutlass", "cute_kernels", "tvm_ffi", "transformers", "safetensors", "huggingface_hub"}
        loaded = {name.split(".")[0] for name in sys.modules} & heavy
        print(sorted(loaded), torch.cuda.is_initialized(), environment == dict(os.environ))
    """
    assert python("-c", textwrap.dedent(script)).strip() == "[] False True"


@pytest.mark.gpu
def test_a_child_forked_after_import_can_use_the_gpu():
    script = """
        import os, torch, torch_blockops
        if os.fork() == 0:
            print(torch_blockops.rms_norm(torch.full((1, 8), 3.0, device="cuda").half()).sum().item(), flush=True)
            os._exit(0)
        os.wait()
    """
    assert python("-c", textwrap.dedent(script)).strip() == "8.0"


def test_the_report_names_versions_path_and_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("BLOCKOPS_CACHE_DIR", str(tmp_path))
    report = python("-m", "torch_blockops")
    assert f"torch-blockops: {torch_blockops.__version__}\n" in report
    assert f"torch: {torch.__version__}\n" in report
    assert ("CuTe DSL kernels, since" if torch.cuda.is_available() else "cuda: none, since") in report
    assert (f"kernel cache: {tmp_path}\n" if importlib.util.find_spec("cutlass") else "not installed") in report


def test_it_ships_its_types():
    assert (Path(torch_blockops.__file__).parent / "py.typed").exists()


@pytest.fixture
def turing_gpu(monkeypatch):
    pytest.importorskip("cutlass")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: (7, 5))
    gpu.runs_kernels.cache_clear()
    yield
    gpu.runs_kernels.cache_clear()


def test_an_unsupported_gpu_warns_once(turing_gpu):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert [gpu.runs_kernels(0), gpu.runs_kernels(0)] == [False, False]
    (message,) = [str(warning.message) for warning in caught if "blockops" in str(warning.message)]
    assert "cuda:0 runs the slow PyTorch reference: compute capability 7.5" in message


@pytest.mark.gpu
def test_an_unsupported_gpu_runs_the_reference(turing_gpu, monkeypatch):
    monkeypatch.setattr(gpu.kernels.rowwise, "launch", None)
    with pytest.warns(UserWarning, match="reference"):
        # No other test has this shape, so there is no recorded launch to repeat.
        verify("rms_norm_nvfp4", *make_inputs("rms_norm_nvfp4", "cuda", (23, 48)))
