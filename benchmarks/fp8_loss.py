"""Runs `examples/train.py` in bf16 and in FP8 for three seeds, prints the final losses, and plots them."""

import argparse
import itertools
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from matplotlib.figure import Figure

_EXAMPLE = Path(__file__).parents[1] / "examples" / "train.py"
_SEEDS, _FORMS = (0, 1, 2), {"bf16": [], "FP8": ["--fp8"]}
_LAST_STEPS = 50


def losses_of(folder: Path) -> dict[tuple[int, str], list[float]]:
    files = {(seed, form): folder / f"{form}-{seed}.txt" for seed, form in itertools.product(_SEEDS, _FORMS)}
    runs = [
        subprocess.Popen(
            [sys.executable, _EXAMPLE, "--dtype", "bf16", "--seed", str(seed), "--losses", file, *_FORMS[form]],
            stdout=subprocess.DEVNULL,
        )
        for (seed, form), file in files.items()
    ]
    if any([each.wait() for each in runs]):
        raise SystemExit("a run of examples/train.py failed")
    return {key: list(map(float, file.read_text().split())) for key, file in files.items()}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.fp8_loss", description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("fp8-loss.png"), help="default: fp8-loss.png")
    out = parser.parse_args().out
    with tempfile.TemporaryDirectory() as folder:
        losses = losses_of(Path(folder))
    figure = Figure(figsize=(11, 3.4), layout="constrained")
    for seed, panel in zip(_SEEDS, figure.subplots(1, len(_SEEDS), sharey=True), strict=True):
        plain, narrow = (statistics.mean(losses[seed, form][-_LAST_STEPS:]) for form in _FORMS)
        print(title := f"seed {seed}: {plain:.3f} in bf16, {narrow:.3f} in FP8 ({narrow / plain - 1:+.2%})")
        for form, width in zip(_FORMS, (2.0, 0.8), strict=True):
            panel.plot(losses[seed, form], label=form, linewidth=width)
        panel.set_title(title, fontsize=9)
        panel.set_xlabel("step")
        panel.legend()
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "the CPU"
    figure.suptitle(f"examples/train.py on {device}, with the mean loss of the last {_LAST_STEPS} steps")
    figure.supylabel("nats a byte", fontsize=10)
    figure.savefig(out, dpi=100)


if __name__ == "__main__":
    main()
