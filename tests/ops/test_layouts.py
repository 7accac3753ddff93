"""Strides, offsets and alignment never change a result."""

import pytest
import torch
from op_inputs import HEAD_OPS, MUTATED, NVFP4_QUANTIZERS, POOLS, TRANSPOSING, WIDTH, make_inputs, shape_for
from samples import CORE_OPS, KERNEL_OPS, OPS, SPLITTING_OPS
from tensors import (
    BF16,
    FILLER,
    dense,
    every_other,
    gapped,
    lay_out,
    misaligned,
    odd_stride,
    permuted,
    randn,
    sliced,
    tensors_in,
    transposed,
    with_tensors,
)
from verify import assert_allocates_no_copy, assert_same_bits, bits, run, verify

ROW_OPS = [name for name in OPS if name not in [*HEAD_OPS, *POOLS, "decode_attention", "decode_gated_delta"]]
SWIZZLING = [*NVFP4_QUANTIZERS, "dequantize_nvfp4", "quantize_mxfp4", "swiglu_mxfp8", "dequantize_mxfp8"]


def assert_bits_of_the_dense_call(name, args, kwargs):
    # The dense call comes first, so that a kernel cached for aligned inputs would be reused wrongly.
    expected = run(name, lay_out(dense, args), kwargs)
    if name in POOLS:  # their order of summing may follow the layout
        verify(name, args, kwargs)
        return
    results = run(name, args, kwargs)
    assert_same_bits(results, expected)
    if name not in HEAD_OPS:
        assert all(t.is_contiguous() for t in results[: len(results) - len(MUTATED.get(name, ()))])


def each_tensor_in_turn(layout, args):
    tensors = tensors_in(args)
    for chosen in tensors:
        if chosen.ndim:
            yield with_tensors(args, [layout(t) if t is chosen else t for t in tensors])


@pytest.mark.parametrize("name", CORE_OPS)
@pytest.mark.parametrize("layout", [sliced, misaligned, odd_stride, every_other, transposed, permuted, gapped])
def test_every_input_in_a_layout(name, layout, device):
    assert_bits_of_the_dense_call(name, *make_inputs(name, device, layout=layout))


@pytest.mark.parametrize("name", CORE_OPS)
def test_each_input_with_strides_of_its_own(name, device):
    args, kwargs = make_inputs(name, device)
    for layout in (sliced, permuted):
        for changed in each_tensor_in_turn(layout, args):
            assert_bits_of_the_dense_call(name, changed, kwargs)


@pytest.mark.parametrize(
    "name",
    [
        "fused_add_rms_norm",
        "swiglu",
        "apply_rope_table",
        "qk_norm_rope",
        "dequantize_nvfp4",
        "fused_linear",
        *SPLITTING_OPS,
    ],
)
def test_one_misaligned_input_among_aligned_ones(name, device):
    args, kwargs = make_inputs(name, device)
    for changed in each_tensor_in_turn(misaligned, args):
        assert_bits_of_the_dense_call(name, changed, kwargs)


@pytest.mark.parametrize("name", [name for name in ROW_OPS if name in CORE_OPS])
@pytest.mark.parametrize("leading", [(2, 3, 4), (2, 3, 2, 3, 2)])
@pytest.mark.parametrize("layout", [gapped, permuted])
def test_leading_dimensions_that_do_not_merge(name, leading, layout, device):
    assert_bits_of_the_dense_call(name, *make_inputs(name, device, (*leading, WIDTH), layout=layout))


@pytest.mark.parametrize("name", SWIZZLING)
@pytest.mark.parametrize("layout", [permuted, transposed])
def test_swizzled_scales_follow_the_logical_order_of_rows(name, layout, device):
    shape = (5, 29, 80 if name.endswith("nvfp4") else 96)
    assert_bits_of_the_dense_call(name, *make_inputs(name, device, shape, layout=layout, scale_layout="swizzled"))


@pytest.mark.parametrize("name", ["quantize_fp8", "quantize_fp8_dual", "fused_add_rms_norm_fp8", "dequantize_fp8"])
@pytest.mark.parametrize("layout", [permuted, transposed])
def test_column_scales_follow_the_logical_order_of_rows(name, layout, device):
    verify(name, *make_inputs(name, device, (5, 29, 256), layout=layout, scale_layout="column"))


