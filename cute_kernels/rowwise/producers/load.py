from dataclasses import dataclass
from typing import Any

from cutlass import cute

from cute_kernels.core.operands import Role, Rows
from cute_kernels.core.stages import SpanProducer
from cute_kernels.core.tile import Lane


@dataclass(frozen=True)
class Load(SpanProducer):
    def roles(self) -> tuple[Role, ...]:
        return (Role.INPUT_ROWS,)

    def prefetch(self, lane: Lane, ahead: int, x: Rows) -> None:
        lane.prefetch(x, ahead=ahead)

    def load(self, lane: Lane, x: Rows) -> list[cute.Tensor]:
        return lane.load(x)

    def compute(self, loaded: list[cute.Tensor], dtype: Any) -> list[cute.Tensor]:
        return loaded
