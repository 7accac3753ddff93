"""Time one layer's experts beside their peers, and `generate`, for Qwen3-30B-A3B in NVFP4 and gpt-oss-20b in MXFP4.

The exit code is 1 if one of ours failed or was wrong. A failed peer is only reported.
"""

import argparse
import json
import math
import os
import signal
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from benchmarks import workers
from benchmarks.experts.contenders import CONTENDERS, applies
from benchmarks.experts.jobs import GenerateJob, LayerJob, Record, failure
from benchmarks.experts.models import MODELS
from benchmarks.results import versions

PARTS = "layer", "generate"
_PACKAGES = "torch", "nvidia-cutlass-dsl", "transformers", "triton", "triton-kernels"


def layer_jobs(model: str, contenders: Sequence[str], tokens: Sequence[int]) -> Iterator[LayerJob]:
    """What must be compiled has a process for each number of tokens."""
    mixture = MODELS[model]
    if stock := [name for name in contenders if name.startswith("stock")]:
        yield LayerJob(model, mixture, stock, tokens)
    for group in (["ours", "ours+routing"], ["ours+fp8"], ["ours:bf16"], ["triton_kernels+routing"]):
        for count in tokens:
            if names := [name for name in group if name in contenders and applies(name, mixture.format, count)]:
                yield LayerJob(model, mixture, names, [count])


def generate_jobs(model: str, profiles: bool) -> Iterator[workers.Job]:
    """The others compile the experts' kernels meanwhile."""
    yield (job := GenerateJob(model, MODELS[model], profiles))
    for count in (1, job.setting.prompt, job.setting.prompt + job.setting.tokens - 1):
        yield LayerJob(model, MODELS[model], ["ours+routing"], [count], measures=False)


def _with_ratios(row: dict[str, float]) -> dict[str, float]:
    ours, routed = (row.get(name, math.nan) for name in ("ours", "ours+routing"))
    stock = min((time for name, time in row.items() if name.startswith("stock")), default=math.nan)
    return {name: row[name] for name in ("experts chosen", "read", "routing", *CONTENDERS) if name in row} | {
        "ours - read": ours - row.get("read", math.nan),
        "read / ours": row.get("read", math.nan) / ours,
        "best stock / ours": stock / ours,
        "triton_kernels / ours, with routing": row.get("triton_kernels+routing", math.nan) / routed,
    }


def _table(title: str, columns: dict[str, dict[str, float]]) -> Iterator[str]:
    yield from (f"| {title} | {' | '.join(columns)} |", "|---" * (1 + len(columns)) + "|")
    for name in dict.fromkeys(name for column in columns.values() for name in column):
        values = [column.get(name, math.nan) for column in columns.values()]
        if not all(map(math.isnan, values)):
            yield f"| {name} | {' | '.join('' if math.isnan(each) else f'{round(each, 2):g}' for each in values)} |"
    yield ""


def report(results: dict[str, Any]) -> str:
    lines = [results["card"], ""]
    for model, rows in results.get("layer", {}).items():
        columns = {count: _with_ratios(rows[count]) for count in sorted(rows, key=int)}
        lines += _table(f"{model}: microseconds by tokens", columns)
    if "generate" in results:
        lines += _table("generate, batch 1", results["generate"])
    return "\n".join([*lines, *(f"Failed: {name}: {reason}" for name, reason in results["failures"].items())])


def run(jobs: Sequence[workers.Job], out: Path | None) -> dict[str, Any]:
    results: dict[str, Any] = {"card": torch.cuda.get_device_name(), "versions": versions(_PACKAGES), "failures": {}}

    def keep(record: Record) -> None:
        branch = results
        for key in record.keys[:-1]:
            branch = branch.setdefault(key, {})
        branch[record.keys[-1]] = record.value
        if out is not None:
            out.write_text(json.dumps(results, indent=1) + "\n")

    os.environ["OMP_NUM_THREADS"] = "1"
    # Unwinding is what stops the workers.
    signal.signal(signal.SIGTERM, lambda number, _frame: sys.exit(128 + number))
    for crash in workers.run(jobs, keep, lambda message: print(message, file=sys.stderr, flush=True)):
        keep(failure(crash.job.name, crash.reason))
    return results


def main() -> int:
    usual = [name for name in CONTENDERS if name != "ours:bf16"]
    parser = argparse.ArgumentParser(prog="python -m benchmarks.experts", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS, help="default: both")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS), help="default: both")
    parser.add_argument("--tokens", nargs="+", type=int, default=[1, 16, 256, 4096], metavar="N")
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, default=usual, help="default: all but ours:bf16")
    parser.add_argument("--profile", action="store_true", help="print the kernels of a step of generate")
    parser.add_argument("--out", type=Path, metavar="FILE.json")
    options = parser.parse_args()
    if min(options.tokens) < 1:
        parser.error("--tokens must be positive")
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a GPU")
    jobs: list[workers.Job] = []
    for model in dict.fromkeys(options.models):
        jobs += layer_jobs(model, options.only, sorted(set(options.tokens))) if "layer" in options.parts else []
        jobs += generate_jobs(model, options.profile) if "generate" in options.parts else []
    print(report(results := run(jobs, options.out)))
    return int(any(name.startswith("ours") for name in results["failures"]))


if __name__ == "__main__":
    sys.exit(main())
