import os
import zlib
from collections import defaultdict

import pytest
import torch

pytest.register_assert_rewrite("verify", "attention_steps")

# How many cases the quick tier keeps of each test whose id holds one of these, by the first that it holds. Their cases
# are slow and much alike.
QUICK_CASES = {
    "test_opcheck.py::test_opcheck[": 24,
    "test_fp8_paddle.py": 24,
    "test_compile.py::test_the_number_of_rows": 4,
    "test_compile.py::test_batch_and_length": 3,
    "test_compile.py::test_empty": 6,
    "test_sharding.py": 16,
    "test_kernel_builds.py::test_the_number_of_rows": 2,
    "test_kernel_builds.py::test_every_sample": 6,
    "test_kernel_builds.py::test_builds_for_other": 10,
    "test_backend.py": 1,
    "test_every_patched_family.py": 2,
    "test_recognition.py": 24,
    "tests/calibration/": 1,
    "tests/checkpoints/": 4,
    "tests/compiler/": 2,
    "tests/generation/": 3,
    "tests/models/": 3,
    "tests/programs/": 3,
    "tests/quantization/": 3,
    "tests/training/": 3,
}


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="run every test, and not only the quick tier")


def pytest_configure(config):
    config.addinivalue_line("markers", "xdist_group(name): runs on one worker under --dist loadgroup")
    if "PYTEST_XDIST_WORKER" in os.environ:
        torch.set_num_threads(1)  # the workers already fill the cores


def beyond_the_quick_tier(items):
    """A hash of their ids picks the cases, so every run and every worker has the same."""
    beyond, cases = {item for item in items if item.get_closest_marker("full")}, defaultdict(list)
    for item in items:
        most = next((most for part, most in QUICK_CASES.items() if part in item.nodeid), None)
        if most and item not in beyond:
            cases[item.function, bool(item.get_closest_marker("gpu")), most].append(item)
    for (*_, most), alike in cases.items():
        beyond.update(sorted(alike, key=lambda item: zlib.crc32(item.name.encode()))[most:])
    return beyond


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--full"):
        beyond = beyond_the_quick_tier(items)
        config.hook.pytest_deselected(items=list(beyond))
        items[:] = [item for item in items if item not in beyond]
    if torch.cuda.is_available():
        return
    for item in items:
        if item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def return_gpu_memory():
    """Sixteen workers that each keep the memory of their largest test would fill an 80 GB card."""
    yield
    if torch.cuda.is_initialized() and torch.cuda.memory_reserved() - torch.cuda.memory_allocated() > 2**29:
        torch.cuda.empty_cache()


@pytest.fixture
def dirty_allocations():
    """In deterministic mode `torch.empty` fills memory with NaN, or the largest integer."""
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(before)


def pytest_make_parametrize_id(val):
    if isinstance(val, torch.dtype):
        return str(val).removeprefix("torch.")
    if isinstance(val, tuple) and all(isinstance(size, int) for size in val):
        return "x".join(map(str, val)) or "scalar"
    return None
