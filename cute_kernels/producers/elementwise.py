import math
from dataclasses import dataclass
from typing import Any

from cutlass import Float32

from cute_kernels.core import ptx
from cute_kernels.core.numbers import narrow, widen
from cute_kernels.core.operands import Role, Rows
from cute_kernels.core.stages import Emit, Producer
from cute_kernels.core.tile import Lane

_LOG2_E = 1.4426950216293335  # Exact in fp32.
_LOG2_E_REST = math.log2(math.e) - _LOG2_E


@dataclass(frozen=True)
class Load(Producer):
    def roles(self) -> tuple[Role, ...]:
        return (Role.INPUT_ROWS,)

    def prefetch(self, lane: Lane, ahead: int, x: Rows) -> None:
        lane.prefetch(x, ahead=ahead)

    def produce(self, lane: Lane, emit: Emit, dtype: Any, x: Rows) -> None:
        emit(lane, lane.load(x))


@dataclass(frozen=True)
class SwiGlu(Producer):
    def roles(self) -> tuple[Role, ...]:
        return Role.INPUT_ROWS, Role.INPUT_ROWS

    def prefetch(self, lane: Lane, ahead: int, gate: Rows, up: Rows) -> None:
        lane.prefetch(gate, ahead=ahead)
        lane.prefetch(up, ahead=ahead)

    def produce(self, lane: Lane, emit: Emit, dtype: Any, gate: Rows, up: Rows) -> None:
        fragments = [
            narrow([g * _sigmoid(g, dtype) * u for g, u in zip(widen(gates), widen(ups), strict=True)], dtype)
            for gates, ups in zip(lane.load(gate), lane.load(up), strict=True)
        ]
        emit(lane, fragments)


@dataclass(frozen=True)
class SwiGluGradients(Producer):
    """Its rows are the gate's gradient, and it stores the other one itself."""

    def roles(self) -> tuple[Role, ...]:
        return Role.INPUT_ROWS, Role.INPUT_ROWS, Role.INPUT_ROWS, Role.OUTPUT_ROWS

    def prefetch(self, lane: Lane, ahead: int, *tensors: Rows) -> None:
        for rows in tensors[:3]:
            lane.prefetch(rows, ahead=ahead)

    def produce(self, lane: Lane, emit: Emit, dtype: Any, gate: Rows, up: Rows, grad_y: Rows, grad_up: Rows) -> None:
        def gradients(x: Float32, u: Float32, grad: Float32) -> tuple[Float32, Float32]:
            sigmoid = _sigmoid(x, dtype)
            rest = _sigmoid(-x, dtype) if dtype is Float32 else 1.0 - sigmoid
            return grad * sigmoid * u * ptx.fma(x, rest, 1.0), grad * sigmoid * x

        steps = zip(lane.load(gate), lane.load(up), lane.load(grad_y), strict=True)
        pairs = [list(map(gradients, *map(widen, step))) for step in steps]
        of_gate, of_up = ([narrow([pair[which] for pair in step], dtype) for step in pairs] for which in (0, 1))
        emit(lane, of_gate)
        lane.store(grad_up, of_up)


def _sigmoid(x: Float32, dtype: Any) -> Float32:
    exponent = ptx.multiply(x, -_LOG2_E)
    power = ptx.approximate("ex2", exponent)
    if dtype is not Float32:
        return ptx.approximate("rcp", power + 1.0)
    # Rounding the exponent costs up to 4e-6 for very negative x, so fp32 gets that part back.
    lost = ptx.fma(x, -_LOG2_E_REST, ptx.fma(x, -_LOG2_E, -exponent))
    # The clamp only acts on an infinite exponent, whose correction is NaN or infinite.
    correction = ptx.smaller(ptx.larger(ptx.fma(lost, math.log(2), 1.0), 0.5), 2.0)
    return ptx.approximate("rcp", ptx.fma(power, correction, 1.0))
