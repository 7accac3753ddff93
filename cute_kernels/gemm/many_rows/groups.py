"""A grouped product: the weight is a stack, and each tile of rows has an expert of its own.

Sorted rows come with a list of their tiles. Its first entry holds their number, and each other one an expert, a first
row and a number of rows. Unsorted rows come with the index of experts, and each pick is a tile of one row.
"""

from typing import Any

import torch
from cutlass import Int32, Int64, Uint32, cute

from cute_kernels.core.control import select
from cute_kernels.core.numbers import ELEMENT_TYPES, elements
from cute_kernels.core.tile import load_vector
from cute_kernels.gemm.problem import Arguments, Matrix, Problem
from cute_kernels.gemm.scheduler import Work

TILE_ENTRY_BYTES = 16


def picked_expert(dtype: torch.dtype, index: Int64, pick: Int32, experts: Int32, exists: Any = True) -> Int32:
    """-1 for one out of range."""
    expert = Int64(load_vector(ELEMENT_TYPES[dtype], index + dtype.itemsize * Int64(pick), 1, exists, -1)[0])
    return select((expert >= 0) & (expert < Int64(experts)), Int32(expert), -1)


def row_tiles(problem: Problem, call: Arguments) -> Int32:
    if problem.stack.index_dtype is not None:
        return Int32(call.rows)
    return cute.arch.make_warp_uniform(load_vector(Int32, call.groups, 1)[0])


def narrowed(problem: Problem, call: Arguments, work: Work, row_tile: Int32) -> tuple[Work, Any]:
    """The work with the tile's own rows and expert, and whether it has one."""
    stack, outputs = problem.stack, work.matrices[0].outputs
    if stack.index_dtype is None:
        entry = load_vector(Int32, call.groups + Int64(1 + row_tile) * TILE_ENTRY_BYTES, 4)
        expert, first_row, rows, _ = elements(entry)
        x_row, exists = first_row, True
    else:
        expert = picked_expert(stack.index_dtype, call.groups, row_tile, call.experts)
        first_row, rows, x_row, exists = row_tile, Int32(1), Uint32(row_tile) // stack.picks_a_row, expert >= 0

    def of_expert(matrix: Matrix) -> Matrix:
        sizes = {
            "step_scales": 4 * problem.weights.step_scale_count(outputs, problem.width),
            "global_scale": 4,
            "bias": outputs * (stack.bias_pitch * (problem.bias_dtype or torch.uint8).itemsize),
        }
        starts = {name: getattr(matrix, name) for name in sizes}
        return matrix._replace(
            **{name: at + Int64(expert) * sizes[name] for name, at in starts.items() if at is not None}
        )

    work = work._replace(matrices=list(map(of_expert, work.matrices)), first_row=Int64(first_row), rows=rows)
    return work._replace(x_row=Int64(x_row), expert_row=Int64(expert) * outputs * stack.pitch), exists
