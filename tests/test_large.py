"""Offsets past 32 bits, and sizes past the limits of a grid. No test holds more than 12 GB."""

import pytest
import torch
from samples import CORE_OPS, NVFP4_QUANTIZERS, QUANTIZERS, ROPES, TABLE_ROWS, make_inputs, shape_for
from tensors import BF16, E4M3, FP16, dense, gapped, lay_out
from verify import assert_same_bits, run, verify

import torch_blockops

pytestmark = [pytest.mark.gpu, pytest.mark.xdist_group("large")]

ROWS, WIDTH = 2**22 + 1, 512  # one row more than 2^31 elements


@pytest.fixture(autouse=True)
def return_memory():
    yield
    torch.cuda.empty_cache()


def normal(*shape, dtype=FP16):
    return torch.empty(shape, dtype=dtype, device="cuda").normal_()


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
        *(n for n in QUANTIZERS if n in CORE_OPS),
    ],
)
def test_more_than_2_to_the_31_elements(name):
    def overlapping_rows():
        return normal(8 * ROWS + WIDTH).as_strided((ROWS, WIDTH), (8, 1))

    # To save memory at most one input is dense, and none where there are two full-size outputs.
    args, kwargs = make_inputs(name, "cuda", (1, WIDTH), FP16)
    large = [overlapping_rows() for t in args if t.ndim == 2]
    if name not in ("fused_add_rms_norm", "fused_add_rms_norm_fp8"):
        large[-1] = normal(ROWS, WIDTH)
    assert_rows_are_right(name, (*large, *args[len(large) :]), kwargs)


@pytest.mark.parametrize("name", ROPES)
def test_rope_on_more_than_2_to_the_31_elements(name):
    tokens = 2**19 + 1
    (_, _, *tables, _), kwargs = make_inputs(name, "cuda")
    q, k = normal(tokens, 32, 128, dtype=BF16), normal(tokens, 1, 128, dtype=BF16)
    assert_rows_are_right(name, (q, k, *tables, torch.randint(0, TABLE_ROWS, (tokens,), device="cuda")), kwargs)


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


@pytest.mark.parametrize("name", [name for name in CORE_OPS if name != "dequantize_block_scaled"])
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
    expected = run(name, lay_out(dense, args), kwargs)
    assert_same_bits(run(name, lay_out(far_apart, args), kwargs), expected)


@pytest.mark.parametrize("name", ["apply_rope", "apply_rope_table_inplace"])
@pytest.mark.parametrize("shape", [(65536, 2, 1, 8), (1, 2, 65537, 8), (1, 65537, 1, 8)])
def test_rope_past_the_grid_limits(name, shape):
    verify(name, *make_inputs(name, "cuda", shape, k_heads=1))


@pytest.mark.parametrize("name", ["rms_norm", "swiglu"])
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
