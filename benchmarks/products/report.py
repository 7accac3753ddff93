"""Tables and a plot of saved results."""

from pathlib import Path

from benchmarks.products.results import BASELINE, Results
from benchmarks.products.weights import MODELS
from benchmarks.report import table

_METHOD = """\
Times are GPU microseconds for a layer's four products, summed, with bf16 activations and no bias. Each is the median of
replays of a CUDA graph that rotates the weights out of L2, and each output is checked. A name is `library:format`.
`+fp8` means FP8 activations, and includes their quantizer. `ours:fp8` has scales by block and rounds many rows to FP8,
where Humming's are by channel and it rounds none. `decode` is our decoder and then cuBLAS. A peer is another contender
with the same format."""
_MOST_FAILURES = 6
_COLOURS = {"nvfp4": "#1f77b4", "mxfp4": "#2ca02c", "fp8": "#7f7f7f", "nvfp4+fp8": "#d62728", "mxfp4+fp8": "#ff7f0e"}
_STYLES = {"ours": "o-", "humming": "--", "triton_kernels": ":", "quack": ":", "decode": "-."}

Times = dict[str, dict[int, float]]


def _products(times: Times) -> Times:
    return {name: each for name, each in times.items() if not name.startswith("copy:")}


def _speedups(times: Times, name: str, rows: int) -> str:
    format = name.partition(":")[2]
    peers = [each for other, each in times.items() if other != name and other.partition(":")[2] == format]
    best = min((each[rows] for each in peers if rows in each), default=None)
    own, others = times[name].get(rows), (times.get(BASELINE, {}).get(rows), best)
    return " / ".join(f"{other / own:.2f}x" if own and other else "-" for other in others)


def _section(model: str, all_times: Times) -> list[str]:
    times, shapes = _products(all_times), ", ".join(f"{name} {n} x {k}" for name, (n, k) in MODELS[model].items())
    counts, ours = sorted(set().union(*times.values())), [name for name in times if name.startswith("ours:")]
    lines = ["", f"## {model}", "", f"The weights are {shapes}."]
    if copies := [f"{name[5:]} {min(each.values()):.1f}" for name, each in all_times.items() if name not in times]:
        lines.append(f"A copy that moves as many bytes takes: {', '.join(copies)}.")
    cells = ([str(rows), *(f"{each[rows]:.1f}" if rows in each else "-" for each in times.values())] for rows in counts)
    lines += ["", *table(["Rows", *times], cells)]
    if ours:
        cells = ([str(rows), *(_speedups(times, name, rows) for name in ours)] for rows in counts)
        lines += ["", "Our speed over cuBLAS in bf16 / over the best peer:", "", *table(["Rows", *ours], cells)]
    return lines


def markdown(results: Results) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in results.versions.items())
    lines = [f"# Products on {results.card}", "", f"{versions}.", "", _METHOD]
    for model in results.times:
        lines += _section(model, results.layer(model))
    if results.failures:
        lines += ["", "## Not timed", ""]
    for name, reasons in results.failures.items():
        lines += [f"- `{name}`: {reason}" for reason in reasons[:_MOST_FAILURES]]
        if len(reasons) > _MOST_FAILURES:
            lines.append(f"- `{name}`: {len(reasons) - _MOST_FAILURES} more")
    return "\n".join(lines) + "\n"


def draw(results: Results, path: Path) -> None:
    from matplotlib.figure import Figure

    layers = {model: times for model in results.times if BASELINE in (times := _products(results.layer(model)))}
    if not layers:
        return
    figure = Figure(figsize=(10, 1 + 4 * len(layers)), layout="constrained")
    for (panel,), (model, times) in zip(figure.subplots(len(layers), squeeze=False), layers.items(), strict=True):
        baseline = times.pop(BASELINE)
        for name, each in times.items():
            (library, format), counts = name.split(":"), sorted(each.keys() & baseline.keys())
            speeds = [baseline[rows] / each[rows] for rows in counts]
            panel.plot(counts, speeds, _STYLES[library], color=_COLOURS[format], markersize=3, label=name)
        panel.axhline(1, color="black", linewidth=0.8, label=BASELINE)
        panel.set_xscale("log", base=2)
        panel.set(title=model, xlabel="rows", ylabel="speed over cuBLAS in bf16", ylim=(0, None))
        panel.xaxis.set_major_formatter("{x:.0f}")
        panel.grid(alpha=0.3)
        panel.legend(fontsize=8, ncols=2)
    figure.suptitle(f"A layer's four products on {results.card}")
    figure.savefig(path, dpi=110)
