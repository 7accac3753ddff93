"""FP8 with one scale for each whole row."""

import math

import pytest
import torch
from op_inputs import FP8_FUSED, TRANSPOSING, make_inputs
from tensors import BF16, E5M2, FP16, FP32, misaligned, randn, sliced
from verify import assert_same_bits, bits, run, verify

import torch_blockops

QUANTIZERS = ["quantize_fp8", *FP8_FUSED]


def test_rows_worked_from_the_definition(device):
    x = torch.zeros(3, 300, device=device)
    x[0, [0, 1, 150, 299]] = torch.tensor([34.0, 38.0, -2.0, 896.0], device=device)
    x[2, :2] = torch.tensor([1.0, math.inf], device=device)
    data, scales = verify("quantize_fp8", (x,), dict(block="row"))
    assert data.float()[0, [0, 1, 150, 299]].tolist() == [16, 20, -1, 448]
    assert scales[:2].tolist() == [[2.0], [1.0]] and scales[2].isnan()
    assert not bits(data)[1:].any()


@pytest.mark.parametrize("name", [*QUANTIZERS, "dequantize_fp8"])
@pytest.mark.parametrize(
    "shape, dtype, options",
    [
        ((301, 1), FP32, {}),
        ((301, 130), FP16, dict(layout=misaligned, scale_layout="column", scale_format="ue8m0", fp8=E5M2)),
        ((7, 2880), BF16, dict(layout=sliced, scale_format="pow2")),
        pytest.param((7, 40001), BF16, {}, marks=pytest.mark.full),
        *(
            pytest.param(*case, {}, marks=pytest.mark.full)
            for case in [((830, 2560), BF16), ((150, 14336), BF16), ((75, 28672), BF16), ((5, 20000), FP32)]
        ),
    ],
)
@pytest.mark.usefixtures("dirty_allocations")
def test_widths(name, shape, dtype, options, device):
    args, kwargs = make_inputs(name, device, shape, dtype, block="row", **options)
    if name in QUANTIZERS:
        args[0][1], args[0][2, -1], args[0][3, 0] = 0.0, math.inf, math.nan
    verify(name, args, kwargs)


@pytest.mark.parametrize("width", [2880, pytest.param(28672, marks=pytest.mark.full), 40001])
def test_the_largest_value_is_found_wherever_it_lies(width, device):
    places = torch.linspace(0, width - 1, 97).long()
    x = randn((len(places), width), BF16, device)
    x[range(len(places)), places] = -896.0
    assert (torch_blockops.quantize_fp8(x, block="row")[1] == 2.0).all()


@pytest.mark.parametrize("name", QUANTIZERS)
def test_a_row_does_not_depend_on_its_batch(name, device):
    args, kwargs = make_inputs(name, device, (830, 2560), block="row")
    alone = run(name, [t[-1:] if t.ndim == 2 else t for t in args], kwargs)
    assert_same_bits([t[-1:] for t in run(name, args, kwargs)], alone)


@pytest.mark.parametrize("shape, scales_shape", [((0, 16), (0, 1)), ((3, 0), (3, 0)), ((16,), (1,))])
def test_empty_tensors_and_one_row(shape, scales_shape, device):
    data, scales = verify("quantize_fp8", (randn(shape, BF16, device),), dict(block="row"))
    assert scales.shape == scales_shape
    verify("dequantize_fp8", (data, scales), dict(block="row"))


@pytest.mark.parametrize("name, block", [*((n, "row") for n in TRANSPOSING), *((n, "128x128") for n in FP8_FUSED)])
def test_a_block_that_the_op_cannot_make_is_refused(name, block):
    with pytest.raises(ValueError, match=f"{name}: block is '{block}', but must be '1x128' or"):
        run(name, *make_inputs(name, "cpu", block=block))