@pytest.mark.parametrize("name", [name for name in CORE_OPS if name not in MUTATED])
@pytest.mark.parametrize("dim", [0, -1])
def test_expanded_inputs(name, dim, device):
    args, kwargs = make_inputs(name, device)
    assert_bits_of_the_dense_call(name, lay_out(lambda t: t.narrow(dim, 0, 1).expand_as(t), args), kwargs)


@pytest.mark.parametrize("name", CORE_OPS)
def test_the_stride_of_a_single_row_is_ignored(name, device):
    def stray_stride(t):
        return t.as_strided(t.shape, (3, *t.stride()[1:])) if len(t) == 1 else t

    assert_bits_of_the_dense_call(name, *make_inputs(name, device, shape_for(name, 1), layout=stray_stride))


@pytest.mark.parametrize("name", ["rms_norm", "fused_add_rms_norm", "swiglu"])
def test_rows_after_the_first_of_an_odd_width(name, device):
    args, kwargs = make_inputs(name, device, (6, 127))
    assert_bits_of_the_dense_call(name, [t[1:] if t.ndim == 2 else t for t in args], kwargs)


def test_norm_of_the_heads_of_a_projection(device):
    q = randn((3, 6144), BF16, device)[:, :4096].view(3, 32, 128)
    assert_bits_of_the_dense_call("rms_norm", (q, randn(128, BF16, device)), {})


@pytest.mark.parametrize("name", MUTATED)
@pytest.mark.parametrize("layout", [sliced, misaligned, odd_stride, every_other, gapped])
def test_inplace_ops_write_nothing_outside_the_view(name, layout, device):
    args, kwargs = make_inputs(name, device, layout=layout)
    verify(name, args, kwargs)
    for i in MUTATED[name]:
        bits(args[i]).fill_(-1)
        assert (torch.empty(0, dtype=torch.uint8, device=device).set_(args[i].untyped_storage()) == FILLER).all()


@pytest.mark.parametrize(
    "name, shape",
    [
        (name, shape)
        for name in ROW_OPS
        for shape in [(3, 0, 2560), (0, 32), (3, 0)]
        if shape[-1] or name not in ("sample_tokens", "route_tokens")
    ],
)
def test_empty(name, shape, device):
    verify(name, *make_inputs(name, device, shape))


@pytest.mark.parametrize("name", SWIZZLING)
@pytest.mark.parametrize("shape", [(3, 0, 2560), (3, 0)])
def test_empty_swizzled(name, shape, device):
    verify(name, *make_inputs(name, device, shape, scale_layout="swizzled"))


@pytest.mark.parametrize("name", ["quantize_fp8", *TRANSPOSING, "dequantize_fp8"])
@pytest.mark.parametrize("shape", [(3, 0, 2560), (0, 5, 130), (3, 0)])
@pytest.mark.parametrize("block", ["1x128", "128x128"])
@pytest.mark.parametrize("scale_layout, scale_format", [("row", "ue8m0"), ("column", "fp32"), ("column", "ue8m0")])
def test_empty_fp8(name, shape, block, scale_layout, scale_format, device):
    verify(name, *make_inputs(name, device, shape, block=block, scale_layout=scale_layout, scale_format=scale_format))


@pytest.mark.parametrize("name", HEAD_OPS)
@pytest.mark.parametrize("shape", [(0, 4, 3, WIDTH), (0, 4, WIDTH), (2, 0, 3, WIDTH)])
def test_empty_rope(name, shape, device):
    verify(name, *make_inputs(name, device, shape))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "name, options",
    [pytest.param(name, {}, id=name) for name in KERNEL_OPS if name in CORE_OPS]
    + [
        pytest.param("quantize_fp8", dict(block="128x128"), id="quantize_fp8-128x128"),
        pytest.param("quantize_block_scaled", dict(shape=(8, 32, 120)), id="quantize_block_scaled-120"),
    ],
)
@pytest.mark.parametrize("layout", [dense, sliced, permuted, gapped, misaligned])
def test_an_op_allocates_only_its_outputs(name, options, layout):
    shape = (8, 4, 32, WIDTH) if name in HEAD_OPS else (8, 32, WIDTH)
    assert_allocates_no_copy(name, *make_inputs(name, "cuda", layout=layout, **{"shape": shape, **options}))
