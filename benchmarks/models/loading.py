"""Opening a checkpoint of all 32 layers from the page cache: ours in NVFP4, and `from_pretrained` of its original."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from benchmarks import timing
from benchmarks.checks import WrongOutputError
from benchmarks.models import llama
from benchmarks.results import WallTiming
from benchmarks.workers import Job, Steps

_LAYERS = 32


class LoadJob(Job):
    name = "model_load"

    def __init__(self, empty_folder: Path) -> None:
        self._plain, self._packed = empty_folder / "bf16", empty_folder / "nvfp4"

    def prepare(self) -> Steps:
        from transformers import AutoModelForCausalLM

        import torch_blockops

        (model := llama.build(_LAYERS)).save_pretrained(self._plain)
        torch_blockops.quantize(model, "nvfp4").save_pretrained(self._packed)
        ours: dict[str, Callable[[], Any]] = {
            "ours NVFP4": lambda: torch_blockops.load(self._packed, device=llama.DEVICE),
            "ours, quantizing bf16": lambda: torch_blockops.load(self._plain, device=llama.DEVICE, quantize="nvfp4"),
        }
        ids = llama.token_ids(16)
        for name, load in ours.items():
            if not torch.equal(load()(ids).logits, model(ids).logits):
                raise WrongOutputError(f"{name} gives other logits than the model that was saved")
        del model
        torch.cuda.empty_cache()
        self._loads = ours | {
            "stock bf16": lambda: AutoModelForCausalLM.from_pretrained(self._plain, device_map=llama.DEVICE)
        }
        return iter(())

    def measure(self) -> Steps:
        times = timing.wall_microseconds(self._loads, (), calls=1, rounds=3, wait_for_gpu=True)
        yield WallTiming(self.name, times, note=f"{_LAYERS} layers, from the page cache")
