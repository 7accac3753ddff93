"""The scales under which a block is swept."""

from dataclasses import dataclass

import cutlass
from cutlass import Float32, Int32, Uint32

from cute_kernels.core import ptx
from cute_kernels.formats import e2m1
from cute_kernels.formats.float8 import E4M3


@dataclass(frozen=True)
class ScaleSearch:
    block: int
    # The bytes that are tried, counted from the block's own.
    steps: tuple[int, ...]

    def byte(self, largest: Float32, step: Int32 | int) -> Uint32:
        raise NotImplementedError

    def value(self, byte: Uint32) -> Float32:
        raise NotImplementedError

    @property
    def nan_byte(self) -> int:
        raise NotImplementedError


class _NVFP4(ScaleSearch):
    nan_byte = 0x7F

    def byte(self, largest: Float32, step: Int32 | int) -> Uint32:
        wanted = ptx.smaller(ptx.larger(ptx.divide(largest, e2m1.LARGEST), E4M3.smallest_normal), E4M3.largest)
        return _clamped(Int32(E4M3.byte_of_normal(E4M3.round_normal(wanted))) + step, 0x08, 0x7E)

    def value(self, byte: Uint32) -> Float32:
        return E4M3.normal_of_byte(byte)


class _MXFP4(ScaleSearch):
    nan_byte = 0xFF

    def byte(self, largest: Float32, step: Int32 | int) -> Uint32:
        return _clamped(Int32(largest.bitcast(Uint32) >> 23) - 2 + step, 1, 252)

    def value(self, byte: Uint32) -> Float32:
        return (byte << 23).bitcast(Float32)


def _clamped(byte: Int32, least: int, most: int) -> Uint32:
    return Uint32(cutlass.min(cutlass.max(byte, least), most))


SEARCHES = {"nvfp4": _NVFP4(16, (0, -1, -2, 1, 2, 3, 4, 5, 6)), "mxfp4": _MXFP4(32, (0, -1, 1))}
