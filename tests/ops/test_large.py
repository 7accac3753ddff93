"""Offsets past 32 bits, and sizes past the limits of a grid. No test holds more than 12 GB."""

import pytest
import torch
from op_inputs import NORMALIZERS, NVFP4_QUANTIZERS, POOLS, QUANTIZERS, ROPES, TABLE_ROWS, make_inputs, shape_for
from samples import BACKWARD_OPS, CORE_OPS
from tensors import BF16, E4M3, FP16, FP32, dense, gapped, lay_out
from verify import assert_accurate, assert_same_bits, check, run, snapshot, verify

import torch_blockops

pytestmark = [pytest.mark.gpu, pytest.mark.xdist_group("large")]

ROWS, WIDTH = 2**22 + 1, 512  # one row more than 2^31 elements


def normal(*shape, dtype=FP16):
    return torch.empty(shape, dtype=dtype, device="cuda").normal_()


def overlapping(rows, *shape):
    """Rows that start 8 values apart, to save memory."""
    first = torch.empty(shape)
    return normal(8 * rows + first.numel()).as_strided((rows, *shape), (8, *first.stride()))


def random_bytes(low, high, *shape):
    return torch.randint(low, high, shape, dtype=torch.uint8, device="cuda")


def assert_rows_are_right(name, args, kwargs):
    """Checks the first and last rows, and those around the middle, where a byte offset passes 2^31."""
    rows = len(args[0])

    def sample(t):
        if t.ndim == 0 or len(t) != rows:
            return t
        pieces = [t[:100], t[rows // 2 - 50 : rows // 2 + 50], t[-100:]]
        return torch.cat([piece.view(torch.uint8) for piece in pieces]).view(t.dtype)

    expected = verify(name, [sample(t) for t in args], kwargs)
    assert_same_bits([sample(t) for t in run(name, args, kwargs)], expected)


@pytest.mark.parametrize(
    "name",
    [
        "rms_norm",
        "fused_add_rms_norm",
        "fused_add_rms_norm_inplace",
        "swiglu",
        *NORMALIZERS,
        *(n for n in QUANTIZERS if n in CORE_OPS),
    ],
)
def test_more_than_2_to_the_31_elements(name):
    # To save memory at most one input is dense, and none where there are two full-size outputs.
    args, kwargs = make_inputs(name, "cuda", (1, WIDTH), FP16)
    large = [overlapping(ROWS, WIDTH) for t in args if t.ndim == 2]
    if name not in ("fused_add_rms_norm", "fused_add_rms_norm_fp8"):
        large[-1] = normal(ROWS, WIDTH)
    assert_rows_are_right(name, (*large, *args[len(large) :]), kwargs)


@pytest.mark.parametrize("name", [*ROPES, "qk_norm_rope", "_apply_rope_table_backward"])
def test_rope_on_more_than_2_to_the_31_elements(name):
    tokens = 2**19 + 1
    (_, _, *tables, _), kwargs = make_inputs(name, "cuda")
    q, k = normal(tokens, 32, 128, dtype=BF16), normal(tokens, 1, 128, dtype=BF16)
    assert_rows_are_right(name, (q, k, *tables, torch.randint(0, TABLE_ROWS, (tokens,), device="cuda")), kwargs)


@pytest.mark.parametrize("name", ["_swiglu_backward", "_lp_normalize_backward"])
def test_gradients_of_more_than_2_to_the_31_elements(name):
    args, kwargs = make_inputs(name, "cuda", (1, WIDTH), FP16)
    assert_rows_are_right(name, [overlapping(ROWS, WIDTH) for _ in args], kwargs)


@pytest.mark.parametrize("name", ["_rms_norm_backward", "_qk_norm_rope_backward"])
def test_weight_gradients_over_more_than_2_to_the_31_elements(name):
    shape = (ROWS, WIDTH) if name == "_rms_norm_backward" else (ROWS, 4, 128)
    small, kwargs = make_inputs(name, "cuda", (3, *shape[1:]), FP16, weight=FP32)
    # Only these rows have a gradient, so the weights' gradients are those of the small call.
    rows = [0, ROWS // 2, ROWS - 1]

    def spread(place, t):
        if len(t) != 3:
            return t
        large = t.new_zeros(ROWS, *t.shape[1:]) if place == 0 or t.ndim == 1 else overlapping(ROWS, *t.shape[1:])
        for row, values in zip(rows, t, strict=True):
            large[row] = values
        return large

    if name == "_qk_norm_rope_backward":
        small = [t[:, :0] if place in (1, 3) else t for place, t in enumerate(small)]
    expected = verify(name, small, kwargs)
    results = run(name, [spread(*each) for each in enumerate(small)], kwargs)
    assert_same_bits(results[0][rows], expected[0])
    torch.testing.assert_close(results[len(results) // 2], expected[len(results) // 2])


@pytest.mark.parametrize("name", NORMALIZERS)
@pytest.mark.parametrize("shape", [(2**16 + 1, 512, 64), (1, 3, 2**30 + 8), (1, 2**14 + 1, 2**17)])
def test_an_inner_dim_of_more_than_2_to_the_31_elements(name, shape):
    x = normal(*shape)
    (y,) = run(name, (x,), dict(dim=1))
    for corner in [(slice(2), ..., slice(16)), (slice(-2, None), ..., slice(-16, None))]:
        check(name, (y[corner].contiguous(),), snapshot([x[corner]]), dict(dim=1))


@pytest.mark.parametrize(
    "name, shape, order",
    [
        ("global_avg_pool", (21400, 2048, 49), (0, 1, 2)),
        ("global_max_pool", (2**16 + 1, 8, 4096), (0, 1, 2)),
        ("global_lp_pool", (21400, 49, 2048), (0, 2, 1)),
        ("global_avg_pool", (2**22 + 1, 171, 3), (0, 2, 1)),
    ],
)
def test_pools_of_more_than_2_to_the_31_elements(name, shape, order):
    x = normal(*shape).permute(order)
    (y,) = run(name, (x,), {})
    for start in (0, len(x) // 2 - 2, len(x) - 4):
        check(name, (y[start : start + 4],), snapshot([x[start : start + 4]]), {})


@pytest.mark.parametrize("channels", [1, 3])
def test_a_pool_sees_both_ends_of_more_than_2_to_the_31_elements(channels):
    x = torch.zeros(1, 2**31 // channels + 5, channels, dtype=BF16, device="cuda").mT
    x[..., 0], x[..., -1] = 3.0, 4.0
    expected = torch.tensor([7 / x.shape[2], 4, 5], dtype=torch.float64)
    for name, value in zip(POOLS, expected, strict=True):
        assert_accurate(*run(name, (x,), {}), value.expand(1, channels, 1))


def test_decoding_more_than_2_to_the_31_elements():
    data, scales = random_bytes(0, 256, ROWS, WIDTH // 2), random_bytes(0x08, 0x7F, ROWS, WIDTH // 16)
    assert_rows_are_right("dequantize_nvfp4", (data, scales.view(E4M3), torch.tensor(0.003, device="cuda")), {})


@pytest.mark.parametrize("format", ["mxfp4", "mxfp8", "fp8"])
def test_decoding_more_than_2_to_the_31_elements_of_the_other_formats(format):
    encoded = run(f"quantize_{format}", (normal(ROWS, WIDTH),), {})
    assert_rows_are_right(f"dequantize_{format}", encoded, {})


@pytest.mark.parametrize("block", ["1x128", "128x128"])
@pytest.mark.parametrize("shape", [(ROWS, WIDTH), (8388481, 128), (16, 8388481)])
def test_fp8_tiles_past_32_bits_and_the_grid_limits(shape, block):
    x, kwargs = normal(*shape), dict(block=block)
    # The last corner, starting on a tile.
    row, column = (max(0, (size - 129) // 128 * 128) for size in shape)
    data, scales, data_t, scales_t = verify("quantize_fp8_dual", (x[row:, column:],), kwargs)

    def corner(results, row, column):
        return results[0][row:, column:], results[1][row // (128 if block == "128x128" else 1) :, column // 128 :]

    results = run("quantize_fp8_dual", (x,), kwargs)
    assert_same_bits(corner(results[:2], row, column), (data, scales))
    assert_same_bits(corner(results[2:], column, row), (data_t, scales_t))
    del results
    assert_same_bits(corner(run("quantize_fp8_transposed", (x,), kwargs), column, row), (data_t, scales_t))
    encoded = run("quantize_fp8", (x,), kwargs)
    assert_same_bits(corner(encoded, row, column), (data, scales))
    (decoded,) = run("dequantize_fp8", encoded, kwargs)
    assert_same_bits(decoded[row:, column:], verify("dequantize_fp8", (data, scales), kwargs))


@pytest.mark.parametrize("scale_format", ["fp32", "pow2"])
@pytest.mark.parametrize("shape", [(8192, 4096), (3, 2051, 5509)])
@pytest.mark.usefixtures("dirty_allocations")
def test_many_row_scales_of_both_orientations(shape, scale_format):
    """At this size they are first written by columns."""
    x, kwargs = normal(*shape), dict(scale_format=scale_format)
    expected = [*run("quantize_fp8", (x,), kwargs), *run("quantize_fp8", (x.mT.contiguous(),), kwargs)]
    for _ in range(2):
        assert_same_bits(run("quantize_fp8_dual", (x,), kwargs), expected)


def test_column_scales_past_the_grid_limits():
    x, kwargs = normal(8388481, 256), dict(scale_layout="column")
    assert_same_bits([t[-5:] for t in run("quantize_fp8", (x,), kwargs)], verify("quantize_fp8", (x[-5:],), kwargs))


def test_experts_past_the_grid_limits():
    x, kwargs = normal(65537, 3, 5), dict(block="128x128")
    verify("quantize_fp8_dual", (x,), kwargs)


@pytest.mark.parametrize("block_size, encoding", [(32, "e2m1"), (2**20, "int")])
def test_block_scaled_on_more_than_2_to_the_31_elements(block_size, encoding):
    x, kwargs = normal(2**31 + 2**20 + 1), dict(block_size=block_size, encoding=encoding)
    data, scales = run("quantize_block_scaled", (x,), kwargs)
    tail = verify("quantize_block_scaled", (x[2**31 - 2**20 :],), kwargs)
    assert_same_bits((data[-len(tail[0]) :], scales[-len(tail[1]) :]), tail)
    (decoded,) = run("dequantize_block_scaled", (data, scales, x.shape), kwargs)
    assert_same_bits(decoded[2**31 - 2**20 :], verify("dequantize_block_scaled", (*tail, [2**21 + 1]), kwargs))


def test_global_scale_sees_the_last_of_more_than_2_to_the_31_elements():
    x = normal(ROWS, WIDTH)
    x[-1, -1] = -5376.0
    assert torch_blockops.nvfp4_global_scale(x).item() == 2.0


@pytest.mark.parametrize("name", [name for name in CORE_OPS + BACKWARD_OPS if name != "dequantize_block_scaled"])
@pytest.mark.parametrize("rows, stride", [(2, 2**31), (3, 2**30)], ids=["stride-2^31", "offset-2^31"])
def test_huge_strides(name, rows, stride):
    buffer = torch.empty(2**32 + 2**20, dtype=torch.uint8, device="cuda")
    starts = iter(range(0, 2**20, 2**16))

    def far_apart(t):
        if len(t) != rows or t.element_size() > 2:
            return t
        view = buffer[next(starts) :].view(t.dtype).as_strided(t.shape, (stride, *t.stride()[1:]))
        for row in range(rows):
            view[row].copy_(t[row])
        return view

    args, kwargs = make_inputs(name, "cuda", shape_for(name, rows))
    if name == "nvfp4_global_scale":
        args[0][-1, -1] = 100.0
    if name in POOLS:  # their order of summing may follow the layout
        check(name, run(name, lay_out(far_apart, args), kwargs), snapshot(args), kwargs)
    else:
        expected = run(name, lay_out(dense, args), kwargs)
        assert_same_bits(run(name, lay_out(far_apart, args), kwargs), expected)


@pytest.mark.parametrize("name", ["apply_rope", "apply_rope_table_inplace", "qk_norm_rope", "_qk_norm_rope_backward"])
@pytest.mark.parametrize("shape", [(65536, 2, 1, 8), (1, 2, 65537, 8), (1, 65537, 1, 8)])
def test_rope_past_the_grid_limits(name, shape):
    verify(name, *make_inputs(name, "cuda", shape, k_heads=1))


@pytest.mark.parametrize("name", ["rms_norm", "swiglu", *NORMALIZERS, "global_max_pool"])
@pytest.mark.parametrize("shape", [(65537, 2, 8), (2, 65537, 8)])
def test_leading_dimensions_past_the_grid_limits(name, shape):
    verify(name, *make_inputs(name, "cuda", shape, layout=gapped))


@pytest.mark.parametrize("name", [*NVFP4_QUANTIZERS, "quantize_mxfp4"])
def test_swizzled_tiles_past_the_grid_limits(name):
    rows = 65535 * 128 + 1
    args, kwargs = make_inputs(name, "cuda", (1, 128), scale_layout="swizzled")
    args = [normal(rows, 128, dtype=BF16) if t.ndim == 2 else t for t in args]
    data, scales, *_ = run(name, args, kwargs)
    # The last 385 rows start on a tile, so their scales are the last four tiles.
    expected = verify(name, [t[-385:] if t.ndim == 2 else t for t in args], kwargs)
    assert_same_bits((data[-385:], scales[-512:]), expected[:2])
    if name == "quantize_nvfp4":
        decoded = torch_blockops.dequantize_nvfp4(data, scales, args[-1], **kwargs)
        assert_same_bits(decoded[-385:], verify("dequantize_nvfp4", (*expected, args[-1]), kwargs))


def test_swizzled_scales_of_one_very_wide_row():
    # Their offsets are eight times the column, so they pass 2^31 long before it does.
    x, scale = normal(2**28 + 64), torch.tensor(0.003, device="cuda")
    data, by_row = torch_blockops.quantize_nvfp4(x, scale)
    swizzled = torch_blockops.quantize_nvfp4(x, scale, scale_layout="swizzled")[1]
    assert torch.equal(swizzled.view(torch.uint8).view(-1, 512)[:, :4].flatten(), by_row.view(torch.uint8))
    decoded = torch_blockops.dequantize_nvfp4(data, swizzled, scale, scale_layout="swizzled")
    assert torch.equal(decoded, torch_blockops.dequantize_nvfp4(data, by_row, scale))
