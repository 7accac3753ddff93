from dataclasses import dataclass
from typing import Any

from cute_kernels.core.operands import Role, Rows
from cute_kernels.core.stages import Emit, Producer
from cute_kernels.core.tile import Lane


@dataclass(frozen=True)
class Load(Producer):
    def roles(self) -> tuple[Role, ...]:
        return (Role.INPUT_ROWS,)

    def prefetch(self, lane: Lane, ahead: int, x: Rows) -> None:
        lane.prefetch(x, ahead=ahead)

    def produce(self, lane: Lane, emit: Emit, dtype: Any, x: Rows) -> None:
        emit(lane, lane.load(x))
