"""Brings a block's rows of one operand from global memory into the stages."""

import functools
from dataclasses import dataclass
from typing import Any

import cutlass
from cutlass import Int32, Int64, Uint32, cute

from cute_kernels.core import ptx
from cute_kernels.core.control import repeat, when
from cute_kernels.core.numbers import elements
from cute_kernels.core.tile import load_vector
from cute_kernels.nvfp4_linear.tile import Panel


@dataclass(frozen=True)
class Feed:
    """Rows past the last are left as they were, since they reach no output. Values past a row's end become zeros."""

    panel: Panel
    threads: int
    address: Int64
    row_bytes: int
    alignment: int
    rows_left: Int32
    hint: str = ""

    def fetch(self, stage: Int32, slot: Int32) -> None:
        """Start copying each row's bytes of this stage to the shared memory at `slot`."""
        panel, size = self.panel, min(self.alignment, self.panel.row_bytes)
        thread, across = Uint32(cute.arch.thread_idx()[0]), min(panel.row_bytes // size, self.threads)
        row, offset, down = Int32(thread // across), Int32(thread % across) * size, self.threads // across
        in_row = stage * panel.row_bytes + offset
        source = self.address + Int64(row) * self.row_bytes + Int64(in_row)
        rows_left = cutlass.min(self.rows_left, panel.rows) - row

        def copy(more_rows: int, more_bytes: int) -> None:
            target = slot + panel.place(row, offset, more_rows, more_bytes)
            when(
                self.row_bytes % panel.row_bytes == 0 or in_row < self.row_bytes - more_bytes,
                lambda: _copy(target, source + (more_rows * self.row_bytes + more_bytes), size, self.hint),
                lambda: ptx.store_shared(target, Uint32(0), size),
            )

        for more_rows in range(0, panel.rows, down):
            for more_bytes in range(0, panel.row_bytes, across * size):
                when(more_rows < rows_left, functools.partial(copy, more_rows, more_bytes))

    def prefetch(self, stages: int, part: Any, parts: int) -> None:
        """Start the first stages on their way to L2. The blocks of a cluster take its rows in turn."""
        size = min(stages * self.panel.row_bytes, self.row_bytes) & -16
        if size and self.alignment == 16:
            repeat(
                cute.arch.thread_idx()[0] * parts + part,
                cutlass.min(self.rows_left, self.panel.rows),
                self.threads * parts,
                lambda row: ptx.prefetch_to_l2(self.address + Int64(row) * self.row_bytes, Int32(size)),
            )


def _copy(target: Int32, source: Int64, size: int, hint: str) -> None:
    if size >= 4:
        ptx.copy_to_shared(target, source, size, hint)
    else:
        (value,) = elements(load_vector(cutlass.Uint8 if size == 1 else cutlass.Uint16, source, 1))
        ptx.store_shared(target, value.to(Uint32), size)
