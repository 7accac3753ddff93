"""`l2_normalize_faithful` of one vector in exact fractions, rounded by hand wherever the chain rounds."""

import math
from fractions import Fraction

from tensors import BF16, FP16, FP32

ACCUMULATORS = 256
# Fraction bits, and the exponents of the smallest normal number and of the first power of two to overflow.
_FORMATS = {BF16: (7, -126, 128), FP16: (10, -14, 16), FP32: (23, -126, 128)}


def nearest(value, dtype=FP32):
    """A float or a fraction, rounded to `dtype` with ties to even."""
    if value == 0 or not math.isfinite(value):
        return float(value)
    fraction_bits, smallest, overflow = _FORMATS[dtype]
    # `frexp` errs only just under a power of two, which is then the result in either binade.
    step = max(math.frexp(value)[1] - 1, smallest) - fraction_bits
    size = math.ldexp(round(abs(Fraction(value)) / Fraction(2) ** step), step)
    return math.copysign(size if size < 2.0**overflow else math.inf, value)


def _add(a, b):
    return nearest(Fraction(a) + Fraction(b) if a and b and math.isfinite(a + b) else a + b)


def _sqrt(a):
    # No root of an fp32 number lies within 2^-200 of a tie.
    return nearest(Fraction(math.isqrt(int(a * 2.0**400)), 2**200) if math.isfinite(a) else a)


def _divide(a, b):
    if b == 0:
        return a * math.inf
    return nearest(Fraction(a) / Fraction(b) if a and math.isfinite(a + b) else a / b)


def normalize(values, dtype):
    sums = [0.0] * ACCUMULATORS
    for i, value in enumerate(values):
        sums[i % ACCUMULATORS] = _add(sums[i % ACCUMULATORS], value * value)  # 48 bits, so exact in a Python float
    while half := len(sums) // 2:
        sums = list(map(_add, sums[:half], sums[half:]))
    norm = nearest(_sqrt(nearest(sums[0], dtype)), dtype)
    return [nearest(_divide(value, norm), dtype) for value in values]
