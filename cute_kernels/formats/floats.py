from dataclasses import dataclass

from cute_kernels.core.operands import Role, Rows
from cute_kernels.core.stages import Emit, Encoder
from cute_kernels.runtime.device import Architecture


@dataclass(frozen=True)
class Store(Encoder):
    def roles(self) -> tuple[Role, ...]:
        return (Role.OUTPUT_ROWS,)

    def emitter(self, architecture: Architecture, y: Rows) -> Emit:
        return lambda lane, fragments: lane.store(y, fragments)
