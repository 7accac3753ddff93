"""Times calibration by phase, on a random model of LLaMA-3-8B's sizes that stays on the CPU.

python -m benchmarks.calibration --layers 2
"""

import argparse
import collections
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch

import torch_blockops
from benchmarks import generate
from torch_blockops.calibration import fit, stages
from torch_blockops.reference import sweep

_PHASES = [
    ("forward passes", stages.Stage, "arguments"),
    ("forward passes", stages.Stage, "advance"),
    ("Hessians", fit.Fit, "add"),
    ("corrections", fit.Fit, "solved"),
    ("factorizations", fit, "_factor"),
    ("sweeps", fit, "_swept"),
]
_REST = "checks and copies"


class _Clock:
    """Gives each moment to the innermost phase."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = collections.defaultdict(float)
        self._phases, self._since = [_REST], time.perf_counter()

    def stop(self) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.seconds[self._phases[-1]] += (now := time.perf_counter()) - self._since
        self._since = now

    def timed(self, phase: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def run(*args: Any) -> Any:
            self.stop()
            self._phases.append(phase)
            result = function(*args)
            self.stop()
            self._phases.pop()
            return result

        return run


@contextmanager
def _by_phase() -> Iterator[dict[str, float]]:
    clock = _Clock()
    with ExitStack() as stack:
        for phase, owner, name in _PHASES:
            stack.enter_context(mock.patch.object(owner, name, clock.timed(phase, getattr(owner, name))))
        yield clock.seconds
    clock.stop()


@torch.no_grad()
def measure(setting: generate.Setting, format: str, windows: int) -> dict[str, float]:
    """Print the seconds of each phase and the peak memory, and return the seconds."""
    model, device = generate.build(setting), setting.device
    ids = torch.randint(model.config.vocab_size, (windows + 1, 1, setting.prompt), device=device)

    def output(each: Any) -> torch.Tensor:
        return each.model(ids[-1], use_cache=False).last_hidden_state.float()

    exact = output(model)
    plain = output(torch_blockops.quantize(generate.sharing_tensors(model), format))
    if format != "fp8":
        # The kernel is compiled once and then found on disk.
        torch_blockops.sweep_fp4(torch.ones(1, 32, device=device), torch.eye(32, device=device), format=format)
    model.cpu()
    if device == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    with _by_phase() as seconds:
        torch_blockops.quantize(model, format, calibration=list(ids[:-1]))

    print(f"{format}, {setting.layers} layers, {windows} x {setting.prompt} tokens")
    for phase, each in [*seconds.items(), ("all", sum(seconds.values()))]:
        print(f"{phase:18} {each:7.2f} s {each / setting.layers:7.3f} s a layer")
    if device == "cuda":
        peaks = torch.cuda.max_memory_allocated() / 2**30, torch.cuda.max_memory_reserved() / 2**30
        print(torch.cuda.get_device_name(), "peaked at {:.1f} GiB allocated and {:.1f} reserved".format(*peaks))
    ours, theirs = ((each - exact).norm() / exact.norm() for each in (output(model.to(device)), plain))
    print(f"The last hidden state's error on other tokens is {ours:.4f}, and {theirs:.4f} with plain rounding")
    return seconds


def measure_sweep(format: str, rows: int, width: int) -> None:
    """Print the time of the op alone, beside that of its reference on the same GPU."""
    weight = 100 * torch.randn(rows, width, device="cuda")
    factor = torch.eye(width, device="cuda") + torch.randn(width, width, device="cuda").triu(1) / (4 * width**0.5)
    ours = generate.median_seconds(lambda: torch_blockops.sweep_fp4(weight, factor, format=format), 3)
    theirs = generate.seconds(lambda: sweep.sweep_fp4(weight, factor, format))
    print(f"sweep_fp4 of {rows} x {width} takes {ours * 1e3:.1f} ms, and {theirs * 1e3:.0f} ms in PyTorch")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layers", type=int, default=generate.Setting.layers)
    parser.add_argument("--format", choices=("nvfp4", "mxfp4", "fp8"), default="nvfp4")
    parser.add_argument("--windows", type=int, default=128, help="of 2048 tokens (default: 128)")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a GPU")
    measure(generate.Setting(layers=options.layers, prompt=2048), options.format, options.windows)
    if options.format != "fp8":
        measure_sweep(options.format, 28672, 4096)


if __name__ == "__main__":
    main()
