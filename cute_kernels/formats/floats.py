from collections.abc import Sequence
from dataclasses import dataclass

from cutlass import cute

from cute_kernels.core import ptx
from cute_kernels.core.numbers import narrow, widen
from cute_kernels.core.operands import Role, Rows
from cute_kernels.core.stages import Emit, Encoder, Produce
from cute_kernels.core.tile import Lane
from cute_kernels.runtime.device import Architecture


@dataclass(frozen=True)
class Store(Encoder):
    def roles(self) -> tuple[Role, ...]:
        return (Role.OUTPUT_ROWS,)

    def emitter(self, architecture: Architecture, y: Rows) -> Emit:
        return lambda lane, fragments: lane.store(y, fragments)


@dataclass(frozen=True)
class AddAndStore(Encoder):
    def roles(self) -> tuple[Role, ...]:
        return Role.INPUT_ROWS, Role.OUTPUT_ROWS

    def consume(self, lane: Lane, produce: Produce, architecture: Architecture, residual: Rows, y: Rows) -> None:
        # The producer then hides this load's latency.
        early = lane.load(residual) if lane.tile.spans == 1 else None

        def store(part: Lane, fragments: Sequence[cute.Tensor]) -> None:
            pairs = zip(fragments, part.load(residual) if early is None else early, strict=True)
            part.store(y, [narrow(list(map(ptx.add, widen(a), widen(b))), y.dtype) for a, b in pairs])

        produce(store)
