"""Graphed decode of all 32 layers, in bf16 and with NVFP4 weights. Each form compiles in a process of its own."""

import torch

from benchmarks import timing
from benchmarks.checks import WrongOutputError
from benchmarks.models import llama
from benchmarks.models.steps import GraphedDecodeJob, errors_of, graphed_decode, settled
from benchmarks.results import WallTiming
from benchmarks.workers import Job, Steps

_LAYERS = 32
# From the eager model with the same weights. Unrelated results are 1.4 apart.
_TOLERANCE = 0.2


class WholeDecodeJob(Job):
    name = "model_nvfp4_decode"

    def __init__(self, contender: str, backend: str) -> None:
        self._contender, self._backend = contender, backend

    def prepare(self) -> Steps:
        model = stock = llama.build(_LAYERS)
        if self._contender.endswith("NVFP4"):
            model, self._layer_bytes = llama.in_nvfp4(stock)
        else:
            weights = (each.weight for each in stock.model.modules() if isinstance(each, torch.nn.Linear))
            self._layer_bytes = sum(weight.nbytes for weight in weights)
        self._step = graphed_decode(stock, llama.compiled(model, self._backend, "reduce-overhead").model)
        expected = settled(graphed_decode(stock, stock))
        (error,) = errors_of(settled(self._step), expected)
        if not error <= _TOLERANCE:
            raise WrongOutputError(f"the logits of {self._contender} are {error:.3g} from the eager model's")
        del model, stock
        torch.cuda.empty_cache()
        return iter(())

    def measure(self) -> Steps:
        times = timing.wall_microseconds({self._contender: self._step}, (), calls=20, rounds=15, wait_for_gpu=True)
        note = f"{_LAYERS} layers, {GraphedDecodeJob.note}; the memory is the decoder's linear layers'"
        yield WallTiming(self.name, times, note=note, peak_bytes={self._contender: self._layer_bytes})
