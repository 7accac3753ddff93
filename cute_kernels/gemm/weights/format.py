from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from cutlass import Float32, Int32, Int64, Uint32

from cute_kernels.gemm.tile import STEP
from cute_kernels.runtime.device import Architecture

# From a plane and a byte offset to the address in shared memory of this thread's values of one row.
Locate = Callable[[int, int], Int32]
# From one of the four vectors of those values to its words of an A fragment.
Decode = Callable[[int], list[Uint32]]


class StageRow(NamedTuple):
    """A thread's view of one row in a stage of many rows."""

    # Offsets count from the row's start. With x reordered, those of codes count from the thread's own eight bytes.
    locate: Locate
    quarter: Int32
    dtype: Any
    architecture: Architecture


# Loads one of a stage's slabs. Each 16 values of it give a thread two pairs.
Slabs = Callable[[int], Decode]


class Plane(NamedTuple):
    """One row-major tensor of a weight, such as its codes or its scales."""

    step_bytes: int
    # Of its panel in shared memory. By default, all that a stage holds of a row.
    span: int | None = None

    def row_bytes(self, values: int) -> int:
        return values * self.step_bytes // STEP


class Shortcut(NamedTuple):
    """A cheaper decoder that clamps large scales, and one for what each of its values must then be multiplied by."""

    clamped: "WeightFormat"
    excess: "WeightFormat"
    # By a whole warp, with each thread's rows: whether a scale of the stage may have been clamped.
    has_excess: Callable[[Sequence[StageRow]], Any]


@dataclass(frozen=True)
class WeightFormat:
    """A product does not care in which order K is walked. So a format decodes as it likes, and x follows it."""

    planes: ClassVar[tuple[Plane, ...]]
    has_global_scale: ClassVar[bool] = False
    # Whether each step's sums are multiplied by a scale, which is read where it is stored.
    has_step_scales: ClassVar[bool] = False
    # The sums are multiplied by this, and then by the global scale.
    shortfall: ClassVar[float] = 1.0

    def row_of(self, group: Int32) -> Int32:
        """Which of eight rows a group of four threads takes. The choice keeps their loads in different banks."""
        return group

    def load(self, locate: Locate, dtype: Any, architecture: Architecture) -> Decode:
        """A thread's 32 neighbouring values, each vector as four pairs of 16-bit floats."""
        raise NotImplementedError

    def slabs(self, row: StageRow, step_scale: Any) -> Slabs:
        """For x as it lies."""
        raise NotImplementedError

    def shortcut(self, dtype: Any) -> Shortcut | None:
        return None

    def in_order(self, pairs: Sequence[Uint32]) -> list[Uint32]:
        """Eight neighbouring values of x, paired as the weight's are."""
        return list(pairs)

    def multiplier(self, global_scale: Float32) -> Float32:
        return global_scale

    def step_scale(self, scales: Int64, output: Int32, step: Int32, steps: int) -> Float32:
        raise NotImplementedError

    def step_scale_count(self, outputs: Int64, width: int) -> Any:
        return 0
