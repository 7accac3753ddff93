"""SwiGLU and GeGLU. Both are `gate * sigmoid(z) * up`, where z is the gate itself or a cubic of it."""

import math
from dataclasses import dataclass
from typing import Any

from cutlass import Float32, Float64

from cute_kernels.core import ptx
from cute_kernels.core.numbers import narrow, widen
from cute_kernels.core.operands import Role, Rows
from cute_kernels.core.stages import Emit, Producer
from cute_kernels.core.tile import Lane

_LOG2_E = 1.4426950216293335  # Exact in fp32.
_LOG2_E_REST = math.log2(math.e) - _LOG2_E
_LINEAR = 2 * math.sqrt(2 / math.pi)
_CUBIC = 0.044715 * _LINEAR


@dataclass(frozen=True)
class Gated(Producer):
    gelu: bool

    def roles(self) -> tuple[Role, ...]:
        return Role.INPUT_ROWS, Role.INPUT_ROWS

    def prefetch(self, lane: Lane, ahead: int, gate: Rows, up: Rows) -> None:
        lane.prefetch(gate, ahead=ahead)
        lane.prefetch(up, ahead=ahead)

    def produce(self, lane: Lane, emit: Emit, dtype: Any, gate: Rows, up: Rows) -> None:
        sigmoid = _sigmoid_of_cubic if self.gelu else _sigmoid
        fragments = [
            narrow([g * sigmoid(g, dtype) * u for g, u in zip(widen(gates), widen(ups), strict=True)], dtype)
            for gates, ups in zip(lane.load(gate), lane.load(up), strict=True)
        ]
        emit(lane, fragments)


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
        sigmoid_at = _sigmoid_of_cubic if self.gelu else _sigmoid

        def gradients(x: Float32, u: Float32, grad: Float32) -> tuple[Float32, Float32]:
            sigmoid = sigmoid_at(x, dtype)
            rest = sigmoid_at(-x, dtype) if dtype is Float32 else 1.0 - sigmoid
            return grad * sigmoid * u * ptx.fma(_times_slope(x) if self.gelu else x, rest, 1.0), grad * sigmoid * x

        steps = zip(lane.load(gate), lane.load(up), lane.load(grad_y), strict=True)
        pairs = [list(map(gradients, *map(widen, step))) for step in steps]
        of_gate, of_up = ([narrow([pair[which] for pair in step], dtype) for step in pairs] for which in (0, 1))
        emit(lane, of_gate)
        lane.store(grad_up, of_up)


def _times_slope(x: Float32) -> Float32:
    """x times the cubic's slope. The sigmoid is flat long before the clamp, which keeps the product finite."""
    x = ptx.smaller(ptx.larger(x, -100.0), 100.0)
    return x * ptx.fma(x * x, 3 * _CUBIC, _LINEAR)


def _sigmoid(x: Float32, dtype: Any) -> Float32:
    exponent = ptx.multiply(x, -_LOG2_E)
    lost = ptx.fma(x, -_LOG2_E_REST, ptx.fma(x, -_LOG2_E, -exponent)) if dtype is Float32 else None
    return _logistic(exponent, lost)


def _sigmoid_of_cubic(x: Float32, dtype: Any) -> Float32:
    linear, cubic = -_LINEAR / math.log(2), -_CUBIC / math.log(2)
    if dtype is not Float32:
        return _logistic(x * ptx.fma(x * x, cubic, linear), None)
    wide = Float64(x)
    exponent = wide * (wide * wide * Float64(cubic) + Float64(linear))
    return _logistic(Float32(exponent), Float32(exponent - Float64(Float32(exponent))))


def _logistic(exponent: Float32, lost: Float32 | None) -> Float32:
    """`1 / (1 + 2^(exponent + lost))`. Rounding a large exponent costs up to 4e-6, so fp32 gets that part back."""
    power = ptx.approximate("ex2", exponent)
    if lost is None:
        return ptx.approximate("rcp", power + 1.0)
    # The clamp only acts on a huge exponent, whose correction may be NaN, infinite or negative.
    correction = ptx.smaller(ptx.larger(ptx.fma(lost, math.log(2), 1.0), 0.5), 2.0)
    return ptx.approximate("rcp", ptx.fma(power, correction, 1.0))
