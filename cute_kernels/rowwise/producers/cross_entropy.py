"""The gradient of the cross-entropy, from the logits and their `softmax_statistics`."""

from dataclasses import dataclass
from typing import Any

from cutlass import Float32, Int32, cute

from cute_kernels.core import ptx
from cute_kernels.core.control import select
from cute_kernels.core.numbers import exp, narrow, reciprocal_of_moderate, widen
from cute_kernels.core.operands import Role, Rows
from cute_kernels.core.stages import Emit, Producer
from cute_kernels.core.tile import Lane


@dataclass(frozen=True)
class CrossEntropyGradient(Producer):
    def roles(self) -> tuple[Role, ...]:
        return (Role.INPUT_ROWS,) * 5

    def prefetch(self, lane: Lane, ahead: int, x: Rows, *by_row: Rows) -> None:
        lane.prefetch(x, ahead=ahead)

    def produce(self, lane: Lane, emit: Emit, dtype: Any, x: Rows, *by_row: Rows) -> None:
        loaded = lane.load(x)
        grad, label, maximum, total = (each.first(lane.readable_row) for each in by_row)
        share = reciprocal_of_moderate(total)

        def gradients(step: int, fragment: cute.Tensor) -> cute.Tensor:
            place = Int32(label) - lane.column(step)
            errors = [
                ptx.fma(exp(value - maximum), share, select(place == index, Float32(-1.0), 0.0))
                for index, value in enumerate(widen(fragment))
            ]
            return narrow([error * grad for error in errors], dtype)

        emit(lane, [gradients(step, fragment) for step, fragment in enumerate(loaded)])
