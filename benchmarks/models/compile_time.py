"""The first call of a compiled prefill, in a process of its own and with every cache empty."""

import os
import time
from pathlib import Path

import torch

from benchmarks.cases.inputs import DEVICE
from benchmarks.models import llama
from benchmarks.models.steps import prefill
from benchmarks.results import WallTiming
from benchmarks.workers import Job, Steps


class CompileTimeJob(Job):
    name = "model_compile"

    def __init__(self, contender: str, backend: str, empty_folder: Path) -> None:
        self._contender, self._backend, self._caches = contender, backend, empty_folder / backend

    def prepare(self) -> Steps:
        for tool in ("TORCHINDUCTOR", "TRITON", "BLOCKOPS"):
            os.environ[f"{tool}_CACHE_DIR"] = str(self._caches / tool)
        # The run as a whole compiles on one thread, which no user does.
        del os.environ["TORCHINDUCTOR_COMPILE_THREADS"]
        from torch._inductor import config

        config.compile_threads = config.decide_compile_threads()
        self._model = llama.build()
        # Both backends then find cuBLAS, cuDNN and Inductor's workers started.
        prefill(self._model)()
        torch.compile(lambda x: x.sin() + 1)(torch.ones(8, device=DEVICE))
        return iter(())

    def measure(self) -> Steps:
        start = time.perf_counter()
        prefill(llama.compiled(self._model, self._backend).model)()
        torch.cuda.synchronize()
        microseconds = (time.perf_counter() - start) * 1e6
        yield WallTiming(self.name, {self._contender: microseconds}, note="one first prefill, with empty caches")
