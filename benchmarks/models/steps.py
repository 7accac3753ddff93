"""Prefill, decode and a training step, by the wall clock."""

from abc import abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from benchmarks import timing
from benchmarks.checks import WrongOutputError
from benchmarks.contender import describe
from benchmarks.models import llama
from benchmarks.models.llama import Form
from benchmarks.results import WallTiming
from benchmarks.workers import Job, Steps

Step = Callable[[], list[Tensor]]
Forms = dict[str, Callable[[Any], Form]]

_CONTEXT = 512
_SLACK = 1.5
_EAGER: Forms = {"stock": Form, "ours patched": llama.patched, "Liger": llama.liger}
_LIGER_LOSSES: Forms = {
    "Liger with its unfused loss": partial(llama.liger, fused_linear_cross_entropy=False, cross_entropy=True),
    "Liger with the stock loss": partial(llama.liger, fused_linear_cross_entropy=False),
}


def _compiled(mode: str | None = None) -> Forms:
    backends = {"Inductor": "inductor", "ours compiled": "blockops"}
    return {name: partial(llama.compiled, backend=backend, mode=mode) for name, backend in backends.items()}


class ModelJob(Job):
    forms: Forms
    calls: int
    note: str
    reports_memory = False

    def __init__(self, ours_only: bool) -> None:
        self._ours_only = ours_only
        self._steps: dict[str, Step] = {}
        self._failures: dict[str, str] = {}

    @abstractmethod
    def step_of(self, stock: Any, model: Any) -> Step: ...

    def build(self) -> Any:
        return llama.build()

    def memory_of(self, step: Step) -> int:
        return timing.peak_bytes(step)

    def prepare(self) -> Steps:
        stock = self.build()
        exact = llama.in_fp32(stock)
        expected = settled(self.step_of(exact, exact))
        del exact
        torch.cuda.empty_cache()
        stock_errors = errors_of(settled(self.step_of(stock, stock)), expected)
        for name, make in self.forms.items():
            if self._ours_only and name.startswith(("Liger", "torchao")):
                continue
            try:
                form = make(stock)
                step = partial(_within, form.setting, self.step_of(stock, form.model))
                _check(errors_of(settled(step), expected), stock_errors, form.quantization_error)
                self._steps[name] = step
            except Exception as error:
                self._failures[name] = describe(error)
        del expected
        torch.cuda.empty_cache()
        return iter(())

    def measure(self) -> Steps:
        times = timing.wall_microseconds(self._steps, (), calls=self.calls, rounds=15, wait_for_gpu=True)
        memory = {name: self.memory_of(step) for name, step in self._steps.items() if self.reports_memory}
        torch.cuda.empty_cache()
        yield WallTiming(self.name, times, self._failures, self.note, memory)


def _within(setting: Any, step: Step) -> list[Tensor]:
    with setting():
        return step()


def settled(step: Step) -> list[Tensor]:
    """The third call is the first that replays a CUDA graph."""
    step()
    step()
    return step()


def errors_of(results: list[Tensor], expected: list[Tensor]) -> list[float]:
    return [((got - want).norm() / want.norm()).item() for got, want in zip(results, expected, strict=True)]


def _check(errors: list[float], stock_errors: list[float], quantization_error: float) -> None:
    """What bf16 itself costs differs widely among the gradients, so no one tolerance would suit them all."""
    for place, (error, stock_error) in enumerate(zip(errors, stock_errors, strict=True)):
        if not error <= max(_SLACK * stock_error, quantization_error):
            raise WrongOutputError(f"result {place} is {error:.3g} from fp32, and the stock model's {stock_error:.3g}")


def prefill(model: Any) -> Step:
    ids = llama.token_ids(llama.TOKENS)
    return torch.no_grad()(lambda: [model(ids, logits_to_keep=1).logits])


class PrefillJob(ModelJob):
    name, calls, note = "model_prefill", 3, f"{llama.TOKENS} tokens, the last one's logits"
    forms = _EAGER | _compiled() | {"ours FP8": llama.quantized}

    def step_of(self, stock: Any, model: Any) -> Step:
        return prefill(model)


class DecodeJob(ModelJob):
    name, calls, note = "model_decode", 20, f"one token after {_CONTEXT}"
    forms = _EAGER

    @torch.no_grad()
    def step_of(self, stock: Any, model: Any) -> Step:
        token, cache = llama.token_ids(1), stock(llama.token_ids(_CONTEXT), logits_to_keep=1)[1]

        @torch.no_grad()
        def step() -> list[Tensor]:
            logits = model(token, past_key_values=cache).logits
            # cuDNN plans anew for each length, which would dwarf the step.
            cache.crop(-1)
            return [logits]

        return step


@torch.no_grad()
def graphed_decode(stock: Any, model: Any) -> Step:
    from transformers import StaticCache

    token, cache = llama.token_ids(1), {"past_key_values": StaticCache(stock.config, max_cache_len=2 * _CONTEXT)}
    stock(llama.token_ids(_CONTEXT), logits_to_keep=1, **cache)
    return torch.no_grad()(lambda: [model(token, **cache).logits])


class GraphedDecodeJob(ModelJob):
    name, calls, note = "model_graphed_decode", 20, f"one token, a static cache of {2 * _CONTEXT}, CUDA graphs"
    forms = _compiled("reduce-overhead")

    def step_of(self, stock: Any, model: Any) -> Step:
        return graphed_decode(stock, model)


class TrainingJob(ModelJob):
    name, calls, note = "model_training", 1, f"{llama.TOKENS} tokens, with the loss and without an optimizer"
    forms = _EAGER | _LIGER_LOSSES | _compiled()

    def step_of(self, stock: Any, model: Any) -> Step:
        ids, weights = llama.token_ids(llama.TOKENS), list(stock.parameters())
        model.train()
        return lambda: list(torch.autograd.grad(model(ids, labels=ids, use_cache=False).loss, weights))
