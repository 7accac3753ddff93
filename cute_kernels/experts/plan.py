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
from cute_kernels.experts.fp8_rows import add_quantizer
from cute_kernels.experts.sort import MOST_EXPERTS, SortKernel
from cute_kernels.gemm.groups import TILE_ENTRY_BYTES
from cute_kernels.gemm.kernel import ProductKernel
from cute_kernels.gemm.many_rows import ManyRowsKernel
from cute_kernels.gemm.many_rows import tuning as many_rows_tuning
from cute_kernels.gemm.plan import Matrices, format_of, in_whole_words, suits_tma
from cute_kernels.gemm.problem import Activation, Problem, Stack
from cute_kernels.gemm.weights import Fp4Format, Plain
from cute_kernels.runtime import device
from cute_kernels.runtime.steps import Steps

_X, _Y, _INDEX, _WEIGHTS, _MATRICES = range(5)
# The tokens, the picks of each, and the experts.
_Shape = tuple[int, int, int]
# Picks and the rows of a stack are counted in 32 bits.
_MOST = 2**30
# Fewer picks than this are not worth a CTA of the sort.
_LEAST_SHARE = 4


class _Product(NamedTuple):
    problem: Problem
    outputs: int
    # How many tensors its matrices have.
    tensors: int


class _Launch(NamedTuple):
    """A product, with the places of its output and of its matrices' tensors."""

    product: _Product
    y: int
    matrices: range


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
def _plan(products: tuple[_Product, _Product], shape: _Shape, dtypes: tuple[Any, Any], device_index: int) -> Steps:
    """`dtypes` are those of the index and the weights."""
    (tokens, top_k, experts), (index_dtype, weights_dtype), (first, down) = shape, dtypes, products
    steps = Steps([True] * (_MATRICES + first.tensors + down.tensors), device_index)
    is_sorted = first.problem.has_fp8_x or tuning.sorts(*shape)
    gated, outputs = (steps.scratch(tokens * top_k * product.outputs // 2) for product in products)
    of_first = range(_MATRICES, _MATRICES + first.tensors)
    launches = (
        _Launch(first, gated, of_first),
        _Launch(down, outputs, range(of_first.stop, of_first.stop + down.tensors)),
    )
    places = (_add_sorted if is_sorted else _add_unsorted)(steps, launches, shape, index_dtype)
    unsorted = None if is_sorted else index_dtype
    combine = CombineKernel(steps.architecture, down.problem.dtype, weights_dtype, down.outputs, top_k, unsorted)
    steps.add(combine, (outputs, places, _WEIGHTS, _Y), [tokens, experts])
    return steps


def _add_unsorted(steps: Steps, launches: Sequence[_Launch], shape: _Shape, index_dtype: torch.dtype) -> int:
    """Each pick is a product of one row. Return what tells the rows of the picks."""
    (tokens, top_k, experts), x, multiprocessors = shape, _X, device.multiprocessors(steps.device_index)
    for (problem, outputs, _), y, matrices in launches:
        picks, sizes, is_first = tokens * top_k, [outputs] * problem.matrices, x == _X
        picking = {"index_dtype": index_dtype, "picks_a_row": top_k if is_first else 1, "index_is_early": not is_first}
        problem = replace(problem, stack=problem.stack._replace(**picking))
        tile, pacing = tuning.for_picks(problem, picks, sizes, multiprocessors)
        numbers = [picks, *sizes, *pacing, 0.0, 0.0, experts]
        steps.add(ProductKernel(steps.architecture, problem, tile), (x, y, _INDEX, *matrices), numbers)
        x = y
    return _INDEX


def _add_sorted(steps: Steps, launches: Sequence[_Launch], shape: _Shape, index_dtype: torch.dtype) -> int:
    """Reordering a product's input for 4-bit weights is free, since the kernel before writes it anyway."""
    (tokens, top_k, experts), (first, down) = shape, launches
    multiprocessors, of_first = device.multiprocessors(steps.device_index), first.product.problem
    is_fp8 = of_first.has_fp8_x
    reorders = [isinstance(each.product.problem.weights, Fp4Format) and not is_fp8 for each in launches]
    picks, rows = tokens * top_k, tuning.for_sorted(of_first, *shape).rows
    pacing = many_rows_tuning.pacing(reads_once=picks <= rows * experts)
    # The second product's output takes the place of the sorted rows.
    x, places = down.y, steps.scratch(picks)
    tiles = steps.scratch((1 + picks // rows + experts) * TILE_ENTRY_BYTES // 4)
    unsorted, scales = add_quantizer(steps, _X, of_first.dtype, tokens, of_first.width) if is_fp8 else (_X, None)
    x_scales, share = steps.scratch(picks) if is_fp8 else None, max(ceil_div(picks, multiprocessors), _LEAST_SHARE)
    row_bytes = of_first.x_bytes * of_first.width
    sort = SortKernel(steps.architecture, index_dtype, row_bytes, top_k, rows, reorders[0], is_fp8)
    steps.add(sort, (scales, x_scales, unsorted, _INDEX, x, places, tiles), [picks, share, experts])
    for ((problem, outputs, _), y, matrices), of_x, of_y in zip(launches, reorders, (reorders[1], False), strict=True):
        if is_fp8 and x == first.y:
            x, x_scales = add_quantizer(steps, x, problem.dtype, picks, problem.width)
        problem = replace(problem, has_reordered_x=of_x, reorders_y=of_y)
        kernel = ManyRowsKernel(steps.architecture, problem, tuning.for_sorted(problem, *shape))
        # It shares no tile, so any address will do for its scratch memory.
        numbers = [picks, *[outputs] * problem.matrices, multiprocessors, 0, 0.0, 0.0, experts, *pacing]
        steps.add(kernel, (y, x, y, x_scales, tiles, *matrices), numbers)
        x = y
    return places


def _dense(tensor: Tensor) -> Tensor:
    is_aligned = tensor.data_ptr() % VECTOR_BYTES == 0
    return tensor.contiguous() if is_aligned else tensor.clone(memory_format=torch.contiguous_format)


def _product(
    matrices: Matrices, dtype: torch.dtype, inverse: bool, activation: Activation | None, has_fp8_x: bool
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
        tensors += [data if are_halves else _dense(data), *([] if scales is None else [in_whole_words(_dense(scales))])]
        tensors += [] if global_scale is None else [global_scale.contiguous()]
        tensors += [] if bias is None else [bias if are_joined else bias.contiguous()]
    width = stored * (2 if matrices[0][0].dtype is torch.uint8 else 1)
    problem = Problem(weights, dtype, width, len(matrices), bias_dtype=bias_dtype, activation=activation, stack=stack)
    return _Product(replace(problem, has_fp8_x=has_fp8_x), outputs, len(tensors)), tensors


def launch(
    x: Tensor,
    index: Tensor,
    weights: Tensor,
    first: Matrices,
    down: Sequence[Any],
    y: Tensor,
    inverse: bool,
    activation: Activation,
    fp8_activations: bool,
) -> device.Launch | None:
    """Each matrix is stacked over the experts."""
    if index.numel() == 0:
        y.zero_()
        return None
    if index.numel() >= _MOST:
        raise ValueError(f"blockops: the experts take fewer than 2^30 picks in one call, not {index.numel()}")
    gated, of_first = _product(first, x.dtype, inverse, activation, fp8_activations)
    last, of_down = _product([down], x.dtype, inverse, None, fp8_activations)
    steps = _plan((gated, last), (*index.shape, len(down[0])), (index.dtype, weights.dtype), x.get_device())
    return steps.run([_dense(x), y, index.contiguous(), weights.contiguous(), *of_first, *of_down])
