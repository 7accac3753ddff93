"""`l2_normalize_faithful` has the bits of the chain in exact arithmetic, and the same ones on CPU and GPU."""

import math

import pytest
import torch
from op_inputs import make_inputs
from paths import NORMALIZE_PATHS
from tensors import BF16, FP16, FP32, KERNEL_DTYPES, as_rows, dense, every_value, randn, random_fp32_blocks
from verify import assert_faithful, assert_same_bits, verify

import torch_blockops

NAME = "l2_normalize_faithful"
EVERY_DTYPE = pytest.mark.parametrize("dtype", KERNEL_DTYPES)


def normalized(rows, device, checked=math.inf):
    """The result along the last dimension, checked, and equal to that along an inner one."""
    results = []
    for dim in (-1, 0):
        x = dense(rows.movedim(-1, dim))
        y = torch_blockops.l2_normalize_faithful(x.to(device), dim)
        assert_faithful(y, x, dim, checked if dim == -1 else 0)
        results.append(y.movedim(dim, -1).cpu())
    assert_same_bits(*results)
    return results[0]


def test_worked_example(device):
    # The sum 257 rounds to 256 in bf16. Unrounded, the first result would be 0.998.
    assert normalized(torch.tensor([[16.0, -1.0]] * 2, dtype=BF16), device).tolist() == [[1.0, -0.0625]] * 2


@pytest.mark.gpu
@pytest.mark.parametrize("path", NORMALIZE_PATHS)
def test_every_path(path):
    shape, dtype, options = NORMALIZE_PATHS[path]
    # Only fp32 shows the order of summing.
    for each in {dtype, FP32}:
        verify(NAME, *make_inputs(NAME, "cuda", shape, each, **options))


@pytest.mark.parametrize("width", [1, 33, 256, 257, 1000, 4097])
def test_order_of_summing(width, device):
    normalized(randn((16, width), FP32), device, checked=4000)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [BF16, FP32])
def test_very_wide_rows(dtype):
    normalized(randn((8, 131072), dtype), "cuda", checked=0)


def test_a_multiply_add_rounds_once(device):
    # Each square is an fp32 tie, which the tiny sum before it breaks. In fp64 that sum would be lost first.
    rows = torch.zeros(16, 257)
    rows[:, 1] = torch.rand(16) / 2  # or the root would be exact, and hide the last bit of the sum
    rows[:, 256] = torch.arange(4097, 4097 + 16 * 102, 102) / 4096
    ties = normalized(rows, device)[:, 256]
    rows[:, 0] = 2.0**-40
    assert (normalized(rows, device)[:, 256] != ties).any()


@pytest.mark.parametrize("dtype, largest", [(BF16, 9), (FP16, 26), (FP32, 2300)])
def test_sums_that_are_ties(dtype, largest, device):
    # Their sums need about one bit more than the dtype has.
    normalized(torch.randint(-largest, largest + 1, (128, 16)).to(dtype), device)


@EVERY_DTYPE
def test_subnormal_quotients_and_their_ties(dtype, device):
    # The first value is the norm. Where it is even, some quotients are ties, which a reciprocal would miss.
    smallest = torch.finfo(dtype).tiny * torch.finfo(dtype).eps
    rows = (torch.arange(128.0, dtype=torch.float64) * (-1) ** torch.arange(128) * smallest).repeat(32, 1)
    rows[16:] *= 3 / 8 / torch.finfo(dtype).eps  # up to quotients that are just normal
    rows[:, 0] = torch.tensor([1, 2, 3, 6, 7, 10, 12, 14, 22, 26, 46, 50, 82, 94, 110, 0.75]).repeat(2)
    y = normalized(rows.to(dtype), device)
    assert (y[3, [3, 9, 15]].double() / smallest).tolist() == [0, -2, -2]


@EVERY_DTYPE
def test_squares_that_overflow_and_underflow(dtype, device):
    info = torch.finfo(dtype)
    exponents = torch.arange(math.log2(info.tiny * info.eps), math.log2(info.max), dtype=torch.float64)
    y = normalized((torch.randn(len(exponents), 16) * exponents.exp2()[:, None]).to(dtype), device)
    assert y[2].isinf().any() and (y[-5] == 0).all()


@EVERY_DTYPE
def test_zeros_nan_and_inf(dtype, device):
    rows = randn((8, 16), dtype)
    rows[0], rows[1], rows[2, 3], rows[3, 15], rows[4, :2] = 0.0, -0.0, math.nan, -math.nan, -0.0
    rows[5, 0], rows[6, 7], rows[6, 8] = math.inf, -math.inf, math.inf
    assert normalized(rows, device).isnan().sum(1).tolist() == [16, 16, 16, 16, 0, 1, 2, 0]


@pytest.mark.gpu
@EVERY_DTYPE
def test_values_of_every_size_under_many_norms_give_the_bits_of_the_cpu(dtype):
    values = random_fp32_blocks(4080, 16).flatten() if dtype == FP32 else every_value(dtype)
    groups = [values, values[torch.randperm(len(values))]]
    for largest in torch.logspace(-3, 2.3, 12).tolist() + [1e-21, 1e-10, 1e10, 1e19] * (dtype != FP16):
        smaller = values[values.abs() < largest]
        rows = as_rows(smaller[torch.randperm(len(smaller))], 16)
        rows[:, 0] = largest * (1 + torch.rand(len(rows)))
        groups.append(rows)
    normalized(torch.cat([as_rows(group, 16) for group in groups]), "cuda", checked=8000)
