"""The example's bf16 and FP8 blocks against their twin, by the wall clock, as a user would run them."""

import torch

from benchmarks import timing
from benchmarks.cases.inputs import DEVICE
from benchmarks.checks import WrongOutputError
from benchmarks.results import WallTiming
from benchmarks.timing import Function
from benchmarks.workers import Job, Steps

PREFILL_TOKENS = 4096


class BlockJob(Job):
    name = "block"

    def prepare(self) -> Steps:
        # Not at the top: the first-call job must set its cache folder before the package is imported.
        from examples import llama_block as llama

        torch.manual_seed(0)
        block = llama.Block(llama.LLAMA_3_8B, DEVICE)
        twin = llama.Twin(block)
        self._eager: dict[str, Function] = {"ours eager": block, "twin eager": twin}
        self._compiled: dict[str, Function] = {
            "ours compiled": torch.compile(block, fullgraph=True, dynamic=False),
            "FP8 compiled": torch.compile(llama.FP8Block(block), fullgraph=True, dynamic=False),
            "twin compiled": torch.compile(twin, fullgraph=True, dynamic=False),
        }
        self._prefill = llama.random_inputs(llama.LLAMA_3_8B, 1, PREFILL_TOKENS, DEVICE)
        self._decode = llama.random_inputs(llama.LLAMA_3_8B, 1, 1, DEVICE)
        with torch.inference_mode():
            for functions, inputs in ((self._eager | self._compiled, self._prefill), (self._eager, self._decode)):
                expected = twin(*inputs)
                for name, function in functions.items():
                    error = llama.relative_error(function(*inputs), expected, inputs)
                    if not error <= llama.TOLERANCES["fp8" if name.startswith("FP8") else "bf16"]:
                        raise WrongOutputError(f"{name} differs from the eager twin by {error:.3g}")
        torch.cuda.empty_cache()
        return iter(())

    def measure(self) -> Steps:
        with torch.inference_mode():
            decode = timing.wall_microseconds(self._eager, self._decode, calls=30, rounds=31, wait_for_gpu=True)
            everyone = self._eager | self._compiled
            prefill = timing.wall_microseconds(everyone, self._prefill, calls=8, rounds=16, wait_for_gpu=True)
        torch.cuda.empty_cache()
        yield WallTiming("block prefill", prefill, note=f"{PREFILL_TOKENS} tokens")
        yield WallTiming("block decode", decode, note="1 token")
