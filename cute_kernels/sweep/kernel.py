"""A CTA takes 32 rows through all their blocks, a row to a lane.

For each block, the warps first share out the earlier columns, and sum what their errors add to the block. Then each
warp sweeps the block in registers under a scale of its own, and the one with the least loss stores its result.
"""

import math
import operator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from cutlass import Float32, Int32, Int64, Uint8, Uint32, cute

from cute_kernels.core import ptx
from cute_kernels.core.control import await_earlier_kernels, pick, repeat, select, when
from cute_kernels.core.numbers import ELEMENT_TYPES, elements, fragment_of, magnitude, pairwise
from cute_kernels.core.tile import load_vector, store_vector
from cute_kernels.formats import e2m1
from cute_kernels.runtime.device import Architecture
from cute_kernels.sweep.scales import ScaleSearch

ROWS = 32
_WARPS = 16
# The earlier columns that a warp takes at a time.
_DEPTH = 16
# The bytes of one float for each of a CTA's rows.
_COLUMN = 4 * ROWS


class _Arguments(NamedTuple):
    weight: Int64
    factor: Int64
    data: Int64
    scales: Int64
    # fp32 `[CTAs, K / 4, ROWS, 4]`: each rounded column's error over the factor's diagonal.
    errors: Int64
    row_stride: Int64
    column_stride: Int64
    factor_stride: Int64
    rows: Int64
    width: Int32


class _Shared(NamedTuple):
    """Offsets in bytes, of floats. It opens with the warps' sums, `[warps, block, ROWS]`."""

    values: int  # [block, ROWS]
    feedback: int  # [block, block]: the factor's rows over their diagonal, which itself stays as it is
    losses: int  # [warps, ROWS]
    end: int

    @staticmethod
    def of(block: int) -> "_Shared":
        values = _WARPS * block * _COLUMN
        feedback = values + block * _COLUMN
        losses = feedback + 4 * block * block
        return _Shared(values, feedback, losses, losses + _WARPS * _COLUMN)


