import math
from collections.abc import Sequence
from dataclasses import dataclass

from cutlass import Float32

from cute_kernels.core import ptx
from cute_kernels.core.numbers import magnitude, pairwise


@dataclass(frozen=True)
class Statistic:
    """`"sum"`, `"mean"`, `"max"` or the p-`"norm"`. A long map takes several kernels, which pass on partial results."""

    name: str
    p: int = 1
    reads_partials: bool = False
    writes_partials: bool = False

    @property
    def identity(self) -> float:
        return -math.inf if self.name == "max" else 0.0

    def combine(self, a: Float32, b: Float32) -> Float32:
        return ptx.larger(a, b, spread_nan=True) if self.name == "max" else a + b

    def of(self, values: Sequence[Float32]) -> Float32:
        if self.name == "norm" and not self.reads_partials:
            values = [_power(magnitude(value), self.p) for value in values]
        return pairwise(self.combine, values)

    def finish(self, total: Float32, count: Float32) -> Float32:
        if self.writes_partials:
            return total
        return ptx.divide(total, count) if self.name == "mean" else _root(total, self.p)


def _power(value: Float32, p: int) -> Float32:
    if p == 1:
        return value
    half = _power(value * value, p // 2)
    return half * value if p % 2 else half


def _root(value: Float32, p: int) -> Float32:
    if p <= 2:
        return value if p == 1 else ptx.sqrt(value)
    estimate = ptx.approximate("ex2", ptx.log2(value) * (1 / p))
    step = (ptx.divide(value, _power(estimate, p)) - 1.0) * (1 / p)
    # One step of Newton's method. The clamp only acts on the NaN that zero and infinity give.
    return estimate * (1.0 + ptx.smaller(ptx.larger(step, -1e-5), 1e-5))
