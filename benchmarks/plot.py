"""Each op beside its best peer, as a share of the copy's speed."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from benchmarks.results import OpTiming, Results, by_group, settings_of, title

_OURS_COLOUR, _PEER_COLOUR, _STRIPE_COLOUR = "#64a5ea", "#263238", "#f1f3f4"


def draw(results: Results, path: Path) -> None:
    groups = by_group([timing for timing in results.ops if timing.copies])
    if not groups:
        return
    inches = [0.8 + 0.19 * len({timing.label for timing in timings}) for timings in groups.values()]
    columns = max(2, *(len(settings_of(timings)) for timings in groups.values()))
    figure = Figure(figsize=(2.6 + 3.2 * columns, 0.6 + sum(inches)), layout="constrained")
    grid = figure.subplots(len(groups), columns, sharey="row", squeeze=False, height_ratios=[h - 0.8 for h in inches])
    for panels, (group, timings) in zip(grid, groups.items(), strict=True):
        _draw_group(panels, group, timings)
    figure.suptitle(f"torch-blockops (blue) and the best peer (black): bf16 on {results.card}")
    figure.supxlabel("speed, as a share of a copy's", fontsize=10)
    figure.savefig(path, dpi=110)


def _draw_group(panels: Sequence[Axes], group: str, timings: list[OpTiming]) -> None:
    settings = settings_of(timings)
    labels = list(dict.fromkeys(timing.label for timing in timings))
    for unused in panels[len(settings) :]:
        unused.set_axis_off()
    for panel, setting in zip(panels, settings, strict=False):
        longest, notes = 1.0, {}
        for timing in (t for t in timings if t.setting == setting):
            row, copy, peer = labels.index(timing.label), min(timing.copies.values()), timing.best_peer
            for time, height, colour in (
                (timing.ours, 0.8, _OURS_COLOUR),
                (timing.peers.get(peer or ""), 0.22, _PEER_COLOUR),
            ):
                if time:
                    panel.barh(row, copy / time, height, color=colour)
                    longest = max(longest, copy / time)
            notes[row] = _note(timing)
        for row, note in notes.items():
            panel.text(longest * 1.03, row, note, fontsize=7.5, verticalalignment="center")
        for row in range(0, len(labels), 2):
            panel.axhspan(row - 0.5, row + 0.5, color=_STRIPE_COLOUR, linewidth=0, zorder=0)
        panel.axvline(1, color="black", linewidth=0.6, linestyle=":")
        panel.set(title=f"{group}, {title(setting)}", xlim=(0, longest * 2))
        panel.set_xticks([0, 0.5, 1])
        panel.xaxis.set_major_formatter(PercentFormatter(1))
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].set_yticks(range(len(labels)), labels, fontsize=8)
    panels[0].set_ylim(len(labels) - 0.4, -0.6)


def _note(timing: OpTiming) -> str:
    if timing.ours is None:
        return "failed"
    return f"{timing.ours:.3g} µs" + (
        f", {timing.speedup:.2f}x {timing.best_peer.split()[0]}" if timing.best_peer else ""
    )
