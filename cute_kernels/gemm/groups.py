"""A grouped product: the weight is a stack, and each tile of rows has an expert of its own.

Sorted rows come with a list of their tiles. Its first entry holds their number, and each other one an expert, a first
row and a number of rows. Unsorted rows come with the index of experts, and each pick is a tile of one row.
"""

from typing import Any

import cutlass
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


def tile_count(call: Arguments) -> Int32:
    return cute.arch.make_warp_uniform(load_vector(Int32, call.groups, 1)[0])


def listed(problem: Problem, call: Arguments, work: Work, row_tile: Int32) -> Work:
    """The work of a tile of sorted rows."""
    expert, first_row, rows, _ = elements(load_vector(Int32, call.groups + Int64(1 + row_tile) * TILE_ENTRY_BYTES, 4))
    return _with_expert(problem, work, expert)._replace(first_row=Int64(first_row), x_row=Int64(first_row), rows=rows)


def picked(problem: Problem, call: Arguments, work: Work) -> tuple[Work, Any]:
    """The work of one pick, and whether that names an expert."""
    stack, pick = problem.stack, Int32(work.first_row)
    expert = cute.arch.make_warp_uniform(picked_expert(stack.index_dtype, call.groups, pick, call.experts))
    work = work._replace(x_row=Int64(Uint32(pick) // stack.picks_a_row))
    return _with_expert(problem, work, cutlass.max(expert, 0)), expert >= 0


def _with_expert(problem: Problem, work: Work, expert: Int32) -> Work:
    stack, outputs = problem.stack, work.matrices[0].outputs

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

    return work._replace(matrices=list(map(of_expert, work.matrices)), expert_row=Int64(expert) * outputs * stack.pitch)
