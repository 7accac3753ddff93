"""Time a layer's four products over a sweep of rows, and write products.json, products.md and products.png.

The exit code is 1 if one of ours failed or was wrong. A failed peer is only reported.
"""

import argparse
import fnmatch
import os
import signal
import sys
import time
from pathlib import Path

import torch

from benchmarks import workers
from benchmarks.products import report
from benchmarks.products.contenders import CONTENDERS
from benchmarks.products.jobs import ProductsJob, jobs
from benchmarks.products.results import Failure, Results, Timing
from benchmarks.products.weights import MODELS
from benchmarks.results import versions

# A cliff lies just after a power of two.
ROWS = (
    1,
    4,
    8,
    16,
    17,
    32,
    33,
    48,
    64,
    65,
    96,
    128,
    129,
    192,
    256,
    257,
    384,
    512,
    640,
    768,
    1024,
    1536,
    2048,
    3072,
    4096,
)
_PACKAGES = "torch", "nvidia-cutlass-dsl", "triton", "humming-kernels", "triton-kernels", "quack-kernels"


def chosen(patterns: list[str] | None) -> list[str]:
    if patterns is None:
        return [name for name, each in CONTENDERS.items() if not each.on_request]
    for pattern in patterns:
        if not fnmatch.filter(CONTENDERS, pattern):
            raise ValueError(f"{pattern!r} matches none of {', '.join(CONTENDERS)}")
    return [name for name in CONTENDERS if any(fnmatch.fnmatch(name, pattern) for pattern in patterns)]


def run(work: list[ProductsJob], path: Path | None) -> Results:
    results, start = Results(torch.cuda.get_device_name(), versions(_PACKAGES)), time.monotonic()

    def keep(record: Timing | Failure) -> None:
        results.add(record)
        if path is not None:
            results.save(path)

    def log(message: str) -> None:
        if message.startswith("lost") or " of " not in message or "(1 of " in message:
            print(f"{time.monotonic() - start:5.0f} s  {message}", file=sys.stderr, flush=True)

    os.environ["OMP_NUM_THREADS"] = "1"
    # Unwinding is what stops the workers.
    signal.signal(signal.SIGTERM, lambda number, _frame: sys.exit(128 + number))
    for crash in workers.run(work, keep, log):
        keep(Failure(crash.job.name, crash.reason))
    return results


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.products", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=["llama3-8b"], help="default: llama3-8b")
    parser.add_argument("--rows", nargs="+", type=int, default=ROWS, metavar="N", help="default: 25, from 1 to 4096")
    parser.add_argument("--only", nargs="+", metavar="NAME", help=f"of {', '.join(CONTENDERS)}; wildcards work")
    parser.add_argument("--prepare", action="store_true", help="only compile, which fills the kernel caches")
    parser.add_argument("--out", type=Path, metavar="DIR", help="default: benchmark-results, or beside --report's file")
    parser.add_argument("--report", type=Path, metavar="JSON", help="redraw saved results; needs no GPU")
    options = parser.parse_args()
    if min(options.rows) < 1:
        parser.error("--rows must be positive")
    try:
        names = chosen(options.only)
    except ValueError as error:
        parser.error(f"--only: {error}")
    if not (options.report or torch.cuda.is_available()):
        parser.error("this benchmark needs a GPU")

    work = jobs(names, list(dict.fromkeys(options.models)), sorted(set(options.rows)), not options.prepare)
    if options.prepare and not options.report:
        results = run(work, None)
        print(*(f"{name}: {reasons[0]}" for name, reasons in results.failures.items()), sep="\n")
    else:
        out = options.out or (options.report.parent if options.report else Path("benchmark-results"))
        out.mkdir(parents=True, exist_ok=True)
        results = Results.load(options.report) if options.report else run(work, out / "products.json")
        (out / "products.md").write_text(text := report.markdown(results))
        print(text)
        try:
            report.draw(results, out / "products.png")
        except ImportError as error:
            print(f"No plot: {error}")
    return int(any(name.startswith("ours:") for name in results.failures))


if __name__ == "__main__":
    sys.exit(main())
