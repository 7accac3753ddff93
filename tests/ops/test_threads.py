"""A new thread has no CUDA context, and a kernel that makes TMA tensor maps without one aborts the process."""

import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest


@pytest.mark.gpu
def test_every_op_can_be_a_threads_first_cuda_call():
    script = Path(__file__).parents[1] / "support" / "in_new_threads.py"
    result = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert result.returncode == 0, f"{result.stdout[-300:]}\n{result.stderr[-3000:]}"


@pytest.fixture
def device_with_fake_driver(monkeypatch):
    pytest.importorskip("cutlass")
    from cute_kernels.runtime import device

    def answer(reference, value):
        reference._obj.value = value
        return 0

    fake = mock.Mock(current=None)
    fake.cuCtxGetCurrent = lambda context: answer(context, fake.current)
    fake.cuDeviceGet = answer
    fake.cuDevicePrimaryCtxRetain = lambda context, handle: answer(context, 100 + handle.value)
    fake.cuCtxSetCurrent = lambda context: setattr(fake, "current", context.value) or 0
    monkeypatch.setattr(device, "_driver", lambda: fake)
    monkeypatch.setattr(device, "_primary_context", device._primary_context.__wrapped__)
    return device


def test_a_thread_gets_the_primary_context_only_if_it_has_none(device_with_fake_driver):
    device = device_with_fake_driver
    for index in (3, 0):
        device.bind_context(index)
        assert device._driver().current == 103


def test_a_failure_of_the_driver_raises(device_with_fake_driver):
    device = device_with_fake_driver
    device._driver().cuDeviceGet = lambda handle, index: 101
    with pytest.raises(RuntimeError, match="error 101"):
        device.bind_context(0)
