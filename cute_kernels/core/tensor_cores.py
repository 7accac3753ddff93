"""Products of 16-bit tiles, added to fragments of four fp32 sums. A fragment is a thread's share of 16x8 results."""

from collections.abc import Sequence
from typing import Any

from cutlass import Float32, Int32, Int64, Uint32, cute

from cute_kernels.core import ptx
from cute_kernels.core.numbers import elements


def _operands(start: int, count: int) -> str:
    return "{" + ", ".join(f"${place}" for place in range(start, start + count)) + "}"


def _update(sums: Sequence[cute.Tensor], text: str, *operands: Any) -> None:
    """The sums are the first operands of `text`, and `operands` start at twice their number."""
    old = [value for four in sums for value in elements(four)]
    for place, value in enumerate(ptx.several(Float32, len(old), text, *old, *operands, in_order=True, kept=len(old))):
        sums[place // 4][place % 4] = value


def multiply(sums: cute.Tensor, a: Sequence[Uint32], b: Sequence[Uint32], dtype: Any) -> None:
    """By one warp, for a 16x16 `a` and a 16x8 `b`."""
    name, operands = ptx.HALVES[dtype], ", ".join((_operands(0, 4), _operands(8, 4), _operands(12, 2), _operands(0, 4)))
    _update([sums], f"mma.sync.aligned.m16n8k16.row.col.f32.{name}.{name}.f32 {operands};", *a, *b)


def start_in_warpgroup(
    sums: Sequence[cute.Tensor], tiles: Sequence[Sequence[Uint32]], addresses: Sequence[Int32], dtype: Any
) -> None:
    """By four warps, each with its own 16x16 tiles. Needs Hopper.

    The other operands lie in shared memory, with eight rows for each fragment, in swizzled lines of 128 bytes.
    """
    name, count, lines = ptx.HALVES[dtype], 4 * len(sums), []
    operands: list[Any] = []
    for tile, address in zip(tiles, addresses, strict=True):
        start = 2 * count + len(operands)
        shape = f"m64n{2 * count}k16.f32.{name}.{name}"
        arguments = f"{_operands(0, count)}, {_operands(start, 4)}, ${start + 4}, 1, 1, 1, 0"
        lines.append(f"wgmma.mma_async.sync.aligned.{shape} {arguments};")
        # The descriptor's upper fields say that eight rows take 1,024 bytes, and name the swizzle.
        operands += [*tile, Int64(Uint32(address) >> 4 & 0x3FFF | 1 << 16) | (64 << 32 | 1 << 62)]
    _update(sums, " ".join(["wgmma.fence.sync.aligned;", *lines, "wgmma.commit_group.sync.aligned;"]), *operands)


def finish_in_warpgroup(sums: Sequence[cute.Tensor]) -> None:
    _update(sums, "wgmma.wait_group.sync.aligned 0;")
