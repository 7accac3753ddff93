"""The products, attention and sampling compile for every architecture, and fit its shared memory."""

import itertools
import math
from dataclasses import replace

import pytest
import torch
from paths import PRODUCT_PATHS, SPREAD_OUTPUTS
from samples import make_inputs
from tensors import BF16, FP16, FP32

pytest.importorskip("cutlass")

from compile_only import kernels_of

from cute_kernels.gemm import tuning
from cute_kernels.gemm.weights import Fp4Format, Plain

SHARED_KIB = {80: 163, 86: 99, 90: 227, 100: 227, 120: 99}
TARGETS = [
    pytest.param(capability, dtype, marks=() if quick else pytest.mark.full)
    for capability, dtype in itertools.product(SHARED_KIB, (BF16, FP16))
    for quick in [(capability, dtype) in ((80, FP16), (90, BF16))]
]


def product_kernels(path, capability=90, dtype=BF16):
    shape, _, options = PRODUCT_PATHS[path]
    return kernels_of("nvfp4_linear", *make_inputs("nvfp4_linear", "cpu", shape, dtype, **options), capability)


def fused_kernels(nvfp4, rows, width, outputs, capability, dtype=BF16, activation=None):
    x, norm = torch.empty(rows, width, dtype=dtype), torch.empty(width, dtype=dtype)
    weights = [
        torch.empty(each, width // 2 if nvfp4 else width, dtype=torch.uint8 if nvfp4 else dtype) for each in outputs
    ]
    scales = [torch.empty(each, width // 16, dtype=torch.float8_e4m3fn) for each in outputs if nvfp4]
    residual = torch.empty(rows, outputs[0] if activation else sum(outputs), dtype=dtype)
    args = x, weights, scales, [torch.ones(()) for _ in scales], [], norm, residual
    return kernels_of("fused_linear", args, {"activation": activation}, capability)


def attention_kernels(batch, group, tokens, head_dim, capability, dtype=BF16):
    q, k, v = (torch.empty(batch, heads, tokens, head_dim, dtype=dtype) for heads in (2 * group, 2, 2))
    caches, counts = torch.empty(2, batch, 2, 32, head_dim, dtype=dtype), torch.zeros(2, batch, dtype=torch.int32)
    angles, norms = torch.empty(2, 1, tokens, head_dim // 4), torch.empty(2, head_dim, dtype=dtype)
    args = q, k, v, *caches, *counts, *angles, *norms, torch.empty(2 * group)
    return kernels_of("decode_attention", args, {"interleaved": False, "softcap": 30.0}, capability)


def test_every_nvfp4_tile_has_a_path_that_the_gpu_tests_take():
    taken = {product_kernels(path)[-1].tile for path in PRODUCT_PATHS}
    for tma in (True, False):
        table = tuning.TILES[Fp4Format, tma]
        assert {replace(tile, rows=rows, tma=tma) for rows, tiles in table.items() for tile in tiles} <= taken


@pytest.mark.parametrize("name, kind", [("nvfp4", Fp4Format), ("plain", Plain)])
def test_every_spread_tile_has_a_path_that_the_gpu_tests_take(name, kind):
    for rows, tiles in tuning.SPREAD_TILES[kind].items():
        taken = [fused_kernels(kind is Fp4Format, rows, 4352, [each], 90)[-1].tile for each in SPREAD_OUTPUTS[name]]
        assert {(each.outputs, each.depth) for each in tiles} == {(t.outputs, t.depth) for t in taken if t.resident}


@pytest.mark.parametrize("nvfp4, rows", list(itertools.product((True, False), (1, 16))))
def test_a_spread_launch_leaves_a_multiprocessor_room_for_just_its_share(nvfp4, rows):
    for outputs in (576, 4096, 6144, 8192):
        kernel = fused_kernels(nvfp4, rows, 4096, [outputs], 90)[-1]
        # The system takes 1 KiB for each CTA.
        fitting = 228 * 1024 // (kernel.layout.reserved + 1024)
        assert fitting == math.ceil(outputs / kernel.tile.outputs / 132) or not kernel.tile.resident
        assert kernel.tile.resident or not nvfp4


@pytest.mark.full
def test_every_nvfp4_tile_builds(assert_builds):
    assert_builds({kernel for path in PRODUCT_PATHS for kernel in product_kernels(path)})


@pytest.mark.full
@pytest.mark.parametrize("capability", [86, 90])
def test_every_product_fits_in_shared_memory(capability):
    sizes = itertools.product((True, False), (1, 4, 8, 16), (4096, 4112, 16384), (64, 1600, 2048, 3072, 14336))
    for nvfp4, rows, width, outputs in sizes:
        kernel = fused_kernels(nvfp4, rows, width, [outputs] * 2, capability, activation="swiglu")[-1]
        assert kernel.layout.size <= 1024 * SHARED_KIB[capability]
    for path, (shape, *_) in PRODUCT_PATHS.items():
        if capability == 90 or shape[0] <= 96:
            assert product_kernels(path, capability)[-1].layout.size <= 1024 * SHARED_KIB[capability]


@pytest.mark.parametrize("capability", SHARED_KIB)
def test_attention_fits_in_shared_memory(capability):
    for sizes in itertools.product((1, 5, 200), (1, 8), (1, 16), range(32, 257, 32)):
        assert attention_kernels(*sizes, capability)[0].layout.size <= 1024 * SHARED_KIB[capability]


def test_batches_and_lengths_pick_among_a_few_attention_kernels():
    sizes = itertools.product(range(1, 200, 3), (1, 2, 3, 7, 16))
    assert len({attention_kernels(batch, 4, tokens, 128, 90)[0] for batch, tokens in sizes}) <= 3 * 6


@pytest.mark.parametrize("capability, dtype", TARGETS)
def test_products_build(capability, dtype, assert_builds):
    assert_builds(product_kernels("61x1280x101", capability, dtype))
    assert_builds(fused_kernels(True, 1, 1024, [64, 33, 32], capability, dtype))
    assert_builds(fused_kernels(False, 3, 1024, [64, 64], capability, dtype, "geglu"))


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
