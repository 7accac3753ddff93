"""Tensor-core products of 16-bit tiles: `C[16, 8] += A[16, 16] @ B[16, 8]`, with fp32 accumulators.

A fragment is one thread's share of a tile. With `g = lane // 4` and `t = 2 * (lane % 4)`, and two values to a word:

            columns t, t+1   t+8, t+9                     column g                   columns t   t+1
    A  row g        word 0     word 2     B  rows t, t+1    word 0     C  row g              0     1
       row g+8      word 1     word 3        rows t+8, t+9  word 1        row g+8            2     3
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from cutlass import Float32, Int32, Uint32, cute

from cute_kernels.core import ptx
from cute_kernels.core.numbers import elements
from cute_kernels.core.ptx import registers


def _update(sums: Sequence[cute.Tensor], text: str, *operands: Any) -> None:
    """The sums are the first operands of `text`, and `operands` start at twice their number."""
    old = [value for four in sums for value in elements(four)]
    for place, value in enumerate(ptx.several(Float32, len(old), text, *old, *operands, in_order=True, kept=len(old))):
        sums[place // 4][place % 4] = value


def load_matrices(address: Int32, *, transposed: bool = False) -> list[Uint32]:
    """A word from each of four 8x8 matrices in shared memory. Lanes 8i to 8i + 7 give the rows of matrix i."""
    text = f"ldmatrix.sync.aligned.m8n8.x4{'.trans' if transposed else ''}.shared.b16 {registers(0, 4)}, [$4];"
    return ptx.several(Uint32, 4, text, address, in_order=True)


def mma_sync(sums: cute.Tensor, a: Sequence[Uint32], b: Sequence[Uint32], dtype: Any) -> None:
    name, operands = ptx.HALVES[dtype], ", ".join((registers(0, 4), registers(8, 4), registers(12, 2), registers(0, 4)))
    _update([sums], f"mma.sync.aligned.m16n8k16.row.col.f32.{name}.{name}.f32 {operands};", *a, *b)


class Product(NamedTuple):
    """One wgmma. B lies in shared memory, with eight rows for each C fragment, in swizzled lines of 128 bytes."""

    a: Sequence[Uint32]
    b: Int32


def descriptor(address: Int32) -> Int32:
    """Of B. It counts in units of 16 bytes."""
    return address >> 4 & 0x3FFF | 1 << 16


def start_wgmmas(sums: Sequence[cute.Tensor], products: Sequence[Product], element: str) -> None:
    """One group, by a warpgroup whose warps each hold their own A fragments. Needs Hopper."""
    count, lines = 4 * len(sums), ["wgmma.fence.sync.aligned;"]
    # FP8 takes twice the depth, and has no transposed form to decline.
    depth, options = (32, "1, 1, 1") if element == "e4m3" else (16, "1, 1, 1, 0")
    operands: list[Any] = []
    for a, b in products:
        start = 2 * count + len(operands)
        arguments = f"{registers(0, count)}, {registers(start, 4)}, b, {options}"
        # The descriptor's upper half says that eight rows take 1,024 bytes, and names the swizzle.
        lines.append(f"mov.b64 b, {{${start + 4}, {64 | 1 << 30}}};")
        lines.append(f"wgmma.mma_async.sync.aligned.m64n{2 * count}k{depth}.f32.{element}.{element} {arguments};")
        operands += [*a, b]
    text = " ".join(["{ .reg .b64 b;", *lines, "wgmma.commit_group.sync.aligned; }"])
    _update(sums, text, *operands)


def await_wgmmas(pending: int) -> None:
    """Until no more than this many groups are running. Only `finish_wgmma` makes the sums readable."""
    ptx.effect(f"wgmma.wait_group.sync.aligned {pending};")


def finish_wgmma(sums: Sequence[cute.Tensor]) -> None:
    _update(sums, "wgmma.wait_group.sync.aligned 0;")
