"""Every combination of the flags of Paddle's `fp8_quant_blockwise`, against loops over scalars."""

import bisect
import functools
import itertools
import math
import struct

import pytest
import torch
from format_oracles import FP8_VALUES
from tensors import BF16, E4M3, E5M2, uneven
from verify import assert_same_bits

import torch_blockops

SWITCHES = [
    "using_1x128_vec_quant",
    "input_transpose",
    "output_scale_transpose",
    "return_transpose_only",
    "using_e5m2",
    "using_pow2_scale",
    "using_ue8m0_scale",
]


def fp8_quant_blockwise(x, epsilon, flags):
    """Paddle's call in terms of our ops."""
    quantize = torch_blockops.quantize_fp8
    if flags["input_transpose"]:
        only = flags["return_transpose_only"]
        quantize = torch_blockops.quantize_fp8_transposed if only else torch_blockops.quantize_fp8_dual
    results = quantize(
        x,
        eps=epsilon,
        block="1x128" if flags["using_1x128_vec_quant"] else "128x128",
        scale_layout="column" if flags["output_scale_transpose"] else "row",
        scale_format="ue8m0" if flags["using_ue8m0_scale"] else "pow2" if flags["using_pow2_scale"] else "fp32",
        dtype=E5M2 if flags["using_e5m2"] else E4M3,
    )
    return [t.mT if i % 2 and flags["output_scale_transpose"] else t for i, t in enumerate(results)]


@functools.cache
def matrix():
    """Ragged both ways, with a zero corner and a last row and column that only epsilon keeps from filling the range."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(2)
        x = uneven((131, 133))
    x[128:] *= 1e-8
    x[:, 128:] *= 1e-8
    x[128:, 128:] = 0.0
    return x.to(BF16)


def fp32(value):
    """A double holds enough bits that rounding its product or quotient again gives the fp32 operation."""
    return struct.unpack("f", struct.pack("f", value))[0]


def fp8_byte(value, table):
    magnitude = min(abs(value), table[-1])
    above = bisect.bisect_left(table, magnitude)
    below = max(above - 1, 0)
    code = min((abs(table[i] - magnitude), i % 2, i) for i in (below, above))[2]
    return code | (0x80 if math.copysign(1, value) < 0 else 0)


@functools.cache
def quantize_by_loops(transpose, height, epsilon, dtype, pow2):
    rows, table = (matrix().T if transpose else matrix()).tolist(), FP8_VALUES[dtype].tolist()
    codes, scales = [[0] * len(row) for row in rows], []
    for top in range(0, len(rows), height):
        scales.append([])
        for left in range(0, len(rows[0]), 128):
            places = list(
                itertools.product(range(len(rows))[top : top + height], range(len(rows[0]))[left : left + 128])
            )
            largest = max(fp32(epsilon), *(abs(rows[r][c]) for r, c in places))
            factor = fp32(table[-1] / largest) if largest else 1.0
            if pow2:
                factor = math.ldexp(0.5, math.frexp(factor)[1])
            scales[-1].append(fp32(1 / factor))
            for r, c in places:
                codes[r][c] = fp8_byte(fp32(rows[r][c] * factor), table)
    return torch.tensor(codes, dtype=torch.uint8).view(dtype), scales


def expected_pair(transpose, epsilon, flags):
    height, packed = 1 if flags["using_1x128_vec_quant"] else 128, flags["using_ue8m0_scale"]
    dtype = E5M2 if flags["using_e5m2"] else E4M3
    data, scales = quantize_by_loops(transpose, height, epsilon, dtype, packed or flags["using_pow2_scale"])
    if packed:
        exponents = [bytes(math.frexp(scale)[1] + 126 for scale in scales[r // height]) for r in range(len(data))]
        scales = [[int.from_bytes(row.ljust(4, b"\0"), "little", signed=True)] for row in exponents]
    scales = torch.tensor(scales, dtype=torch.int32 if packed else torch.float32)
    return [data, scales.T if flags["output_scale_transpose"] else scales]


@pytest.mark.parametrize(
    "switches", list(itertools.product([False, True], repeat=7)), ids=lambda s: "".join(str(int(on)) for on in s)
)
def test_every_combination_of_flags(switches, device):
    flags = dict(zip(SWITCHES, switches, strict=True))
    sides = [False] if not flags["input_transpose"] else [True] if flags["return_transpose_only"] else [False, True]
    for epsilon in (0.0, 1e-4):
        expected = [t for transpose in sides for t in expected_pair(transpose, epsilon, flags)]
        assert_same_bits(fp8_quant_blockwise(matrix().to(device), epsilon, flags), expected)