@dataclass(frozen=True)
class SweepKernel:
    architecture: Architecture
    dtype: torch.dtype
    search: ScaleSearch

    def argument_types(self) -> list[Any]:
        return list(_Arguments.__annotations__.values())

    @cute.jit
    def __call__(self, stream: Any, arguments: tuple) -> None:
        self._launch(stream, arguments)

    def _launch(self, stream: Any, arguments: tuple) -> None:
        self.blockops_sweep_fp4(arguments).launch(
            grid=[Int32((_Arguments(*arguments).rows + (ROWS - 1)) // ROWS), 1, 1],
            block=[_WARPS * ROWS, 1, 1],
            smem=_Shared.of(self.search.block).end,
            stream=stream,
            use_pdl=self.architecture.overlaps_launches,
        )

    @cute.kernel
    def blockops_sweep_fp4(self, arguments: tuple) -> None:
        self._trace(arguments)

    def _trace(self, arguments: tuple) -> None:
        call = _Arguments(*arguments)
        rows = _Rows(self, call)
        await_earlier_kernels(self.architecture)
        repeat(Int32(0), call.width, self.search.block, rows.round_block)


def _read(address: Int32, count: int = 1) -> list[Float32]:
    """One float of shared memory, or a multiple of four."""
    size = min(4 * count, 16)
    return [word.bitcast(Float32) for at in range(0, 4 * count, size) for word in ptx.load_shared(address + at, size)]


def _write(address: Int32, value: Float32) -> None:
    ptx.store_shared(address, value.bitcast(Uint32))


def _nearest(value: Float32) -> Float32:
    """Adding a large number drops all but one bit of the mantissa."""
    value = ptx.smaller(ptx.larger(value, -e2m1.LARGEST), e2m1.LARGEST)
    power = ptx.larger((value.bitcast(Uint32) & 0x7F800000).bitcast(Float32), 1.0)
    return ptx.fma(power, -1.5 * 2**22, ptx.fma(power, 1.5 * 2**22, value))


class _Rows:
    def __init__(self, kernel: SweepKernel, call: _Arguments) -> None:
        self._call, self._search, self._block = call, kernel.search, kernel.search.block
        self._dtype = ELEMENT_TYPES[kernel.dtype]
        self._thread, cta = Int32(cute.arch.thread_idx()[0]), Int64(cute.arch.block_idx()[0])
        self._warp, self._lane = self._thread // ROWS, self._thread % ROWS
        self._row = cta * ROWS + Int64(self._lane)
        self._is_row = self._row < call.rows
        self._errors = call.errors + cta * Int64(call.width) * _COLUMN + Int64(16 * self._lane)
        self._shared, self._at = Int32(cute.arch.get_dyn_smem(Uint8, 16).toint()), _Shared.of(self._block)

    def round_block(self, first: Int32) -> None:
        self._stage_feedback(first)
        self._sum_corrections(first)
        cute.arch.barrier()
        self._correct_values(first)
        cute.arch.barrier()
        self._sweep_and_store(first)
        # Publishes the errors to the other warps.
        cute.arch.barrier()

    def _factor(self, row: Int32, column: Int32) -> Float32:
        offset = Int64(row) * self._call.factor_stride + Int64(column)
        return load_vector(Float32, self._call.factor + 4 * offset, 1)[0]

    def _errors_at(self, column: Int32) -> Int64:
        """The address of this row's four errors from a column that is a multiple of 4."""
        return self._errors + Int64(column) * _COLUMN

    def _stage_feedback(self, first: Int32) -> None:
        def stage(index: Int32) -> None:
            row, column = first + index // self._block, first + index % self._block
            value, pivot = self._factor(row, column), self._factor(row, row)
            _write(self._shared + self._at.feedback + 4 * index, select(row == column, pivot, ptx.divide(value, pivot)))

        repeat(self._thread, self._block**2, _WARPS * ROWS, stage)

    def _sum_corrections(self, first: Int32) -> None:
        block, lane = self._block, self._lane
        # Until the warp's sums go there, this holds its tile of the factor, `[_DEPTH, block]`.
        own = self._shared + self._warp * (block * _COLUMN)
        sums = fragment_of([Float32(0.0)] * block, Float32)

        def add(start: Int32) -> None:
            fours = [load_vector(Float32, self._errors_at(start + at), 4) for at in range(0, _DEPTH, 4)]
            rows = range(0, _DEPTH, ROWS // block)
            tile = [self._factor(start + lane // block + row, first + lane % block) for row in rows]
            for at, value in enumerate(tile):
                _write(own + 4 * lane + at * _COLUMN, value)
            cute.arch.sync_warp()
            for row, error in enumerate(each for four in fours for each in elements(four)):
                for column, value in enumerate(_read(own + 4 * block * row, block)):
                    sums[column] = ptx.fma(error, value, sums[column])
            cute.arch.sync_warp()

        repeat(self._warp * _DEPTH, first, _WARPS * _DEPTH, add)
        for column, total in enumerate(elements(sums)):
            _write(own + 4 * lane + column * _COLUMN, total)

    def _correct_values(self, first: Int32) -> None:
        call = self._call
        for lowest in range(0, self._block, _WARPS):
            column = self._warp + lowest
            offset = self._row * call.row_stride + Int64(first + column) * call.column_stride
            weight = load_vector(self._dtype, call.weight + offset * (self._dtype.width // 8), 1, self._is_row)[0]
            place = self._shared + column * _COLUMN + 4 * self._lane
            total = pairwise(operator.add, [_read(place + warp * self._block * _COLUMN)[0] for warp in range(_WARPS)])
            _write(place + self._at.values, weight.to(Float32) - total)

    def _pivot(self, column: int) -> Float32:
        return _read(self._shared + self._at.feedback + 4 * column * (self._block + 1))[0]

    def _swept(self, values: list[Float32]) -> tuple[list[Uint32], list[Float32]]:
        """The words of codes and the errors, for values in units of their scale."""
        errors, rounded = list(values), []
        for index in range(self._block):
            rounded.append(_nearest(errors[index]))
            errors[index] -= rounded[index]
            aligned = index // 4 * 4
            feedback = _read(
                self._shared + self._at.feedback + 4 * (index * self._block + aligned), self._block - aligned
            )
            for later in range(index + 1, self._block):
                errors[later] = ptx.fma(-errors[index], feedback[later - aligned], errors[later])
        return e2m1.encode(rounded, Float32(1.0)), errors

    def _loss(self, errors: list[Float32], relative_scale: Float32) -> Float32:
        """Relative pivots and scales keep the squares in range."""
        unit = self._pivot(0) * relative_scale
        weighted = [error * ptx.divide(unit, self._pivot(column)) for column, error in enumerate(errors)]
        return pairwise(operator.add, [ptx.multiply(each, each) for each in weighted])

    def _best_warp(self, loss: Float32) -> Int32:
        """The first with the least loss for this row."""
        losses = self._shared + self._at.losses + 4 * self._lane
        _write(losses + self._warp * _COLUMN, loss)
        cute.arch.barrier()
        best, least = Int32(0), _read(losses)[0]
        for warp in range(1, len(self._search.steps)):
            other = _read(losses + warp * _COLUMN)[0]
            best, least = select(other < least, Int32(warp), best), select(other < least, other, least)
        return best

    def _sweep_and_store(self, first: Int32) -> None:
        call, search, block = self._call, self._search, self._block
        values = [_read(self._shared + self._at.values + 4 * self._lane + at * _COLUMN)[0] for at in range(block)]
        largest = pairwise(lambda a, b: ptx.larger(a, b, spread_nan=True), [magnitude(each) for each in values])
        # A warp that has no step of its own repeats the first.
        byte = search.byte(largest, pick(self._warp, [Int32(step) for step in search.steps]))
        scale = search.value(byte)
        codes, errors = self._swept([ptx.divide(value, scale) for value in values])
        best = self._best_warp(self._loss(errors, ptx.divide(scale, search.value(search.byte(largest, 0)))))

        def store() -> None:
            passed_on = [ptx.divide(error * scale, self._pivot(column)) for column, error in enumerate(errors)]
            for at in range(0, block, 4):
                store_vector(fragment_of(passed_on[at : at + 4], Float32), self._errors_at(first + at))
            index, is_finite = self._row * Int64(call.width // block) + Int64(first // block), largest < math.inf
            words = [select(is_finite, word, 0) for word in codes]
            store_vector(fragment_of(words, Uint32), call.data + index * (block // 2), self._is_row)
            stored = select(is_finite, byte, search.nan_byte).to(Uint8)
            store_vector(fragment_of([stored], Uint8), call.scales + index, self._is_row)

        when(best == self._warp, store)
