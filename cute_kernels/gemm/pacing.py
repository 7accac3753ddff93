"""A launch that streams its weights leaves the memory idle as it starts and ends. Its neighbours can fill that time."""

from collections.abc import Sequence
from typing import NamedTuple

from cute_kernels.core.tile import ceil_div
from cute_kernels.gemm.problem import Overlap
from cute_kernels.gemm.shared import SharedLayout

MEGABYTE = 10**6


class Pacing(NamedTuple):
    """`Overlap` in megabytes of the whole weight, which mean the same for any tile."""

    prefetch: float
    # Whether the loads keep that distance ahead.
    looks_ahead: bool
    # The next kernel may start when no more than this is left to request.
    lead: float
    # Whether that may be before the kernel ahead of this one has finished.
    is_early: bool

    def overlap(self, layout: SharedLayout, outputs: Sequence[int]) -> Overlap:
        turns = ceil_div(layout.k_stages, layout.tile.split_k)
        turn = sum(outputs) * sum(panel.row_bytes for panel in layout.weights) * layout.tile.split_k / MEGABYTE
        prefetch = min(max(round(self.prefetch / turn), self.prefetch > 0), turns)
        release = turns - int(min(self.lead / turn, turns))
        return Overlap(int(prefetch), prefetch * self.looks_ahead, release or -self.is_early)
