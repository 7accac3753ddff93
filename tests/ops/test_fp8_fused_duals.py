"""A norm or SwiGLU, and then both FP8 layouts. `verify` holds the producer to fp64, and the codes to NumPy's."""

import math

import pytest
import torch
from op_inputs import FUSED_DUALS, make_inputs
from tensors import BF16, FP16, FP32, randn, uneven
from verify import assert_same_bits, run, split_fused, verify

pytestmark = pytest.mark.usefixtures("dirty_allocations")
NORMS = FUSED_DUALS[:2]
COLUMN = dict(scale_layout="column")


def unfused(name, args, kwargs):
    producer, (quantizer, _, options) = split_fused(name, args, kwargs)
    y, *h = run(*producer)
    return *run(quantizer, (y,), options), *h


@pytest.mark.parametrize("name", FUSED_DUALS)
@pytest.mark.parametrize("scale_layout, scale_format", [("row", "ue8m0"), ("column", "fp32"), ("row", "pow2")])
def test_a_ragged_batch(name, scale_layout, scale_format, device):
    args, kwargs = make_inputs(name, device, (2, 131, 515), scale_layout=scale_layout, scale_format=scale_format)
    # Rows of very different sizes show a row that is given another's factor or scale.
    verify(name, (args[0] * randn((2, 131, 1), BF16, device).exp(), *args[1:]), kwargs)


@pytest.mark.parametrize("name", FUSED_DUALS)
@pytest.mark.parametrize("dtype", [BF16, FP16, FP32])
@pytest.mark.parametrize("shape", [(1, 1), (132, 256), (144, 256)])
def test_dtypes_and_heights(name, dtype, shape, device):
    verify(name, *make_inputs(name, device, shape, dtype, **COLUMN))


@pytest.mark.parametrize("name", NORMS)
@pytest.mark.parametrize("options", [dict(weight=None), dict(weight=FP32, weight_offset=1.0, eps=0.5, amax_eps=2.0)])
@pytest.mark.parametrize("shape", [(131, 256), (3, 20496)])
def test_a_norms_options(name, options, shape, device):
    residual = dict(residual=FP32) if "add" in name else {}
    verify(name, *make_inputs(name, device, shape, **options, **residual))


@pytest.mark.parametrize("name", FUSED_DUALS)
@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_nonfinite_value_spoils_what_it_does_unfused(name, bad, device):
    args, kwargs = make_inputs(name, device, (2, 131, 515), **COLUMN)
    args[0][0, 130, 200] = bad
    results = verify(name, args, kwargs)
    assert_same_bits(results, unfused(name, args, kwargs))
    of_first, of_second = results[3].unflatten(0, (2, 515)).isnan()
    assert of_first[200, 1] and not of_first[:, 0].any() and not of_second.any()


@pytest.mark.gpu
@pytest.mark.parametrize("name, width", [*((name, 4096) for name in NORMS), ("swiglu_fp8_dual", 14336)])
def test_a_training_batch_has_the_unfused_bits_at_every_call(name, width):
    args, kwargs = make_inputs(name, "cuda", (8192, width), **COLUMN)
    for _ in range(3):
        args[0].copy_(torch.roll(args[0], 1, 0) * uneven((8192, 1), BF16, "cuda").abs().clamp(0.5, 2))
        assert_same_bits(run(name, args, kwargs), unfused(name, args, kwargs))
