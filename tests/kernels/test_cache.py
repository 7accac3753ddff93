import dataclasses
import multiprocessing
import shutil
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import torch
from op_inputs import make_inputs
from verify import verify

cutlass = pytest.importorskip("cutlass")

from compile_only import forget_plans, kernels_of  # noqa: E402

from cute_kernels.runtime import cache, device  # noqa: E402


def small_kernel():
    (kernel,) = kernels_of("swiglu", *make_inputs("swiglu", "cpu"))
    return kernel


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("BLOCKOPS_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(cache, "_LOADED", {})
    return tmp_path / "cache"


@pytest.fixture
def compiles():
    with mock.patch.object(cache, "_compile", wraps=cache._compile) as spy:
        yield spy


def load_afresh(kernel):
    cache._LOADED.clear()
    return cache.load(kernel)


def assert_is_a_launcher(function):
    with pytest.raises(TypeError, match="Expects 2 parameters"):
        function()


def test_a_second_load_comes_from_disk(compiles):
    for _ in range(2):
        assert_is_a_launcher(load_afresh(small_kernel()))
    assert compiles.call_count == 1


@pytest.mark.parametrize(
    "damage",
    [lambda whole: whole[: len(whole) // 2], lambda whole: b"", lambda whole: whole[:999] + b"?" * 9 + whole[1008:]],
    ids=["truncated", "empty", "overwritten"],
)
def test_a_damaged_entry_is_compiled_again_and_mended(damage, compiles):
    kernel = small_kernel()
    cache.load(kernel)
    entry = cache.entry_path(kernel)
    entry.write_bytes(damage(entry.read_bytes()))
    for _ in range(2):
        assert_is_a_launcher(load_afresh(kernel))
    assert compiles.call_count == 2


def test_a_folder_that_cannot_be_written_only_warns(folder, monkeypatch):
    # Permissions do not stop root, but a file in the folder's place does.
    folder.touch()
    monkeypatch.setenv("BLOCKOPS_CACHE_DIR", str(folder / "inside"))
    with pytest.warns(UserWarning, match="cannot write to the kernel cache.*BLOCKOPS_CACHE_DIR"):
        assert_is_a_launcher(cache.load(small_kernel()))


def test_a_failed_compile_raises_and_leaves_nothing(folder, compiles):
    compiles.side_effect = RuntimeError("no good")
    with pytest.raises(RuntimeError, match="no good"):
        cache.load(small_kernel())
    assert not list(folder.glob("*"))


def test_the_key_follows_architecture_version_and_source(monkeypatch, tmp_path):
    kernel = small_kernel()
    entries = [
        cache.entry_path(kernel),
        cache.entry_path(dataclasses.replace(kernel, architecture=device.Architecture(80))),
    ]
    monkeypatch.setattr(cutlass, "__version__", "99.0")
    entries.append(cache.entry_path(kernel))

    copy = shutil.copytree(Path(cache.__file__).parents[1], tmp_path / "cute_kernels")
    monkeypatch.setattr(cache, "__file__", str(copy / "runtime" / "cache.py"))
    monkeypatch.setattr(cache, "_source_digest", cache._source_digest.__wrapped__)
    assert cache.entry_path(kernel) == entries[-1]
    with (copy / "core" / "ptx.py").open("a") as source:
        source.write("\n")
    entries.append(cache.entry_path(kernel))
    assert len(set(entries)) == 4


def test_eight_threads_on_a_cold_cache_compile_once(compiles):
    with ThreadPoolExecutor(8) as pool:
        (function,) = set(pool.map(cache.load, [small_kernel()] * 8))
    assert_is_a_launcher(function)
    assert compiles.call_count == 1


def load_in_step(kernel, barrier):
    barrier.wait(timeout=300)
    assert_is_a_launcher(cache.load(kernel))
    if torch.cuda.is_available():
        verify("swiglu", *make_inputs("swiglu", "cuda"))


@pytest.mark.full
def test_eight_processes_on_a_cold_cache_leave_whole_entries(folder, compiles):
    kernel, context = small_kernel(), multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(8, context) as pool:
        list(pool.map(load_in_step, [kernel] * 8, [manager.Barrier(8)] * 8))
    assert {path.suffix for path in folder.iterdir()} == {".o"}
    assert_is_a_launcher(cache.load(kernel))
    assert compiles.call_count == 0


@pytest.mark.gpu
def test_eight_threads_launch_from_a_cold_cache():
    forget_plans()
    calls = [make_inputs("rms_norm", "cuda", (rows, 1000)) for rows in range(1, 9)]
    with ThreadPoolExecutor(8) as pool:
        assert len(list(pool.map(lambda call: verify("rms_norm", *call), calls))) == 8


@pytest.mark.gpu
def test_a_new_process_runs_from_the_cache_without_compiling():
    run = "import op_inputs, verify; verify.verify('rms_norm', *op_inputs.make_inputs('rms_norm', 'cuda'))"
    without_a_compiler = "import cutlass.cute; cutlass.cute.compile = None; "
    paths = f"import sys; sys.path.append({str(Path(__file__).parents[1] / 'support')!r}); "
    for script in (run, without_a_compiler + run):
        subprocess.run([sys.executable, "-c", paths + script], check=True)
