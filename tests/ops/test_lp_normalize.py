import math

import pytest
import torch
from op_inputs import NORMALIZERS, WIDTH, make_inputs
from paths import NORMALIZE_PATHS
from tensors import BF16, FP16, FP32, FP64, KERNEL_DTYPES, dense, gapped, misaligned, randn, sliced
from verify import assert_accurate, assert_allocates_no_copy, assert_same_bits, run, verify

import torch_blockops

BOTH_NORMS = pytest.mark.parametrize("p", [1, 2])
LAST_AND_INNER = pytest.mark.parametrize("dim", [-1, 0])


def along(dim, rows, device):
    """The rows as they are, or as columns."""
    return dense(rows.movedim(-1, dim)).to(device)


@pytest.mark.parametrize(
    "p, dim, eps, expected",
    [
        (2, 1, 0.0, [[0.6, -0.8], [0, 1]]),
        (1, -1, 0.0, [[3 / 7, -4 / 7], [0, 1]]),
        (2, -2, 0.0, [[1, -0.8], [0, 0.6]]),
        (2, 1, 4.0, [[0.6, -0.8], [0, 0.75]]),
    ],
)
def test_worked_example(p, dim, eps, expected, device):
    x = torch.tensor([[3.0, -4.0], [0.0, 3.0]], device=device)
    assert_accurate(torch_blockops.lp_normalize(x, p, dim, eps=eps), torch.tensor(expected, dtype=FP64))


@pytest.mark.gpu
@BOTH_NORMS
@pytest.mark.parametrize("path", NORMALIZE_PATHS)
def test_every_path(p, path):
    shape, dtype, options = NORMALIZE_PATHS[path]
    (x,), kwargs = make_inputs("lp_normalize", "cuda", shape, dtype, p=p, **options)
    assert_same_bits(verify("lp_normalize", (x,), kwargs), run("lp_normalize", (x,), kwargs))
    # One value more or less is lost in a long vector's rounding, unless it outweighs the rest.
    x.movedim(kwargs.get("dim", -1), 0)[[0, -1]] *= 1000
    verify("lp_normalize", (x,), kwargs)


@pytest.mark.parametrize("width", [1, 127, 576, 2880, 16384, 131072])
def test_widths(width, device):
    verify("lp_normalize", *make_inputs("lp_normalize", device, (3, width)))


@pytest.mark.parametrize("name", NORMALIZERS)
@pytest.mark.parametrize("shape", [(8,), (8, 1), (3, 8, 1, 8)])
def test_every_dim(name, shape, device):
    for dim in range(-len(shape), len(shape)):
        verify(name, *make_inputs(name, device, shape, dim=dim))


@BOTH_NORMS
@LAST_AND_INNER
def test_eps_is_a_floor_that_is_read_on_every_call(p, dim, device):
    x = along(dim, (torch.randn(8, WIDTH) * torch.logspace(-4, 1, 8)[:, None]).to(BF16), device)
    for eps in (0.0, 0.5, 30.0):
        verify("lp_normalize", (x, p, dim), dict(eps=eps))


@BOTH_NORMS
@LAST_AND_INNER
@pytest.mark.parametrize("dtype", KERNEL_DTYPES)
def test_zero_nan_and_inf_vectors_leave_the_others_alone(p, dim, dtype, device):
    rows = randn((8, WIDTH), dtype)
    rows[1], rows[2, 5], rows[4, -1] = 0, math.nan, math.inf
    for eps in (0.0, 1e-12):
        y = verify("lp_normalize", (along(dim, rows, device), p, dim), dict(eps=eps))[0].movedim(dim, -1)
        assert (y[1] == 0).all()
        assert y.isnan().sum(1).tolist() == [0, 0, WIDTH, 0, 1, 0, 0, 0]


@LAST_AND_INNER
@pytest.mark.parametrize("value", [300.0, 60000.0, 2.0**-24])
def test_fp16_squares_neither_overflow_nor_vanish(value, dim, device):
    x = along(dim, torch.full((8, 256), value, dtype=FP16), device)
    assert (torch_blockops.lp_normalize(x, 2, dim) == 1 / 16).all()
    assert (torch_blockops.lp_normalize(x, 1, dim) == 1 / 256).all()


@LAST_AND_INNER
@pytest.mark.parametrize("p, decades", [(1, 30), (2, 14)])
def test_magnitudes_across_the_normal_range(p, decades, dim, device):
    rows = torch.randn(8, WIDTH) * torch.logspace(-decades, decades, 8)[:, None]
    verify("lp_normalize", (along(dim, rows, device), p, dim), {})


@pytest.mark.parametrize("width", [WIDTH, 4096])
def test_bits_of_a_row_depend_on_neither_the_batch_nor_alignment(width, device):
    rows = randn((64, width), FP32, device)
    alone = torch.cat([torch_blockops.lp_normalize(row[None]) for row in rows])
    assert_same_bits(torch_blockops.lp_normalize(misaligned(rows)), alone)
    for batch in [255, 256] + [20000] * (device == "cuda"):
        picks = torch.randint(0, 64, (batch,)).to(device)
        assert_same_bits(torch_blockops.lp_normalize(rows[picks]), alone[picks])


@pytest.mark.parametrize("name", NORMALIZERS)
@pytest.mark.parametrize("shape", [(0, 3, 8), (2, 0, 8), (2, 3, 0)])
def test_empty_along_an_inner_dim(name, shape, device):
    verify(name, *make_inputs(name, device, shape, dim=1))


@pytest.mark.gpu
@pytest.mark.parametrize("name", NORMALIZERS)
@pytest.mark.parametrize("layout", [dense, sliced, gapped])
def test_an_inner_dim_is_read_without_a_copy(name, layout):
    assert_allocates_no_copy(name, *make_inputs(name, "cuda", (3, 72, 5, 16), layout=layout, dim=1))
