import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from cute_kernels.core import occupancy
from cute_kernels.core.operands import VECTOR_BYTES, Geometry, alignment, describe, has_dense_rows
from cute_kernels.rope import tuning
from cute_kernels.rope.angles import Computed, Table
from cute_kernels.rope.kernel import RopeKernel
from cute_kernels.runtime import cache, device


def head_strides(geometry: Geometry) -> list[int]:
    dtype, shape, strides, _ = geometry
    by_batch, by_token = (strides[0], strides[2]) if len(shape) == 4 else (0, strides[0])
    return [stride * dtype.itemsize for stride in (by_batch, by_token, strides[1], strides[-1])]


def position_strides(geometry: Geometry | None, length: int) -> tuple[int, int]:
    if geometry is None:
        return 0, 0
    _, shape, strides, _ = geometry
    if len(shape) == 2:
        return strides[0] if shape[0] > 1 else 0, strides[1]
    return 0 if shape[0] == length else length * strides[0], strides[0]


def angle_source(name: str, tables: Sequence[Any]) -> tuple[Table | Computed, list[int]]:
    if name == "computed":
        return Computed(tables[0][0], alignment(tables[0])) if tables[0] else Computed(None, VECTOR_BYTES), []
    arguments = []
    for _, shape, strides, _ in tables:
        arguments += [strides[0] if len(shape) == 3 and shape[0] > 1 else 0, strides[-2]]
    return Table(tables[0][0], min(map(alignment, tables))), [*arguments, shape[-2]]


@functools.lru_cache(maxsize=1024)
def _plan(
    geometries: tuple[Any, ...],
    source_name: str,
    pairs: int,
    interleaved: bool,
    turns_back: bool,
    in_place: bool,
    device_index: int,
) -> tuple[Callable[..., None], list[int]]:
    heads, positions, tables = geometries[:4], geometries[4], geometries[5:]
    dtype, shape = heads[0][:2]
    batch, length = (shape[0], shape[2]) if len(shape) == 4 else (1, shape[0])
    q_heads, k_heads, head_dim = shape[1], heads[1][1][1], shape[-1]
    present = [geometry for geometry in heads if 0 not in geometry[1]]
    vector = math.gcd(min(map(alignment, present)) // dtype.itemsize, head_dim, 2 * pairs if interleaved else pairs)
    source, source_arguments = angle_source(source_name, tables)
    few = batch * length * (q_heads + k_heads) * head_dim < occupancy.FEW_VALUES
    kernel = RopeKernel(
        architecture=device.architecture(device_index),
        dtype=dtype,
        q_heads=q_heads,
        k_heads=k_heads,
        head_dim=head_dim,
        pairs=pairs,
        interleaved=interleaved,
        turns_back=turns_back,
        in_place=in_place,
        vector=vector if all(map(has_dense_rows, present)) else 1,
        position_dtype=positions and positions[0],
        source=source,
        heads_per_thread=tuning.heads_per_thread(q_heads + k_heads, interleaved, isinstance(source, Computed), few),
    )
    strides = [stride for geometry in heads for stride in head_strides(geometry)]
    return cache.load(kernel), [
        *strides,
        *position_strides(positions, length),
        length,
        batch * length,
        *source_arguments,
    ]


def launch(
    inputs: tuple[torch.Tensor, torch.Tensor],
    outputs: tuple[torch.Tensor, torch.Tensor] | None,
    positions: torch.Tensor | None,
    interleaved: bool,
    turns_back: bool,
    angles: tuple[str, int, tuple[Any, ...], tuple[float, ...]],
) -> device.Launch | None:
    """Without `outputs`, work in place. Return the launch, unless there was none or it took copies.

    `angles` is `("table", pairs, (cos, sin), ())` or `("computed", pairs, (inv_freq,), (base, scale))`.
    """
    source_name, pairs, tables, scalars = angles
    if not any(tensor.numel() for tensor in inputs):
        return None
    if source_name == "table" and tables[0].numel() == 0:
        # Every position lies outside an empty table, and the kernel has no row to read instead.
        for tensor in outputs or inputs:
            tensor.fill_(math.nan)
        return None
    if pairs > 1 and any(table is not None and table.stride(-1) != 1 for table in tables):
        launch(
            inputs,
            outputs,
            positions,
            interleaved,
            turns_back,
            (source_name, pairs, tuple(t.contiguous() for t in tables), scalars),
        )
        return None
    tensors = (*inputs, *(outputs or inputs), positions, *tables)
    function, arguments = _plan(
        describe(tensors), source_name, pairs, interleaved, turns_back, not outputs, inputs[0].get_device()
    )
    if source_name == "computed":
        base, scale = scalars
        scalars = base ** (-1 / pairs), scale
    return device.run(function, tensors, *arguments, *scalars)
