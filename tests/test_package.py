import importlib.util
import subprocess
import sys
import textwrap
import warnings
from pathlib import Path

import pytest
import torch
from op_inputs import make_inputs
from verify import verify

import torch_blockops
from torch_blockops import __main__, gpu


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


def test_patch_does_not_import_the_dsl(device):
    pytest.importorskip("transformers")
    script = f"""
        import sys, torch, torch_blockops, transformers
        sizes = dict(vocab_size=8, hidden_size=64, num_attention_heads=2, num_hidden_layers=1, intermediate_size=64)
        config = transformers.MixtralConfig(num_key_value_heads=2, **sizes)
        model = transformers.MixtralForCausalLM(config).to("{device}", torch.bfloat16)
        if not model.lm_head.weight.is_cuda:
            # Without a GPU, the weights only claim to be on one.
            torch.nn.Parameter.is_cuda = True
        torch_blockops.patch(model)
        print(sorted({{"cutlass", "cute_kernels"}} & set(sys.modules)))
    """
    assert python("-c", textwrap.dedent(script)).strip() == "[]"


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


@pytest.mark.parametrize(
    "pytorch, dsl, driver, words",
    [
        (13, 13, (13, 0), []),
        (12, 12, (12, 9), []),
        (12, 13, (13, 1), []),
        (None, 12, None, []),
        (13, None, (13, 0), []),
        (13, 12, (13, 0), ["nvidia-cutlass-dsl[cu13]"]),
        (13, 12, None, ["nvidia-cutlass-dsl[cu13]"]),
        (12, 12, (12, 8), ["DSL is built for CUDA 12 and needs driver 575.51.03"]),
        (13, 12, (12, 4), ["PyTorch is built for CUDA 13 and needs driver 580", "only CUDA 12.4"]),
    ],
)
def test_which_versions_of_cuda_go_together(pytorch, dsl, driver, words):
    found = list(__main__.mismatches(pytorch, dsl, driver))
    assert len(found) == len(words) and all(map(str.__contains__, found, words))


def test_the_report_names_a_mismatch(monkeypatch, capsys):
    device = pytest.importorskip("cute_kernels.runtime.device")
    monkeypatch.setattr(device, "compiler_cuda", lambda: (12, 9))
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(__main__, "_driver_cuda", lambda: (13, 1))
    monkeypatch.setattr(sys, "argv", ["torch_blockops"])
    __main__.main()
    assert "\nmismatch: PyTorch is built for CUDA 13, but the CuTe DSL has only" in capsys.readouterr().out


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


@pytest.mark.parametrize("capability", [(8, 7), (8, 8), (10, 3), (10, 7), (11, 0), (12, 1), (13, 0)])
def test_a_gpu_takes_the_kernels_just_if_they_compile_for_it(capability, turing_gpu, monkeypatch, tmp_path):
    from compile_only import cache, kernels_of

    (kernel,) = kernels_of("swiglu", *make_inputs("swiglu", "cpu"), 10 * capability[0] + capability[1])
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: capability)
    if gpu.obstacle(0) is None:
        cache._compile(kernel, tmp_path / "kernel.o")
        return
    with pytest.raises(Exception, match=kernel.architecture.name):
        cache._compile(kernel, tmp_path / "kernel.o")
    with pytest.warns(UserWarning, match="reference: .* cannot compile for compute capability") as caught:
        assert [gpu.runs_kernels(0), gpu.runs_kernels(0)] == [False, False]
    assert len(caught) == 1


@pytest.mark.gpu
def test_an_unsupported_gpu_runs_the_reference(turing_gpu, monkeypatch):
    monkeypatch.setattr(gpu.kernels.rowwise, "launch", None)
    with pytest.warns(UserWarning, match="reference"):
        # No other test has this shape, so there is no recorded launch to repeat.
        verify("rms_norm_nvfp4", *make_inputs("rms_norm_nvfp4", "cuda", (23, 48)))
