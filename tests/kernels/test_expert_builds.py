"""The experts' GPU tests would pass on the reference too. These show that such calls reach the kernels they are for."""

import pytest
from op_inputs import make_inputs

pytest.importorskip("cutlass")

from compile_only import kernels_of

from cute_kernels.experts import tuning
from cute_kernels.gemm.many_rows import ManyRowsKernel

EXPERTS = 2


def kernels(tokens, hidden, inner, format, **options):
    inputs = make_inputs("experts_mlp", "cpu", (tokens, hidden), experts=EXPERTS, inner=inner, format=format, **options)
    return kernels_of("experts_mlp", *inputs)


def products(found):
    return [each for each in found if isinstance(each, ManyRowsKernel)]


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4"])
@pytest.mark.parametrize("tokens", [1, *(each for each in tuning.SORTED_FP8 if each), max(tuning.SORTED_FP8) + 1])
def test_fp8_activations_take_the_fp8_tensor_cores(format, tokens):
    found = kernels(tokens, 320, 192, format, fp8_activations=True)
    assert [each.problem.has_fp8_x for each in products(found)] == [True, True]


@pytest.mark.full
@pytest.mark.parametrize("format", ["nvfp4", "mxfp4"])
def test_fp8_activations_build(format, assert_builds):
    assert_builds(kernels(37, 1088, 320, format, fp8_activations=True))


@pytest.mark.parametrize("hidden, inner", [(2880, 2880), (2368, 2112)])
@pytest.mark.parametrize("tokens", [2, pytest.param(16, marks=pytest.mark.full), 256])
def test_unaligned_mxfp4_scales_come_with_a_tiles_first_stage(hidden, inner, tokens):
    layouts = [each.layout for each in products(kernels(tokens, hidden, inner, "mxfp4"))]
    assert [each.held_row_bytes for each in layouts] == [hidden // 32, inner // 32]
    assert min(each.x_stages for each in layouts) >= 3
