"""The sigmoids of SiLU and of the tanh GELU, as accurate as a result in `dtype` needs."""

import math
from typing import Any

from cutlass import Float32, Float64

from cute_kernels.core import ptx

_LOG2_E = 1.4426950216293335  # Exact in fp32.
_LOG2_E_REST = math.log2(math.e) - _LOG2_E
_LINEAR = 2 * math.sqrt(2 / math.pi)
_CUBIC = 0.044715 * _LINEAR


def times_slope(x: Float32) -> Float32:
    """x times the cubic's slope. The sigmoid is flat long before the clamp, which keeps the product finite."""
    x = ptx.smaller(ptx.larger(x, -100.0), 100.0)
    return x * ptx.fma(x * x, 3 * _CUBIC, _LINEAR)


def sigmoid_of(x: Float32, dtype: Any) -> Float32:
    exponent = ptx.multiply(x, -_LOG2_E)
    lost = ptx.fma(x, -_LOG2_E_REST, ptx.fma(x, -_LOG2_E, -exponent)) if dtype is Float32 else None
    return _logistic(exponent, lost)


def sigmoid_of_cubic(x: Float32, dtype: Any) -> Float32:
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
