"""Training steps on 2 x 4096 tokens: the fused loss, LoRA on bf16 and NVFP4 weights, and one layer in FP8."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from benchmarks import timing
from benchmarks.checks import WrongOutputError
from benchmarks.models import llama
from benchmarks.models.llama import Form
from benchmarks.models.steps import Forms, ModelJob, Step
from benchmarks.results import WallTiming
from benchmarks.workers import Job, Steps

_SEQUENCES, _RANK, _ALL_LAYERS = 2, 16, 32
# Each operand of a product is 2.7% off in FP8, and a layer's gradient passes through several.
_FP8_ERROR = 0.25
_PLAIN: Forms = {"stock": Form, "ours patched": llama.patched}


def _batch() -> Tensor:
    return llama.token_ids(_SEQUENCES * llama.TOKENS).view(_SEQUENCES, -1)


def _learning(model: Any) -> list[Tensor]:
    return [each for each in model.parameters() if each.requires_grad]


def _with_fused_loss(model: Any) -> Form:
    import torch_blockops

    return Form(torch_blockops.patch(llama.sharing_weights(model), fused_loss=True))


def _with_adapters(model: Any) -> Any:
    import peft

    torch.manual_seed(2)
    # B is not left at zero, where it would hide A's gradient.
    model.add_adapter(peft.LoraConfig(r=_RANK, target_modules="all-linear", init_lora_weights=False))
    return model


class FusedLossJob(ModelJob):
    name, calls, note = "model_fused_loss", 1, f"{_SEQUENCES} x {llama.TOKENS} tokens, without an optimizer"
    forms = _PLAIN | {"Liger": llama.liger, "ours fused": _with_fused_loss}
    reports_memory = True

    def step_of(self, stock: Any, model: Any) -> Step:
        ids, weights = _batch(), _learning(model.train())
        return lambda: list(torch.autograd.grad(model(ids, labels=ids, use_cache=False).loss, weights))


class LoraJob(FusedLossJob):
    name, note = "model_lora", f"{FusedLossJob.note}; LoRA of rank {_RANK} on every layer"

    def build(self) -> Any:
        """The bf16 model gets the decoded weights, so that the four-bit one is held to the same gradients."""
        stock = llama.build()
        packed = _with_adapters(llama.in_nvfp4(stock)[0])
        self.forms = self.forms | {"ours fused, NVFP4": lambda _: _with_fused_loss(packed)}
        return _with_adapters(stock)


class LoraMemoryJob(Job):
    name = "model_lora_memory"

    def prepare(self) -> Steps:
        import torch_blockops

        model = _with_adapters(torch_blockops.quantize(llama.build(_ALL_LAYERS), "nvfp4"))
        torch_blockops.patch(model, fused_loss=True).train().gradient_checkpointing_enable()
        ids, optimizer = _batch(), torch.optim.AdamW(_learning(model), 1e-4)

        def step() -> float:
            (loss := model(ids, labels=ids, use_cache=False).loss).backward()
            optimizer.step()
            optimizer.zero_grad()
            return loss.item()

        first, _, third = step(), step(), step()
        if not third < first:
            raise WrongOutputError(f"the loss of one batch went from {first} to {third}")
        self._step = step
        return iter(())

    def measure(self) -> Steps:
        times = timing.wall_microseconds({"ours": self._step}, (), calls=1, rounds=3, wait_for_gpu=True)
        peak = timing.peak_bytes(self._step) + torch.cuda.memory_allocated()
        note = f"{_ALL_LAYERS} layers in NVFP4, LoRA, checkpointing and AdamW; the peak includes the weights"
        yield WallTiming(self.name, times, note=note, peak_bytes={"ours": peak})


def _in_fp8(model: Any) -> Form:
    import torch_blockops

    return Form(torch_blockops.fp8_training(llama.patched(model).model), quantization_error=_FP8_ERROR)


def _torchao(model: Any) -> Form:
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    theirs = copy.deepcopy(model)
    convert_to_float8_training(theirs.model.layers, config=Float8LinearConfig.from_recipe_name("rowwise"))
    theirs.model.layers[0].compile(fullgraph=True, dynamic=False)
    return Form(theirs, quantization_error=_FP8_ERROR)


class Fp8LayerJob(ModelJob):
    # As in a model of a dozen layers. With few calls, the GPU's wait for the first launches would count.
    name, calls = "model_fp8_training", 12
    note = f"one decoder layer, {_SEQUENCES} x {llama.TOKENS} tokens; the memory is what the forward pass leaves held"
    forms = _PLAIN | {"ours FP8": _in_fp8, "torchao rowwise": _torchao}
    reports_memory = True

    def __init__(self, ours_only: bool) -> None:
        super().__init__(ours_only)
        self._outputs: list[Tensor] | None = None

    def build(self) -> Any:
        return llama.build(1)

    def step_of(self, stock: Any, model: Any) -> Step:
        layer, random = model.train().model.layers[0], torch.Generator().manual_seed(3)
        shape = 2, _SEQUENCES, llama.TOKENS, model.config.hidden_size
        x, grad = torch.randn(shape, generator=random).bfloat16().to(model.device, model.dtype)
        tables = model.model.rotary_emb(x, torch.arange(llama.TOKENS, device=x.device)[None])
        leaves = [x.requires_grad_(), *layer.parameters()]

        def step() -> list[Tensor]:
            y = layer(x, position_embeddings=tables)
            if self._outputs is not None:
                self._outputs.append(y)
                return []
            return list(torch.autograd.grad(y, leaves, grad))

        return step

    def memory_of(self, step: Callable[[], Any]) -> int:
        before, self._outputs = torch.cuda.memory_allocated(), []
        step()
        held, self._outputs = torch.cuda.memory_allocated() - before, None
        return held
