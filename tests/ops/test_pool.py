import math

import pytest
import torch
from op_inputs import POOLS, make_inputs
from paths import POOL_PATHS
from tensors import (
    BF16,
    FP16,
    FP32,
    FP64,
    KERNEL_DTYPES,
    channels_last,
    cropped,
    cropped_channels_last,
    dense,
    randn,
    sliced,
    sliced_channels_last,
)
from verify import assert_accurate, assert_allocates_no_copy, assert_same_bits, run, verify

import torch_blockops

FORMATS = pytest.mark.parametrize("layout", [dense, channels_last])


def test_worked_example(device):
    x = torch.tensor([[[[3.0, -4.0], [0.0, 0.0]], [[-1.0, -1.0], [-1.0, -1.0]]]], device=device)
    for result, expected in [
        (torch_blockops.global_avg_pool(x), [-0.25, -1]),
        (torch_blockops.global_max_pool(x), [3, -1]),
        (torch_blockops.global_lp_pool(x), [5, 2]),
        (torch_blockops.global_lp_pool(x, 1), [7, 4]),
    ]:
        assert_accurate(result, torch.tensor(expected, dtype=FP64).view(1, 2, 1, 1))


@pytest.mark.gpu
@pytest.mark.parametrize("name", POOLS)
@pytest.mark.parametrize("path", POOL_PATHS)
def test_every_path(name, path):
    shape, dtype, options = POOL_PATHS[path]
    (x,), _ = make_inputs(name, "cuda", shape, dtype, **options)
    assert_same_bits(verify(name, (x,), {}), run(name, (x,), {}))
    # One value more or less is lost in a long map's rounding, unless it stands alone. Below zero, padding shows too.
    maps, length = shape[0] * shape[1], math.prod(shape[2:])
    for place in (0, length - 1, torch.randint(0, length, (maps,))):
        lone = torch.full((maps, length), -100.0 if name == "global_max_pool" else 0.0)
        lone[torch.arange(maps), place] = -1 - 50 * torch.rand(maps)
        verify(name, (x.copy_(lone.view(shape)),), {})
    x[(-1,) * x.ndim] = math.nan
    assert verify(name, (x,), {})[0].isnan().sum() == 1


@FORMATS
@pytest.mark.parametrize("name", POOLS)
@pytest.mark.parametrize("shape", [(2, 8, 12), (2, 8, 1, 12), (2, 8, 3, 2, 2), (1, 8, 2, 1, 3, 2)])
def test_spatial_ranks(name, shape, layout, device):
    verify(name, *make_inputs(name, device, shape, layout=layout))


@FORMATS
@pytest.mark.parametrize("dtype", [BF16, FP32])
def test_p_is_read_on_every_call(dtype, layout, device):
    for p in (1, 2, 3, 4, 7, 16):
        verify("global_lp_pool", *make_inputs("global_lp_pool", device, (2, 8, 12), dtype, layout=layout, p=p))


@FORMATS
@pytest.mark.parametrize("name", POOLS)
@pytest.mark.parametrize("dtype", KERNEL_DTYPES)
def test_zeros_nan_and_inf_stay_in_their_own_map(name, dtype, layout, device):
    x = randn((3, 8, 12), dtype)
    x[0, 1], x[0, 3], x[0, 5, 4], x[0, 6, 9] = 0, -math.inf, math.inf, -math.inf
    x[1:].view(16, 12)[:12].fill_diagonal_(math.nan)
    x[1, 2, 5] = math.inf
    (y,) = verify(name, (layout(x.to(device)),), {})
    assert y.isnan().flatten().tolist() == [False] * 8 + [True] * 12 + [False] * 4


@FORMATS
def test_fp16_sums_and_squares_do_not_overflow(layout, device):
    x = layout(torch.full((2, 8, 64), 2000.0, dtype=FP16, device=device))
    assert (torch_blockops.global_avg_pool(x) == 2000).all()
    assert (torch_blockops.global_lp_pool(x) == 16000).all()


@FORMATS
def test_a_long_sum_does_not_stall(layout, device):
    # Added one after another in fp32, these would be off by about 1e-5.
    verify("global_avg_pool", (layout(torch.rand(1, 2, 2**20).to(device)),), {})


@pytest.mark.usefixtures("dirty_allocations")
@pytest.mark.parametrize("name, value", list(zip(POOLS, [0, -math.inf, 0], strict=True)))
@pytest.mark.parametrize("shape", [(2, 3, 0), (2, 3, 4, 0), (2, 3, 0, 4), (0, 3, 4), (2, 0, 4, 4), (0, 0, 0)])
def test_empty(name, value, shape, device):
    expected = torch.full((*shape[:2], *[1] * len(shape[2:])), value, dtype=BF16)
    for _ in range(2):
        assert_same_bits(run(name, *make_inputs(name, device, shape)), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("layout", [cropped, sliced, channels_last, cropped_channels_last, sliced_channels_last])
def test_views_and_channels_last_are_read_without_a_copy(layout):
    assert_allocates_no_copy("global_avg_pool", *make_inputs("global_avg_pool", "cuda", (3, 24, 9, 16), layout=layout))
