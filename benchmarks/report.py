"""Results as Markdown, and as a summary that fits a terminal."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from benchmarks.results import OpTiming, Results
from benchmarks.targets import Verdict, judge

_SUMMARY_CHARACTERS = 8900
_METHOD = """\
bf16 at LLaMA-3-8B's sizes. Times are GPU microseconds a call: medians of CUDA-graph replays over inputs and outputs
that rotate through several times the L2 cache. "Copy" moves the same number of bytes, read plus written, and "of copy"
is its time over ours. "Speedup" is the best peer's time over ours. A peer marked "in place" overwrites its inputs, and
counts against both forms of our op. The other widths of `rms_norm` keep the number of elements.

Scales are in the row layout unless a case says otherwise; the fused FP8 ops write column scales.
Block-scaled cases have blocks of 32 unless they name a size. The 128x128, transposed and dual cases round their rows up
to a multiple of 128. `quantize_nvfp4:mse` meets the peers' plain NVFP4. `fp8_linear` multiplies by a 4096 x 4096 weight
in cuBLAS, and has no target."""


def markdown(results: Results) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in results.versions.items())
    lines = [f"# Benchmarks on {results.card}", "", f"{versions}.", "", _METHOD, "", "## Targets", ""]
    lines += _table(
        ["Target", "Bound", "Worst", "Outcome", "Missed by"],
        ([v.target, _bound(v), _number(v.worst, ".3f"), _outcome(v), _misses(v)] for v in judge(results)),
    )
    for tokens in _sizes(results):
        lines += ["", f"## {tokens} tokens", ""]
        lines += _table(
            ["Op", "Ours", "Copy", "Of copy", "Speedup", "Peers, fastest first", "Scratch bytes"],
            (_markdown_row(timing) for timing in results.ops if timing.tokens == tokens),
        )
    for title, items in (("By the wall clock", _wall_lines(results)), ("Not timed", _failure_lines(results))):
        if items:
            lines += ["", f"## {title}", "", *(f"- {item}" for item in items)]
    return "\n".join(lines) + "\n"


def summary(results: Results) -> str:
    sizes = _sizes(results)
    rows: dict[str, dict[int, OpTiming]] = defaultdict(dict)
    for timing in results.ops:
        rows[timing.label][timing.tokens] = timing
    width = max(map(len, rows), default=0)

    lines = [f"{results.card}, {results.seconds:.0f} s"]
    if rows:
        lines += ["Our microseconds, share of copy, speedup over the best peer, that peer (* in place)"]
        lines += [" " * width + "".join(f" |{f'{tokens} tokens':^27}" for tokens in sizes).rstrip()]
    for label, row in rows.items():
        cells = (_summary_cell(row[tokens]) if tokens in row else "" for tokens in sizes)
        lines.append(f"{label:{width}}" + "".join(f" |{cell:27}" for cell in cells).rstrip())
    lines += _wall_lines(results)
    verdicts = [
        f"{_outcome(v):13}{_number(v.worst, '.3f'):>6} {_bound(v):8} {v.target}" for v in judge(results) if v.values
    ]

    failures = _failure_lines(results)
    room = _SUMMARY_CHARACTERS - len("\n".join(lines + verdicts))
    shown = failures[: max(room // 120 - 1, 0)]
    lines += [line[: room // (len(shown) + 1) - 1] for line in shown]
    if len(shown) < len(failures):
        lines.append(f"{len(failures) - len(shown)} more failures are in the Markdown table")
    return "\n".join(lines + verdicts)


def _sizes(results: Results) -> list[int]:
    return sorted({timing.tokens for timing in results.ops}, reverse=True)


def _number(value: float | None, form: str, unit: str = "") -> str:
    return "-" if value is None else f"{value:{form}}{unit}"


def _microseconds(value: float | None) -> str:
    return _number(value, ".2f" if value is not None and value < 10 else ".1f")


def _bound(verdict: Verdict) -> str:
    return f"{verdict.relation} {verdict.bound:.3g}"


def _outcome(verdict: Verdict) -> str:
    if len(verdict.values) <= 1:
        return verdict.outcome
    return f"{verdict.outcome} {len(verdict.misses) or len(verdict.values)}/{len(verdict.values)}"


def _misses(verdict: Verdict) -> str:
    return ", ".join(f"`{name}` {_number(verdict.values[name], '.3f')}" for name in verdict.misses)


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> list[str]:
    return [f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows)]


def _markdown_row(timing: OpTiming) -> list[str]:
    peers = sorted(timing.peers.items(), key=lambda peer: peer[1])
    return [
        f"`{timing.label}`",
        "failed" if timing.ours is None else _microseconds(timing.ours),
        _microseconds(min(timing.copies.values(), default=None)),
        _number(timing.of_copy, ".1%"),
        _number(timing.speedup, ".2f", "x"),
        ", ".join(f"{name} {_microseconds(time)}" for name, time in peers),
        _number(timing.scratch_bytes, "d"),
    ]


def _summary_cell(timing: OpTiming) -> str:
    if timing.ours is None:
        return " FAILED"
    peer = (timing.best_peer or "").split(" ")[0][:7] + "*" * (timing.best_peer in timing.in_place_peers)
    of_copy, speedup = _number(timing.of_copy, ".0%"), _number(timing.speedup, ".2f", "x")
    return f"{_microseconds(timing.ours):>6} {of_copy:>4} {speedup:>6} {peer}"


def _wall_lines(results: Results) -> list[str]:
    lines = []
    for timing in results.wall.values():
        times = ", ".join(f"{name} {time:.1f} us" for name, time in timing.times.items())
        lines.append(f"{timing.name}: {times}" + (f" ({timing.note})" if timing.note else ""))
    if call := results.first_call:
        lines.append(
            f"first call in a new process: {call.seconds:.2f} s "
            f"(kernels in the cache: {call.cached_kernels}, files written: {len(call.files_written)})"
        )
    return lines


def _failure_lines(results: Results) -> list[str]:
    places: dict[tuple[str, str], list[str]] = defaultdict(list)
    for timing in results.ops:
        for failure in timing.failures.items():
            places[failure].append(f"{timing.label} at {timing.tokens}")
    for wall in results.wall.values():
        for failure in wall.failures.items():
            places[failure].append(wall.name)
    lost = [f"lost {job}: {reason}" for job, reason in results.lost.items()]
    return lost + [f"{who} failed: {reason} ({', '.join(where)})" for (who, reason), where in places.items()]
