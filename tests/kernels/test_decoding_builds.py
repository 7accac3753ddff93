"""The products, attention and sampling compile for every architecture, and fit its shared memory."""

import itertools
import math

import pytest
import torch
from paths import PRODUCT_PATHS, SPREAD_PATHS
from tensors import BF16, E4M3, FP16, FP32

pytest.importorskip("cutlass")

from compile_only import kernels_of
from wgmma_order import main_loop, overwritten_fragments, sass_of

from cute_kernels.gemm.many_rows import tuning
from cute_kernels.runtime import cache

SHARED_KIB = {80: 163, 86: 99, 90: 227, 100: 227, 120: 99}
TARGETS = [
    pytest.param(capability, dtype, marks=() if quick else pytest.mark.full)
    for capability, dtype in itertools.product(SHARED_KIB, (BF16, FP16))
    for quick in [(capability, dtype) in ((80, FP16), (90, BF16))]
]


FORMATS = "nvfp4", "mxfp4", "fp8-block", "fp8-channel", "fp8-tensor", "plain"


def empty_weight(format, outputs, width, dtype):
    """Its data, scales and global scale, as far as it has them."""
    if format == "plain":
        return [torch.empty(outputs, width, dtype=dtype)]
    if format.startswith("fp8"):
        shapes = {"fp8-block": (-(-outputs // 128), -(-width // 128)), "fp8-channel": (outputs, 1), "fp8-tensor": ()}
        return [torch.empty(outputs, width, dtype=E4M3), torch.empty(shapes[format])]
    data = torch.empty(outputs, width // 2, dtype=torch.uint8)
    if format == "mxfp4":
        return [data, torch.empty(outputs, width // 32, dtype=torch.uint8)]
    return [data, torch.empty(outputs, width // 16, dtype=E4M3), torch.ones(())]


def product_kernels(format, rows, width, outputs, capability=90, dtype=BF16):
    args = torch.empty(rows, width, dtype=dtype), *empty_weight(format, outputs, width, dtype)
    return kernels_of("fp8_weight_linear" if format.startswith("fp8") else f"{format}_linear", args, {}, capability)


def fused_kernels(format, rows, width, outputs, capability, dtype=BF16, activation=None):
    x, norm = torch.empty(rows, width, dtype=dtype), torch.empty(width, dtype=dtype)
    lists = map(list, zip(*(empty_weight(format, each, width, dtype) for each in outputs), strict=True))
    residual = torch.empty(rows, outputs[0] if activation else sum(outputs), dtype=dtype)
    args = x, *[*lists, [], []][:3], [], norm, residual
    return kernels_of("fused_linear", args, {"activation": activation}, capability)


def bits_of(format):
    return 16 if format == "plain" else 8 if format.startswith("fp8") else 4


def attention_kernels(batch, group, tokens, head_dim, capability, dtype=BF16):
    q, k, v = (torch.empty(batch, heads, tokens, head_dim, dtype=dtype) for heads in (2 * group, 2, 2))
    caches, counts = torch.empty(2, batch, 2, 32, head_dim, dtype=dtype), torch.zeros(2, batch, dtype=torch.int32)
    angles, norms = torch.empty(2, 1, tokens, head_dim // 4), torch.empty(2, head_dim, dtype=dtype)
    args = q, k, v, *caches, *counts, *angles, *norms, torch.empty(2 * group)
    return kernels_of("decode_attention", args, {"interleaved": False, "softcap": 30.0}, capability)


@pytest.mark.full
@pytest.mark.parametrize("format, more_rows", [("nvfp4", (64, 96)), ("fp8-block", ())])
def test_every_tile_has_a_path_that_the_gpu_tests_take(format, more_rows):
    """`test_schedules.py` takes those for many rows."""
    taken = {product_kernels(*path)[-1].tile for path in PRODUCT_PATHS if bits_of(path[0]) == bits_of(format)}
    taken |= {option.tile for option in tuning.OPTIONS}
    rows, outputs = (1, 2, 4, 8, 16, 24, 32, *more_rows), (64, 1600, 3200, 4096, 4800, 6144, 12800, 19456, 28672)
    sizes = itertools.product(rows, (2848, 4096, 14336), outputs)
    untested = {tile: size for size in sizes if (tile := product_kernels(format, *size)[-1].tile) not in taken}
    assert not untested, "add these rows, K and N to PRODUCT_PATHS"


@pytest.mark.full
@pytest.mark.parametrize("format", ["nvfp4", "fp8-block", "plain"])
def test_every_spread_tile_has_a_path_that_the_gpu_tests_take(format):
    def shapes(paths):
        tiles = {
            fused_kernels(each, rows, 4352, [outputs], 90)[-1].tile: (outputs, rows) for each, outputs, rows in paths
        }
        return {(tile.outputs, tile.depth): size for tile, size in tiles.items() if tile.resident}

    taken = shapes(path for path in SPREAD_PATHS if bits_of(path[0]) == bits_of(format))
    reached = shapes(itertools.product([format], range(1024, 32768, 1024), (1, 4, 8, 16)))
    assert taken and not [size for shape, size in reached.items() if shape not in taken], "add these to SPREAD_PATHS"


@pytest.mark.parametrize("rows", [1, 16])
@pytest.mark.parametrize("format", ["nvfp4", "mxfp4", "fp8-block", "plain"])
def test_a_spread_launch_leaves_a_multiprocessor_room_for_just_its_share(format, rows):
    for outputs in (576, 4096, 6144, 8192):
        kernel = fused_kernels(format, rows, 4096, [outputs], 90)[-1]
        # The system takes 1 KiB for each CTA.
        fitting = 228 * 1024 // (kernel.layout.reserved + 1024)
        assert fitting == math.ceil(outputs / kernel.tile.outputs / 132) or not kernel.tile.resident
        assert kernel.tile.resident or format == "plain"


@pytest.mark.full
@pytest.mark.parametrize("path", PRODUCT_PATHS, ids=str)
def test_every_tile_builds(path, assert_builds):
    assert_builds(product_kernels(*path))


@pytest.mark.full
@pytest.mark.parametrize("capability", [86, 90])
@pytest.mark.parametrize("format", ["nvfp4", "mxfp4", "fp8-block", "plain"])
def test_every_product_fits_in_shared_memory(format, capability):
    more_rows = {16: (), 8: (32,), 4: (32, 64, 96, 128, 512) if capability == 90 else (32, 96)}[bits_of(format)]
    sizes = itertools.product((1, 4, 8, 16, *more_rows), (2880, 4096, 4128, 16384), (64, 1600, 2048, 3072, 14336))
    for rows, width, outputs in sizes:
        if rows > 96 and width % 64:
            continue
        kernels = fused_kernels(format, rows, width, [outputs] * 2, capability, activation="swiglu")[-1:]
        if format != "plain":
            kernels += product_kernels(format, rows, width, 2 * outputs, capability)[-1:]
        assert max(kernel.layout.size for kernel in kernels) <= 1024 * SHARED_KIB[capability]


@pytest.mark.parametrize("capability", SHARED_KIB)
def test_attention_fits_in_shared_memory(capability):
    for sizes in itertools.product((1, 5, 200), (1, 8), (1, 16), range(32, 257, 32)):
        assert attention_kernels(*sizes, capability)[0].layout.size <= 1024 * SHARED_KIB[capability]


def test_batches_and_lengths_pick_among_a_few_attention_kernels():
    sizes = itertools.product(range(1, 200, 3), (1, 2, 3, 7, 16))
    assert len({attention_kernels(batch, 4, tokens, 128, 90)[0] for batch, tokens in sizes}) <= 3 * 6


@pytest.mark.parametrize("capability, dtype", TARGETS)
def test_products_build(capability, dtype, assert_builds):
    assert_builds(product_kernels("nvfp4", 61, 1280, 101, capability, dtype))
    assert_builds(fused_kernels("nvfp4", 1, 1024, [64, 33, 32], capability, dtype))
    assert_builds(fused_kernels("plain", 3, 1024, [64, 64], capability, dtype, "geglu"))


@pytest.mark.full
@pytest.mark.parametrize("capability", [80, 89, 90, 100, 120])
@pytest.mark.parametrize("format", FORMATS[1:-1])
def test_each_format_builds(format, capability, assert_builds):
    assert_builds(product_kernels(format, 29, 2880, 101, capability, BF16))
    assert_builds(fused_kernels(format, 1, 1024, [136, 136], capability, FP16, "swiglu"))


@pytest.mark.full
@pytest.mark.parametrize("format, dtype", [("nvfp4", FP16), ("mxfp4", BF16)])
def test_fused_products_of_many_rows_build(format, dtype, assert_builds):
    assert_builds(fused_kernels(format, 300, 2880, [136, 136], 90, dtype, "swiglu"))
    assert_builds(fused_kernels(format, 125, 1024, [64, 33, 32], 90, dtype))


@pytest.mark.full
@pytest.mark.parametrize("format", ["nvfp4", "mxfp4"])
@pytest.mark.parametrize("rows", [64, 128, 4096])
def test_wgmmas_overlap_and_keep_their_fragments(rows, format, assert_builds):
    pytest.importorskip("triton", reason="it brings the disassembler")
    assert_builds(kernels := product_kernels(format, rows, 4096, 28672)[-1:])
    loop = main_loop(sass_of(cache.entry_path(kernels[0])))
    assert not overwritten_fragments(loop)
    assert not [line for line in loop if line.endswith("gsb0, 0x0")]
    assert overwritten_fragments([line for line in loop if "DEPBAR" not in line])


@pytest.mark.parametrize("capability, dtype", TARGETS)
def test_attention_builds(capability, dtype, assert_builds):
    kernels = attention_kernels(1, 3, 2, 96, capability, dtype)
    assert len(kernels) == (2 if capability < 90 else 1)
    assert_builds(kernels)


@pytest.mark.parametrize("capability, dtype", TARGETS)
def test_sampling_builds(capability, dtype, assert_builds):
    assert_builds(
        kernels_of("sample_tokens", (torch.empty(2, 1000, dtype=dtype), torch.empty(2, 1000)), {}, capability)
    )
    assert_builds(kernels_of("sample_tokens", (torch.empty(2, 77, dtype=FP32),), {}, capability))
