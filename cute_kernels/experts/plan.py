import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cute_kernels.core.operands import VECTOR_BYTES
from cute_kernels.core.tile import ceil_div
from cute_kernels.experts import tuning
from cute_kernels.experts.combine import CombineKernel
from cute_kernels.experts.sort import MOST_EXPERTS, SortKernel
from cute_kernels.gemm.many_rows import ManyRowsKernel
from cute_kernels.gemm.many_rows.groups import TILE_ENTRY_BYTES
from cute_kernels.gemm.many_rows.stream_k import scratch_bytes
from cute_kernels.gemm.many_rows.tuning import tile_count
from cute_kernels.gemm.plan import Matrices, format_of, suits_tma
from cute_kernels.gemm.problem import Activation, Problem, Stack
from cute_kernels.gemm.weights import Plain
from cute_kernels.runtime import device
from cute_kernels.runtime.steps import Steps

_X, _Y, _INDEX, _WEIGHTS = range(4)
# Picks and the rows of a stack are counted in 32 bits.
_MOST = 2**30
# Fewer picks than this are not worth a CTA of the sort.
_LEAST_SHARE = 4


class _Product(NamedTuple):
    problem: Problem
    outputs: int
    # How many tensors its matrices have.
    tensors: int


def _kind(matrix: Sequence[Any], inverse: bool = False) -> tuple[Any, torch.dtype | None]:
    data, scales, global_scale, bias = matrix
    one_expert = data[0], None if scales is None else scales[0], global_scale, None
    return format_of(one_expert, inverse), None if bias is None else bias.dtype


def takes(x: Tensor, first: Matrices, down: Sequence[Any]) -> bool:
    experts, *widths = len(down[0]), x.shape[-1], first[0][0].shape[1]
    return (
        x.itemsize == 2
        and 0 < experts <= MOST_EXPERTS
        and all(0 < width * experts < _MOST and suits_tma(width, x.get_device()) for width in widths)
        and len(set(map(_kind, first))) == 1
    )


@functools.lru_cache(maxsize=1024)
def _plan(
    products: tuple[_Product, _Product], shape: tuple[int, int, int], dtypes: tuple[Any, Any], device_index: int
) -> Steps:
    """`shape` has the tokens, the picks of each, and the experts. `dtypes` are those of the index and the weights."""
    (tokens, top_k, experts), (index_dtype, weights_dtype), (first, down) = shape, dtypes, products
    steps = Steps([True] * (4 + first.tensors + down.tensors), device_index)
    picks, hidden, multiprocessors = tokens * top_k, down.outputs, device.multiprocessors(device_index)
    is_sorted, x, groups, places, place = tuning.sorts(*shape), _X, _INDEX, _INDEX, 4
    gated, outputs = (steps.scratch(picks * product.outputs // 2) for product in products)
    if is_sorted:
        rows = tuning.choose(first.problem, *shape).rows
        # The second product's output takes the place of the sorted rows.
        x, places = outputs, steps.scratch(picks)
        groups = steps.scratch((1 + picks // rows + experts) * TILE_ENTRY_BYTES // 4)
        sort = SortKernel(steps.architecture, index_dtype, 2 * hidden, top_k, rows)
        share = max(ceil_div(picks, multiprocessors), _LEAST_SHARE)
        steps.add(sort, (_X, _INDEX, x, places, groups), [picks, share, experts])
    for (problem, width, count), y, sharing in zip(products, (gated, outputs), (top_k, 1), strict=True):
        tile, sizes, shared_tiles = tuning.choose(problem, *shape), [width] * problem.matrices, 0
        if not is_sorted:
            # Only here is the list of tiles known, and with it the order of a shared tile's sums.
            problem = replace(problem, stack=problem.stack._replace(index_dtype=index_dtype, picks_a_row=sharing))
            shared_tiles = tile_count(problem, tile, picks * tile.rows, sizes) % multiprocessors
        scratch = steps.scratch(scratch_bytes(tile, multiprocessors) // 4 if shared_tiles else 1)
        tensors = scratch, x, y, groups, *range(place, place + count)
        numbers = [picks, *sizes, multiprocessors, shared_tiles, 0.0, 0.0, experts]
        steps.add(ManyRowsKernel(steps.architecture, problem, tile), tensors, numbers)
        x, place = y, place + count
    unsorted = None if is_sorted else index_dtype
    combine = CombineKernel(steps.architecture, down.problem.dtype, weights_dtype, hidden, top_k, unsorted)
    steps.add(combine, (outputs, places, _WEIGHTS, _Y), [tokens, experts])
    return steps


def _dense(tensor: Tensor) -> Tensor:
    is_aligned = tensor.data_ptr() % VECTOR_BYTES == 0
    return tensor.contiguous() if is_aligned else tensor.clone(memory_format=torch.contiguous_format)


def _product(
    matrices: Matrices, dtype: torch.dtype, inverse: bool, activation: Activation | None
) -> tuple[_Product, list[Tensor]]:
    """Gate and up may be parts of one tensor, where they are 16-bit weights or biases."""
    (weights, bias_dtype), (_, outputs, stored) = _kind(matrices[0], inverse), matrices[0][0].shape
    are_halves = isinstance(weights, Plain) and all(
        data.stride() == (2 * outputs * stored, stored, 1) and data.data_ptr() % VECTOR_BYTES == 0
        for data, *_ in matrices
    )
    strides = {bias.stride() for *_, bias in matrices if bias is not None}
    are_joined = strides in ({(2 * outputs, 1)}, {(2 * outputs, 2)})
    stack, tensors = Stack(1 + are_halves, *((2, strides.pop()[1]) if are_joined else (1, 1))), []
    for data, scales, global_scale, bias in matrices:
        tensors += [data if are_halves else _dense(data), *([] if scales is None else [_dense(scales)])]
        tensors += [] if global_scale is None else [global_scale.contiguous()]
        tensors += [] if bias is None else [bias if are_joined else bias.contiguous()]
    width = stored * (2 if matrices[0][0].dtype is torch.uint8 else 1)
    problem = Problem(weights, dtype, width, len(matrices), bias_dtype=bias_dtype, activation=activation, stack=stack)
    return _Product(problem, outputs, len(tensors)), tensors


def launch(
    x: Tensor,
    index: Tensor,
    weights: Tensor,
    first: Matrices,
    down: Sequence[Any],
    y: Tensor,
    inverse: bool,
    activation: Activation,
) -> device.Launch | None:
    """Each matrix is stacked over the experts."""
    if index.numel() == 0:
        y.zero_()
        return None
    if index.numel() >= _MOST:
        raise ValueError(f"blockops: the experts take fewer than 2^30 picks in one call, not {index.numel()}")
    gated, of_first = _product(first, x.dtype, inverse, activation)
    last, of_down = _product([down], x.dtype, inverse, None)
    steps = _plan((gated, last), (*index.shape, len(down[0])), (index.dtype, weights.dtype), x.get_device())
    return steps.run([_dense(x), y, index.contiguous(), weights.contiguous(), *of_first, *of_down])
