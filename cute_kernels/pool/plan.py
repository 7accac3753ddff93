"""Picks a kernel by layout. What one kernel cannot finish, it leaves as shorter fp32 maps, which are pooled in turn."""

import functools
import math
from dataclasses import dataclass, replace
from typing import Any

import torch

from cute_kernels.core import occupancy
from cute_kernels.core.columns import Extent, Matrices, widest_vector
from cute_kernels.core.operands import (
    VECTOR_BYTES,
    Geometry,
    RowOperands,
    alignment,
    contiguous,
    describe,
    is_contiguous,
    merge,
)
from cute_kernels.core.tile import ceil_div
from cute_kernels.pool import tuning
from cute_kernels.pool.columns import ColumnKernel
from cute_kernels.pool.packed import PackedKernel
from cute_kernels.pool.runs import RunKernel
from cute_kernels.pool.statistic import Statistic
from cute_kernels.runtime import device
from cute_kernels.runtime.steps import Steps


def _simplified(geometry: Geometry) -> Geometry:
    """Put the spatial dimensions in their order in memory, and merge them where that is possible."""
    dtype, shape, strides, address = geometry
    order = sorted(range(2, len(shape)), key=lambda dim: -strides[dim])
    extents, dims = merge([shape[dim] for dim in order], [[strides[dim] for dim in order]])
    spatial_strides = [strides[order[dim]] for dim in reversed(dims)] or [1]
    return dtype, (*shape[:2], *reversed(extents)), (*strides[:2], *spatial_strides), address


def _is_readable(geometry: Geometry) -> bool:
    _, shape, strides, _ = _simplified(geometry)
    return strides[-1] == 1 or strides[1] == 1 or shape[1] == 1


@dataclass(frozen=True)
class _Pooling:
    steps: Steps
    target: int
    target_dtype: torch.dtype
    map_size: int

    def add(self, statistic: Statistic, source: int, geometry: Geometry) -> None:
        geometry = _simplified(geometry)
        dtype, shape, strides, address = geometry
        few = math.prod(shape) < occupancy.FEW_VALUES
        packed = not (few or address or statistic.reads_partials) and is_contiguous(geometry)
        if packed and dtype is self.target_dtype and (tile := tuning.packed_maps(shape[-1] * dtype.itemsize)):
            kernel = PackedKernel(self.steps.architecture, statistic, dtype, shape[-1], *tile)
            self.steps.add(kernel, (source, self.target), [shape[0] * shape[1]])
        elif strides[-1] == 1:
            self._add_runs(statistic, source, geometry, few)
        else:
            self.add_columns(statistic, source, geometry, few)

    def _output(self, statistic: Statistic, maps: int, partials: int) -> tuple[Statistic, int, torch.dtype]:
        if partials == 1:
            return statistic, self.target, self.target_dtype
        return replace(statistic, writes_partials=True), self.steps.scratch(maps * partials), torch.float32

    def _add_runs(self, statistic: Statistic, source: int, geometry: Geometry, few: bool) -> None:
        dtype, shape, _, _ = geometry
        run_bytes = shape[-1] * dtype.itemsize
        vectors = max(run_bytes // VECTOR_BYTES, 1)
        tile, rounds = tuning.runs(math.prod(shape[:-1]), vectors, few)
        part_vectors = rounds * tile.threads * tile.steps
        parts = ceil_div(vectors, part_vectors)
        partials = math.prod(shape[2:-1]) * parts
        own_statistic, output, output_dtype = self._output(statistic, shape[0] * shape[1], partials)
        operands, arguments = RowOperands.plan_starts([geometry], 1)
        aligned = math.gcd(alignment(geometry), run_bytes) == VECTOR_BYTES
        kernel = RunKernel(self.steps.architecture, own_statistic, operands, output_dtype, tile, aligned)
        self.steps.add(kernel, (output, source), [*arguments, shape[-1], parts, part_vectors, float(self.map_size)])
        if partials > 1:
            self.add(replace(statistic, reads_partials=True), output, contiguous(torch.float32, (*shape[:2], partials)))

    def add_columns(self, statistic: Statistic, source: int, geometry: Geometry, few: bool) -> None:
        dtype, (batch, channels, *outer, height), (by_batch, _, *by_outer, by_row), address = geometry
        # Several pixels make one row, where a pixel alone would be too narrow for whole vectors.
        # That leaves a partial result for each of them, so doing it to partial results might never end.
        pixels = 1
        if by_row == channels and not few and not statistic.reads_partials:
            pixels = math.gcd(height, VECTOR_BYTES // math.gcd(VECTOR_BYTES, channels * dtype.itemsize))
        height, width = height // pixels, channels * pixels
        x = dtype, (batch, *outer, height, width), (by_batch, *by_outer, by_row * pixels, 1), address
        count, vector = batch * math.prod(outer), widest_vector([x])
        # Sums of a weight's gradient are as tall as the batch allows, which must cause no compile.
        steady = statistic.name == "sum"
        tile = tuning.summed_columns(width, vector) if steady else tuning.pooled_columns(count, height, width, vector)
        rounds = occupancy.rounds_a_part(ceil_div(height, tile.height), tuning.column_blocks(tile, count, width))
        extent = Extent.cut(height, width, tile, rounds)
        partials = math.prod(outer) * extent.parts * pixels
        own_statistic, output, output_dtype = self._output(statistic, batch * channels, partials)
        y = contiguous(output_dtype, (batch, *outer, extent.parts, width))
        matrices, arguments = Matrices.plan(tile, [x, y], extent)
        kernel = ColumnKernel(
            self.steps.architecture, own_statistic, matrices, steady or occupancy.few_columns(math.prod(x[1]))
        )
        self.steps.add(kernel, (source, output), [*arguments, float(self.map_size)])
        if partials > 1:
            self.add(replace(statistic, reads_partials=True), output, _partial_columns(batch, partials, channels))


def _partial_columns(count: int, height: int, width: int) -> Geometry:
    return torch.float32, (count, width, height), (height * width, 1, width), 0


def add_column_sums(steps: Steps, source: int, shape: tuple[int, int, int], target: int, dtype: torch.dtype) -> None:
    """Add up contiguous fp32 `[count, height, width]` into `[count, width]`, in a fixed order."""
    pooling = _Pooling(steps, target, dtype, shape[1])
    pooling.add_columns(Statistic("sum", reads_partials=True), source, _partial_columns(*shape), few=True)


@functools.lru_cache(maxsize=1024)
def _plan(statistic: tuple[Any, ...], geometries: tuple[Any, ...], device_index: int) -> Steps | None:
    x, steps = geometries[0], Steps(geometries, device_index)
    if not _is_readable(x):
        return None
    _Pooling(steps, 1, x[0], math.prod(x[1][2:])).add(Statistic(*statistic), 0, x)
    return steps


def launch(statistic: tuple[Any, ...], x: torch.Tensor, y: torch.Tensor) -> device.Launch | None:
    if x.numel() == 0:
        y.fill_(Statistic(*statistic).identity)
        return None
    steps = _plan(statistic, describe((x, y)), x.get_device())
    return launch(statistic, x.contiguous(), y) if steps is None else steps.run((x, y))
