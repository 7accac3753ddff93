"""SwiGLU and GeGLU. Both are `gate * sigmoid(z) * up`, where z is the gate itself or a cubic of it."""

from dataclasses import dataclass
from typing import Any

from cutlass import Float32, cute

from cute_kernels.core import ptx
from cute_kernels.core.activations import sigmoid_of, sigmoid_of_cubic, times_slope
from cute_kernels.core.numbers import narrow, widen
from cute_kernels.core.operands import Role, Rows
from cute_kernels.core.stages import Emit, Producer, SpanProducer
from cute_kernels.core.tile import Lane


@dataclass(frozen=True)
class Gated(SpanProducer):
    gelu: bool

    def roles(self) -> tuple[Role, ...]:
        return Role.INPUT_ROWS, Role.INPUT_ROWS

    def prefetch(self, lane: Lane, ahead: int, gate: Rows, up: Rows) -> None:
        lane.prefetch(gate, ahead=ahead)
        lane.prefetch(up, ahead=ahead)

    def load(self, lane: Lane, gate: Rows, up: Rows) -> list[tuple[cute.Tensor, cute.Tensor]]:
        return list(zip(lane.load(gate), lane.load(up), strict=True))

    def compute(self, loaded: list[tuple[cute.Tensor, cute.Tensor]], dtype: Any) -> list[cute.Tensor]:
        sigmoid = sigmoid_of_cubic if self.gelu else sigmoid_of
        return [
            narrow([g * sigmoid(g, dtype) * u for g, u in zip(widen(gates), widen(ups), strict=True)], dtype)
            for gates, ups in loaded
        ]


@dataclass(frozen=True)
class GatedGradients(Producer):
    """Its rows are the gate's gradient, and it stores the other one itself."""

    gelu: bool

    def roles(self) -> tuple[Role, ...]:
        return Role.INPUT_ROWS, Role.INPUT_ROWS, Role.INPUT_ROWS, Role.OUTPUT_ROWS

    def prefetch(self, lane: Lane, ahead: int, *tensors: Rows) -> None:
        for rows in tensors[:3]:
            lane.prefetch(rows, ahead=ahead)

    def produce(self, lane: Lane, emit: Emit, dtype: Any, gate: Rows, up: Rows, grad_y: Rows, grad_up: Rows) -> None:
        sigmoid_at = sigmoid_of_cubic if self.gelu else sigmoid_of

        def gradients(x: Float32, u: Float32, grad: Float32) -> tuple[Float32, Float32]:
            sigmoid = sigmoid_at(x, dtype)
            rest = sigmoid_at(-x, dtype) if dtype is Float32 else 1.0 - sigmoid
            return grad * sigmoid * u * ptx.fma(times_slope(x) if self.gelu else x, rest, 1.0), grad * sigmoid * x

        steps = zip(lane.load(gate), lane.load(up), lane.load(grad_y), strict=True)
        pairs = [list(map(gradients, *map(widen, step))) for step in steps]
        of_gate, of_up = ([narrow([pair[which] for pair in step], dtype) for step in pairs] for which in (0, 1))
        emit(lane, of_gate)
        lane.store(grad_up, of_up)
