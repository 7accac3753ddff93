"""Every tile for many rows under every kind of schedule, whichever of them the tuning happens to choose."""

import math
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from op_inputs import make_inputs
from products import FOUR_BITS, Product, check_every_mxfp4_code
from verify import assert_same_bits, verify

pytest.importorskip("cutlass")

from compile_only import forget_plans

from cute_kernels.gemm.many_rows import tuning
from cute_kernels.gemm.many_rows.scheduler import Schedule
from cute_kernels.runtime import device

# Eleven stages and a part. The last column of tiles is ragged.
WIDTH, OUTPUTS = 2880, 996
# Where its rows are aligned, two stages of MXFP4 load the same box of scales.
FORMATS = [*((each, WIDTH) for each in FOUR_BITS), ("mxfp4", 3072)]


def kinds_of_schedule(tile):
    """Whole tiles in several waves; halves, quarters and eighths; uneven runs, by themselves and before whole tiles."""
    tiles = 2 * math.ceil(OUTPUTS / (tile.outputs * tile.cluster))
    splits = [Schedule(4 * split, 4) for split in (2, 4, 8)]
    return [Schedule(3, 0), *splits, Schedule(2 * tiles + 1, tiles), Schedule(7, 1), Schedule(5, 8)]


@contextmanager
def forced(option, schedule):
    choice = tuning.Choice(option.tile, schedule, option.reorders)
    forget_plans()
    try:
        with (
            mock.patch.object(tuning, "takes", return_value=True),
            mock.patch.object(tuning, "choose", lambda *_: choice),
        ):
            yield
    finally:
        forget_plans()


@pytest.fixture
def hopper():
    if not device.architecture(0).is_hopper:
        pytest.skip("needs Hopper")


def label(option):
    return f"{option.tile.rows}x{option.tile.outputs}{'-reordered' * option.reorders}"


@pytest.mark.gpu
@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize("format, width", FORMATS)
@pytest.mark.parametrize("option", tuning.OPTIONS, ids=label)
def test_sanitized_schedules(option, format, width):
    product = Product(format, "cuda", OUTPUTS, width)
    x = product.x(2 * option.tile.rows - 5)
    for schedule in kinds_of_schedule(option.tile):
        with forced(option, schedule):
            product.checked(x)
            # A row's bits do not depend on its place in a tile.
            y = product(x[:1].repeat(len(x), 1))[: len(x) // 2]
            assert_same_bits(y, y[:1].expand_as(y).contiguous())


@pytest.mark.gpu
@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize("format, width", FORMATS)
@pytest.mark.parametrize("option", tuning.FP8_OPTIONS, ids=label)
def test_sanitized_schedules_with_fp8_activations(option, format, width):
    inputs = make_inputs("w4a8_linear", "cuda", (2 * option.tile.rows - 5, width), format=format, outputs=OUTPUTS)
    for schedule in kinds_of_schedule(option.tile):
        with forced(option, schedule):
            verify("w4a8_linear", *inputs)


@pytest.mark.gpu
@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize("width", [256, 1024])
@pytest.mark.parametrize("most_other_scale", [128, 140])
def test_the_shortcut_is_exact_for_every_mxfp4_code_under_every_scale(width, most_other_scale):
    """From the byte 128 on, a warp multiplies by the excess."""
    option = next(each for each in tuning.OPTIONS if each.tile.warpgroups == 4)
    with forced(option, Schedule(16, 0)):
        check_every_mxfp4_code(width, option.tile.rows, torch.bfloat16, "cuda", most_other_scale)


@pytest.mark.parametrize("clusters", [1, 57, 66, 114, 132])
def test_each_cluster_of_a_schedule_gets_a_stage_of_the_shared_tiles(clusters):
    """One without would never raise the flag that a later one waits for."""
    for tiles, stages in torch.cartesian_prod(torch.arange(1, 300), torch.tensor([1, 2, 3, 12, 56])).tolist():
        for used, shared in tuning.schedules(tiles, stages, clusters):
            assert 0 < used <= clusters and shared <= tiles
            assert shared == 0 or shared * stages >= used
