"""What the products promise in every format.

The tests share their sizes where they can, so that they share kernels. Those named `sanitized` are small enough for
compute-sanitizer, and between them reach each main loop, loader and format.
"""

import math
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from ampere import as_on_ampere
from paths import PRODUCT_PATHS
from products import (
    FOUR_BITS,
    FP8,
    OPS,
    Product,
    assert_equal,
    check_every_mxfp4_code,
    columns,
    decoded,
    most_exact_rows,
)
from tensors import BF16, E4M3, FP16, FP32, FP64
from verify import assert_same_bits

import torch_blockops
from torch_blockops.nn.fp8_linear import FEW_ROWS

# Its rows of scales miss TMA's alignment, and it ends within a stage and within a block of FP8.
WIDTH = 2880
OUTPUTS = 203
FORMATS = [*FOUR_BITS, "fp8-block"]


def check_every_fp8_code(format, rows, dtype, device):
    """Each code but NaN takes every place in a row. The last two rows hold a NaN as well."""
    codes = (torch.arange(258)[:, None] + torch.arange(256)) % 256
    codes[codes % 128 == 127] = 0
    codes[-2, 5], codes[-1, 250] = 0x7F, 0xFF
    shape = {"fp8-block": (3, 2), "fp8-channel": (258, 1), "fp8-tensor": (1,)}[format]
    weight = codes.byte().view(E4M3), (12 * torch.rand(shape) - 6).exp2()
    expected, on_device = decoded(format, *weight).float().to(dtype), [each.to(device) for each in weight]
    expected[-2:] = math.nan
    actual = columns(lambda x: torch_blockops.fp8_weight_linear(x, *on_device), 256, rows, dtype, device)
    assert_equal(actual, expected)


@pytest.mark.parametrize("dtype", [BF16, FP16])
@pytest.mark.parametrize("rows", [16, 32, 256])
def test_every_mxfp4_code_under_every_scale_is_exact(rows, dtype, device):
    if device == "cpu" and rows < 256:
        pytest.skip("the reference has one path")
    check_every_mxfp4_code(256, rows, dtype, device)


@pytest.mark.parametrize("dtype", [BF16, FP16])
@pytest.mark.parametrize("rows", [16, 256])
@pytest.mark.parametrize("format", FP8)
def test_every_fp8_code_is_scaled_in_fp32_and_rounded_once(format, rows, dtype, device):
    check_every_fp8_code(format, rows, dtype, device)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_every_code_on_gpus_that_cannot_convert_fp8(dtype):
    with as_on_ampere():
        check_every_mxfp4_code(256, 16, dtype, "cuda")
        check_every_fp8_code("fp8-block", 16, dtype, "cuda")


@pytest.mark.gpu
@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    "counts", [range(17), range(17, 65), range(65, 129), range(129, 301), (511, 512, 513, 1024, 1025)], ids=str
)
def test_every_number_of_rows(counts, format):
    product = Product(format, "cuda", OUTPUTS, WIDTH)
    x = product.x(max(counts))
    for rows in counts:
        product.checked(x[:rows])


@pytest.mark.gpu
@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("rows", [1, 13, 29, 61, 125, 300])
def test_sanitized_ragged_product(rows, format):
    product = Product(format, "cuda", OUTPUTS, WIDTH)
    product.checked(product.x(rows))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "format, width, rows",
    [
        ("nvfp4", 528, 93),
        ("mxfp4", 544, 3),
        ("mxfp4", 544, 93),
        ("fp8-channel", 520, 1),
        ("fp8-tensor", 528, 29),
        ("fp8-block", 1001, 3),
        # Shorter than one stage.
        ("nvfp4", 64, 40),
        ("mxfp4", 64, 300),
        ("mxfp4", 192, 3),
        ("fp8-block", 64, 3),
    ],
)
def test_sanitized_short_or_unaligned_rows(format, width, rows):
    product = Product(format, "cuda", 37, width, FP16)
    product.checked(product.x(rows))


@pytest.mark.gpu
@pytest.mark.parametrize("format", FORMATS)
def test_sanitized_code_for_gpus_without_tma(format):
    product = Product(format, "cuda", OUTPUTS, WIDTH)
    with as_on_ampere():
        for rows in (13, 96, 97) if format == "nvfp4" else (1, 29):
            product.checked(product.x(rows))


@pytest.mark.gpu
@pytest.mark.parametrize("format, rows, width, outputs", PRODUCT_PATHS)
def test_every_tile_is_right_and_repeats_its_bits(format, rows, width, outputs):
    product = Product(format, "cuda", outputs, width, FP16 if outputs % 2 else BF16, has_bias=outputs % 8 != 0)
    first = product.checked(x := product.x(rows))
    for _ in range(20):
        assert_same_bits(product(x), first)


