"""Each op beside its best peer, as a share of the copy's speed."""

from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from benchmarks.results import Results

_BAR = 0.38
_OURS_COLOUR, _PEER_COLOUR = "#1565c0", "#b0b7bd"


def draw(results: Results, path: Path) -> None:
    sizes = sorted({timing.tokens for timing in results.ops}, reverse=True)
    labels = list(dict.fromkeys(timing.label for timing in results.ops))
    figure = Figure(figsize=(3 + 3.6 * len(sizes), 1.4 + 0.36 * len(labels)), layout="constrained")
    panels = figure.subplots(1, len(sizes), sharey=True, squeeze=False)[0]
    for panel, tokens in zip(panels, sizes, strict=True):
        longest = 1.0
        for timing in (t for t in results.ops if t.tokens == tokens and t.copies):
            bars = [(-_BAR / 2, timing.ours, _OURS_COLOUR, "")] if timing.ours else []
            if peer := timing.best_peer:
                bars.append((_BAR / 2, timing.peers[peer], _PEER_COLOUR, f", {peer}"))
            for offset, time, colour, name in bars:
                share = min(timing.copies.values()) / time
                bar = panel.barh(labels.index(timing.label) + offset, share, _BAR, color=colour)
                panel.bar_label(bar, [f"{time:.3g} µs{name}"], padding=2, fontsize=7)
                longest = max(longest, share)
        panel.axvline(1, color="black", linewidth=0.6, linestyle=":", zorder=0)
        panel.set(title=f"{tokens} tokens", xlabel="speed, as a share of a copy's", xlim=(0, longest * 1.65))
        panel.set_xticks([0, 0.5, 1])
        panel.xaxis.set_major_formatter(PercentFormatter(1))
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].set_yticks(range(len(labels)), labels, fontsize=8)
    panels[0].set_ylim(len(labels) - 0.4, -0.6)
    figure.suptitle(f"torch-blockops (blue) and the best peer (grey): bf16 on {results.card}")
    figure.savefig(path, dpi=110)
