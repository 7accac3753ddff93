"""Time the ops against their peers and a copy, and write results.json, results.md and results.png.

The exit code is 1 if one of our ops failed or was wrong. A failed peer is only reported.
"""

import argparse
import signal
import sys
from pathlib import Path

from benchmarks import report
from benchmarks.results import LARGE, MEDIUM, SMALL, Results


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--out", type=Path, metavar="DIR", help="default: benchmark-results, or beside --report's file")
    parser.add_argument(
        "--only",
        nargs="+",
        default=["*"],
        metavar="NAME",
        help="groups (inference, embeddings, vision, training, decoding), ops, cases such as "
        "quantize_nvfp4:swizzled, host, block, train_step, first_call, or model_ and one of prefill, decode, "
        "graphed_decode, training, compile and nvfp4_decode; wildcards work",
    )
    parser.add_argument("--skip", nargs="+", default=[], metavar="NAME", help="leave these out; names as for --only")
    parser.add_argument("--tokens", nargs="+", type=int, default=[LARGE, MEDIUM, SMALL], metavar="N")
    parser.set_defaults(peers="usual")
    for flag, choice, effect in (
        ("--ours-only", "none", "leave out the peers, but not the copy"),
        ("--all-peers", "all", "add those that are slow to build: FlashInfer's norm to FP8, torchao's MXFP8 decoder"),
    ):
        parser.add_argument(flag, dest="peers", action="store_const", const=choice, help=effect)
    parser.add_argument("--report", type=Path, metavar="JSON", help="redraw saved results; needs no GPU")
    options = parser.parse_args()
    if min(options.tokens) < 1:
        parser.error("--tokens must be positive")

    if options.report:
        out = options.out or options.report.parent
        results = Results.load(options.report)
    else:
        from benchmarks.run import run

        # Unwinding is what stops the workers.
        signal.signal(signal.SIGTERM, lambda number, _frame: sys.exit(128 + number))
        out = options.out or Path("benchmark-results")
        results = run(out / "results.json", options.only, options.skip, options.tokens, options.peers)

    out.mkdir(parents=True, exist_ok=True)
    (out / "results.md").write_text(report.markdown(results))
    if results.ops:
        try:
            from benchmarks.plot import draw
        except ImportError as error:
            print(f"No plot: {error}")
        else:
            draw(results, out / "results.png")
    print(report.summary(results))
    return int(results.ours_failed)


if __name__ == "__main__":
    sys.exit(main())