@pytest.mark.gpu
@pytest.mark.parametrize("format, rows", [("nvfp4", 61), ("mxfp4", 125), ("nvfp4", 300), ("mxfp4", 1100)])
def test_every_way_to_deal_out_the_tiles(format, rows):
    """Fewer tiles than multiprocessors, as many, one more, and more than two waves."""
    wave = 128 * torch.cuda.get_device_properties(0).multi_processor_count // math.ceil(rows / 256)
    for outputs in (8, 128, 1032, wave // 2, wave, wave + 8, 2 * wave + 1032):
        product = Product(format, "cuda", outputs // 8 * 8, 832, has_bias=False)
        product.checked(product.x(rows))


@pytest.mark.gpu
def test_launches_of_other_tiles_and_streams_leave_each_other_alone():
    """They take turns with the same scratch memory, and two streams compete for the multiprocessors."""
    product, stream = Product("nvfp4", "cuda", 4 * 1024 + OUTPUTS, WIDTH), torch.cuda.Stream()
    inputs = [product.x(rows) for rows in (61, 300, 125)]
    expected, results = [product.checked(x) for x in inputs], []
    torch.cuda._sleep(20_000_000)
    stream.wait_stream(torch.cuda.current_stream())
    for _ in range(30):
        results.append([product(x) for x in inputs])
        with torch.cuda.stream(stream):
            results.append([product(x) for x in inputs])
    torch.cuda.synchronize()
    assert_same_bits(results, [expected] * len(results))


@pytest.mark.gpu
@pytest.mark.parametrize("format, rows", [("nvfp4", 300), ("mxfp4", 61), ("fp8-block", 13)])
def test_a_graph_reads_its_new_input(format, rows):
    product, graph = Product(format, "cuda", OUTPUTS, WIDTH), torch.cuda.CUDAGraph()
    product(x := product.x(rows))
    with torch.cuda.graph(graph):
        y = product(x)
    for _ in range(3):
        x.normal_()
        graph.replay()
        assert_same_bits(y, product.checked(x))


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("rows", [13, 29, 300])
def test_a_nan_in_x_or_in_a_scale_stays_where_it_belongs(rows, format, device):
    if device == "cpu" and rows > 13:
        pytest.skip("the reference has one path")
    product = Product(format, device, OUTPUTS, WIDTH)
    expected = product(x := product.x(rows))
    # Each is read by mistake if the row before it runs over, or the row after it starts early.
    x[3, 0] = x[rows - 2, -1] = expected[[3, rows - 2]] = math.nan
    scales = product.weight[1]
    if format in FP8:
        scales[1, 0] = expected[:, 128:] = math.nan
    else:
        scales.view(torch.uint8)[[68, 130], [0, -1]] = 0xFF
        expected[:, [68, 130]] = math.nan
    assert_same_bits(product(x), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("format", FORMATS)
def test_which_calls_decode_the_weight(format):
    product, most = Product(format, "cuda", OUTPUTS, WIDTH), most_exact_rows(format, WIDTH)
    assert most >= FEW_ROWS
    for rows in (FEW_ROWS, FEW_ROWS + 1, 1025):
        with mock.patch.object(F, "linear", wraps=F.linear) as linear:
            product(product.x(rows))
        assert linear.called == (rows > most)


@pytest.mark.parametrize("format", ["mxfp4", *FP8])
@pytest.mark.parametrize("dtype", [FP32, FP64])
def test_wider_activations(dtype, format, device):
    product = Product(format, device, 131, 160, dtype)
    x, weight = product.x(3), decoded(format, *product.weight)
    exact = x.double() @ weight.T + product.bias
    assert (product(x) - exact).norm() <= (1e-6 if dtype == FP32 else 1e-14) * exact.norm()


@pytest.mark.parametrize("format", ["mxfp4", *FP8])
def test_gradcheck(format):
    product, function = Product(format, "cpu", 131, 160, FP64), getattr(torch_blockops, OPS[format])
    leaves = product.x(2).requires_grad_(), product.bias.requires_grad_()
    assert torch.autograd.gradcheck(lambda x, bias: function(x, *product.weight, bias), leaves, fast_mode=True)


@pytest.mark.parametrize("format", ["mxfp4", "fp8-block"])
def test_autocast_casts_x_alone(format, device):
    product = Product(format, device, OUTPUTS, WIDTH)
    x = product.x(13).float()
    with torch.autocast(device, BF16):
        y = product(x)
    assert_same_bits(y, product(x.bfloat16()))


@pytest.mark.parametrize("shape, outputs", [((0, 256), 16), ((3, 256), 0), ((3, 0), 16)])
@pytest.mark.parametrize("format", ["mxfp4", *FP8])
@pytest.mark.usefixtures("dirty_allocations")
def test_an_empty_sum_is_the_bias(format, shape, outputs, device):
    product = Product(format, device, outputs, shape[1])
    assert_same_bits(product(product.x(shape[0])), product.bias.expand(shape[0], outputs).contiguous())
