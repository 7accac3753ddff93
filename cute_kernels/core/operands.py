"""How a torch tensor reaches a kernel: as an address, described partly at compile time and partly at run time.

Addresses cost less host time than tensors do, and let any number of leading dimensions share one kernel.
"""

import enum
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from cutlass import AddressSpace, Int64, cute

from cute_kernels.core.numbers import ELEMENT_TYPES

VECTOR_BYTES = 16

# What a launch plan depends on: dtype, shape, strides, and the address modulo the widest access.
Geometry = tuple[torch.dtype, Sequence[int], Sequence[int], int]


def describe(tensors: Sequence[torch.Tensor | None]) -> tuple[Geometry | None, ...]:
    return tuple(None if t is None else (t.dtype, t.shape, t.stride(), t.data_ptr() % VECTOR_BYTES) for t in tensors)


def alignment(geometry: Geometry) -> int:
    """The largest access, in bytes, that is aligned at the start of every row."""
    dtype, shape, strides, address = geometry
    steps = (stride * dtype.itemsize for size, stride in zip(shape[:-1], strides[:-1], strict=True) if size > 1)
    return math.gcd(VECTOR_BYTES, address, *steps)


def has_dense_rows(geometry: Geometry) -> bool:
    _, shape, strides, _ = geometry
    return not shape or shape[-1] == 1 or strides[-1] == 1


def with_dense_rows(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if has_dense_rows((tensor.dtype, tensor.shape, tensor.stride(), 0)) else tensor.contiguous()


def is_contiguous(geometry: Geometry) -> bool:
    _, shape, strides, _ = geometry
    return all(size == 1 or strides[dim] == math.prod(shape[dim + 1 :]) for dim, size in enumerate(shape))


def contiguous(dtype: torch.dtype, shape: Sequence[int]) -> Geometry:
    return dtype, tuple(shape), tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape))), 0


def global_pointer(dtype: Any, address: Int64, aligned_to: int) -> cute.Pointer:
    return cute.make_ptr(dtype, address, AddressSpace.gmem, assumed_align=aligned_to)


class Role(enum.Enum):
    INPUT_ROWS = enum.auto()
    OUTPUT_ROWS = enum.auto()
    # Contiguous, and the same for every row: a weight, or an array that its stage indexes itself.
    WHOLE = enum.auto()
    # Its stage knows its strides.
    ADDRESS = enum.auto()

    def accepts(self, geometry: Geometry) -> bool:
        if self is Role.ADDRESS:
            return True
        return is_contiguous(geometry) if self is Role.WHOLE else has_dense_rows(geometry)


@dataclass(frozen=True)
class Operand:
    """The compile-time part of a tensor. Without a `row_stride`, its leading strides come at run time."""

    dtype: torch.dtype
    alignment: int
    row_stride: int | None


class Rows(NamedTuple):
    """A tensor inside a kernel."""

    operand: Operand
    address: Int64
    # From a row's number to its offset in elements.
    row_layout: Callable[[Any], Any]

    @property
    def dtype(self) -> Any:
        return ELEMENT_TYPES[self.operand.dtype]

    def pointer(self, row: Int64 | int = 0) -> cute.Pointer:
        offset = self.row_layout(row)
        return global_pointer(self.dtype, self.address + offset * self.operand.dtype.itemsize, self.operand.alignment)

    def first(self, row: Int64 | int = 0) -> Any:
        return cute.make_tensor(self.pointer(row), cute.make_layout(1))[0]


@dataclass(frozen=True)
class RowOperands:
    """Tensors that share their leading dimensions, merged into `depth` dimensions where their strides allow.

    The run-time arguments are the addresses, the merged extents, and the strides of each tensor that needs them.
    """

    operands: tuple[Operand | None, ...]
    depth: int

    @staticmethod
    def plan(geometries: Sequence[Geometry | None], roles: Sequence[Role]) -> tuple["RowOperands", list[int]]:
        """Return the description and the arguments that follow the addresses. The first tensor has rows."""
        operands: list[Operand | None] = []
        strided = []
        for geometry, role in zip(geometries, roles, strict=True):
            if geometry is None:
                operands.append(None)
            elif role in (Role.WHOLE, Role.ADDRESS):
                operands.append(Operand(geometry[0], math.gcd(VECTOR_BYTES, geometry[3]), 0))
            elif is_contiguous(geometry):
                dtype, shape, _, address = geometry
                width = shape[-1] if shape else 1
                operands.append(Operand(dtype, math.gcd(VECTOR_BYTES, address, width * dtype.itemsize), width))
            else:
                operands.append(Operand(geometry[0], alignment(geometry), None))
                strided.append(geometry[2])
        assert geometries[0] is not None
        extents, dims = merge(geometries[0][1][:-1], strided)
        return RowOperands(tuple(operands), len(extents)), [*extents, *(each[dim] for each in strided for dim in dims)]

    @staticmethod
    def plan_starts(geometries: Sequence[Geometry], inner: int) -> tuple["RowOperands", list[int]]:
        """Like `plan`, for a kernel that walks the last `inner` dimensions itself and compiles in no stride."""
        strided = [geometry[2] for geometry in geometries]
        extents, dims = merge(geometries[0][1][:-inner], strided)
        operands = tuple(Operand(geometry[0], geometry[0].itemsize, None) for geometry in geometries)
        return RowOperands(operands, len(extents)), [*extents, *(each[dim] for each in strided for dim in dims or [0])]

    @property
    def argument_count(self) -> int:
        present = [operand for operand in self.operands if operand is not None]
        return len(present) + self.depth * (1 + sum(operand.row_stride is None for operand in present))

    def row_count(self, arguments: Sequence[Int64]) -> Int64:
        start = sum(operand is not None for operand in self.operands)
        return math.prod(arguments[start : start + self.depth])

    def bind(self, arguments: Iterator[Int64]) -> list[Rows | None]:
        def take() -> tuple[Int64, ...]:
            return tuple(next(arguments) for _ in range(self.depth))

        def bound(operand: Operand, address: Int64) -> Rows:
            stride = operand.row_stride
            if stride is None:
                return Rows(operand, address, cute.make_layout(extents, stride=take()))
            return Rows(operand, address, lambda row: row * stride)

        addresses = [operand and next(arguments) for operand in self.operands]
        extents = take()
        return [
            None if operand is None else bound(operand, at)
            for operand, at in zip(self.operands, addresses, strict=True)
        ]


def merge(sizes: Sequence[int], strided: Sequence[Sequence[int]]) -> tuple[list[int], list[int]]:
    """Return the merged extents, innermost first, and the dimension whose stride each one takes."""
    extents: list[int] = []
    dims: list[int] = []
    for dim in reversed(range(len(sizes))):
        if sizes[dim] == 1:
            continue
        if dims and all(strides[dim] == strides[dims[-1]] * extents[-1] for strides in strided):
            extents[-1] *= sizes[dim]
        else:
            extents.append(sizes[dim])
            dims.append(dim)
    return extents or [1], dims
