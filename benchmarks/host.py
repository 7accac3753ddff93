"""What a call costs on the host: in a loop, and for the first time in a process."""

import os
import pkgutil
import subprocess
import sys
import time
from pathlib import Path

import torch
import torch.nn.functional as F

from benchmarks import checks, formulas, timing
from benchmarks.cases.inputs import HIDDEN
from benchmarks.cases.inputs import norm as norm_inputs
from benchmarks.contender import describe
from benchmarks.formulas import EPS
from benchmarks.results import OURS, SMALL, FirstCall, WallTiming
from benchmarks.timing import Function
from benchmarks.workers import Job, Steps

_LIBRARIES: dict[str, tuple[str, Function]] = {
    "FlashInfer": ("flashinfer.norm:rmsnorm", lambda f: lambda x, w: f(x, w, EPS)),
    "quack": ("quack.rmsnorm:rmsnorm", lambda f: lambda x, w: f(x, w, eps=EPS)),
    "quack forward only": ("quack.rmsnorm:rmsnorm_fwd", lambda f: lambda x, w: f(x, w, eps=EPS)[0]),
}


class HostJob(Job):
    name = "host"

    def __init__(self, ours_only: bool) -> None:
        self._ours_only = ours_only
        self._functions: dict[str, Function] = {}
        self._failures: dict[str, str] = {}

    def prepare(self) -> Steps:
        import torch_blockops

        self._admit(OURS, lambda x, w: torch.ops.blockops.rms_norm(x, w, EPS))
        self._admit("torch_blockops.rms_norm", lambda x, w: torch_blockops.rms_norm(x, w, EPS))
        self._admit("F.rms_norm", lambda x, w: F.rms_norm(x, (HIDDEN,), w, EPS))
        for name, (source, bind) in ({} if self._ours_only else _LIBRARIES).items():
            try:
                self._admit(name, bind(pkgutil.resolve_name(source)))
            except Exception as error:
                self._failures[name] = describe(error)
        return iter(())

    def measure(self) -> Steps:
        inputs = norm_inputs(SMALL)
        times = timing.wall_microseconds(self._functions, inputs, calls=100, rounds=41, wait_for_gpu=False)
        record = WallTiming(self.name, times, self._failures)
        yield record
        # Last, since the profiler slows every later launch.
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            self._functions["F.rms_norm"](*inputs)
            torch.cuda.synchronize()
        kernels = [event.key for event in profile.key_averages() if event.device_time_total > 0]
        names = [kernel.removeprefix("void ").split("<")[0][:80] for kernel in kernels]
        record.note = f"ours is torch.ops.blockops.rms_norm; F.rms_norm ran {', '.join(names) or 'no kernel seen'}"
        yield record

    def _admit(self, name: str, function: Function) -> None:
        inputs = norm_inputs(SMALL)
        checks.check_floats([function(*inputs)], [formulas.rms_norm(*inputs)])
        self._functions[name] = function


class FirstCallJob(Job):
    """Another process fills an empty cache. This one then makes its first call, which includes importing the DSL."""

    name = "first_call"

    def __init__(self, empty_folder: Path) -> None:
        self._cache = empty_folder

    def prepare(self) -> Steps:
        os.environ["BLOCKOPS_CACHE_DIR"] = str(self._cache)
        subprocess.run([sys.executable, "-c", f"import {__name__} as host; host.first_call_seconds()"], check=True)
        norm_inputs(SMALL)  # Starts CUDA.
        return iter(())

    def measure(self) -> Steps:
        before = self._files()
        seconds = first_call_seconds()
        written = [path.name for path, stamp in self._files().items() if before.get(path) != stamp]
        yield FirstCall(seconds, sum(path.suffix == ".o" for path in before), written)

    def _files(self) -> dict[Path, int]:
        return {path: path.stat().st_mtime_ns for path in self._cache.rglob("*") if path.is_file()}


def first_call_seconds() -> float:
    import torch_blockops

    x, weight = norm_inputs(SMALL)
    torch.cuda.synchronize()
    start = time.perf_counter()
    y = torch_blockops.rms_norm(x, weight, EPS)
    torch.cuda.synchronize()
    seconds = time.perf_counter() - start
    checks.check_floats([y], [formulas.rms_norm(x, weight)])
    return seconds
