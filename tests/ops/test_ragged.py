"""Ragged and misaligned shapes through every op, short enough to run under compute-sanitizer.

Set PYTORCH_NO_CUDA_MEMORY_CACHING=1 there, or the allocator's large blocks hide an overrun.
"""

import itertools
import math

import pytest
import torch
from op_inputs import LOSS_OPS, NORMALIZERS, POOLS, make_inputs
from paths import NORM_BACKWARD_PATHS, NORMALIZE_PATHS, POOL_PATHS, QK_NORM_ROPE_PATHS
from samples import SAMPLES
from tensors import BF16, E5M2, FP16, FP32, gapped, misaligned, odd_stride, sliced
from verify import verify

SWIZZLED = dict(scale_layout="swizzled")
COLUMN = dict(scale_layout="column")
PACKED = dict(scale_format="ue8m0")
TILES = dict(block="128x128")

# A fused op is checked through its producer, so those cases run both kernels.
CASES = [
    ("rms_norm", (301, 127), BF16, dict(layout=misaligned)),
    ("rms_norm", (3, 4099), FP32, dict(weight=BF16)),
    ("rms_norm", (2, 20001), FP16, dict(layout=odd_stride)),
    ("fused_add_rms_norm", (5, 1001), BF16, dict(residual=FP32)),
    ("rms_norm_add", (3, 87, 2888), BF16, dict(layout=gapped)),
    ("rms_norm_add", (2, 20001), BF16, dict(layout=misaligned)),
    ("fused_add_rms_norm_inplace", (3, 87, 2888), BF16, dict(layout=gapped)),
    ("fused_add_rms_norm_inplace", (2, 20001), BF16, dict(layout=misaligned)),
    ("swiglu", (301, 127), FP16, dict(layout=misaligned)),
    ("swiglu", (617, 3420), BF16, {}),
    ("geglu", (301, 127), FP32, dict(layout=misaligned)),
    ("apply_rope", (3, 5, 7, 80), BF16, dict(k_heads=1, rotary_dim=20, interleaved=False)),
    ("apply_rope", (301, 3, 6), FP32, dict(inv_freq=FP32, layout=misaligned)),
    ("apply_rope_inplace", (3, 7, 1391, 72), FP16, dict(k_heads=3, layout=gapped)),
    ("apply_rope_table", (3, 5, 7, 35), BF16, dict(pairs=9, positions=torch.int32, layout=misaligned)),
    ("apply_rope_table", (301, 3, 96), BF16, dict(k_heads=0, positions=None)),
    ("apply_rope_table_inplace", (3, 5, 7, 80), BF16, dict(pairs=10, interleaved=True, layout=odd_stride)),
    ("nvfp4_global_scale", (2101, 1001), BF16, dict(layout=misaligned)),
    ("nvfp4_global_scale", (3, 5, 24), FP32, dict(layout=gapped)),
    ("quantize_nvfp4", (301, 80), BF16, SWIZZLED),
    ("quantize_nvfp4", (2019, 1040), BF16, SWIZZLED),
    ("quantize_nvfp4", (3, 1040), FP32, dict(layout=misaligned)),
    ("dequantize_nvfp4", (2019, 1040), BF16, SWIZZLED),
    ("dequantize_nvfp4", (3, 1040), FP32, dict(layout=misaligned)),
    ("rms_norm_nvfp4", (301, 80), BF16, SWIZZLED),
    ("rms_norm_nvfp4", (3, 20496), BF16, SWIZZLED),
    ("fused_add_rms_norm_nvfp4", (131, 2896), FP16, dict(layout=misaligned, **SWIZZLED)),
    ("swiglu_nvfp4", (131, 1040), BF16, dict(layout=odd_stride, **SWIZZLED)),
    ("quantize_nvfp4", (131, 80), BF16, dict(scale_rule="mse", **SWIZZLED)),
    ("quantize_mxfp4", (2019, 1056), BF16, SWIZZLED),
    ("quantize_mxfp8", (301, 96), FP32, dict(layout=misaligned, **SWIZZLED)),
    ("dequantize_mxfp4", (301, 96), FP16, dict(layout=misaligned, **SWIZZLED)),
    ("dequantize_mxfp8", (2019, 1056), BF16, SWIZZLED),
    ("rms_norm_mxfp4", (301, 96), BF16, SWIZZLED),
    ("rms_norm_mxfp8", (3, 20512), BF16, SWIZZLED),
    ("fused_add_rms_norm_mxfp4", (131, 2912), FP16, dict(layout=misaligned, **SWIZZLED)),
    ("fused_add_rms_norm_mxfp8", (301, 32), BF16, {}),
    ("swiglu_mxfp4", (131, 1056), BF16, dict(layout=odd_stride, **SWIZZLED)),
    ("swiglu_mxfp8", (3, 5, 160), FP32, dict(layout=gapped)),
    ("quantize_fp8", (2019, 1043), BF16, COLUMN | PACKED),
    ("quantize_fp8", (301, 1), FP32, dict(layout=misaligned, **COLUMN)),
    ("quantize_fp8", (3, 129, 130), BF16, TILES | COLUMN),
    ("quantize_fp8", (3, 131, 641), FP16, dict(layout=misaligned, **TILES, **PACKED, **COLUMN)),
    ("quantize_fp8_transposed", (3, 641, 131), BF16, COLUMN | PACKED),
    ("quantize_fp8_transposed", (132, 144), FP32, dict(layout=sliced, fp8=E5M2, **TILES)),
    ("quantize_fp8_dual", (3, 131, 133), BF16, dict(layout=odd_stride, **COLUMN)),
    ("quantize_fp8_dual", (2, 144, 656), BF16, TILES | PACKED),
    ("dequantize_fp8", (2019, 1043), BF16, COLUMN | PACKED),
    ("dequantize_fp8", (3, 129, 130), FP32, dict(layout=misaligned, **TILES, **COLUMN)),
    ("rms_norm_fp8", (301, 130), BF16, COLUMN | PACKED),
    ("fused_add_rms_norm_fp8", (3, 20001), FP16, dict(layout=misaligned, **COLUMN)),
    ("swiglu_fp8", (617, 3420), BF16, dict(layout=sliced, **PACKED)),
    ("rms_norm_fp8_dual", (3, 131, 133), BF16, dict(layout=odd_stride, **COLUMN)),
    ("fused_add_rms_norm_fp8_dual", (3, 20001), FP16, dict(layout=misaligned, residual=FP32, **COLUMN)),
    ("swiglu_fp8_dual", (3, 131, 133), FP16, dict(layout=misaligned, **COLUMN)),
    ("swiglu_fp8_dual", (617, 3420), BF16, dict(layout=sliced, **PACKED)),
    ("quantize_fp8", (2019, 1043), BF16, dict(block="row")),
    ("dequantize_fp8", (301, 1043), BF16, dict(block="row")),
    ("swiglu_fp8", (3, 40001), FP16, dict(block="row", layout=misaligned)),
    ("w4a8_linear", (261, 2880), BF16, dict(outputs=131)),
    ("w4a8_linear", (131, 320), FP16, dict(outputs=261, format="mxfp4")),
    ("quantize_block_scaled", (2101, 1001), BF16, dict(block_size=16)),
    ("quantize_block_scaled", (301, 127), FP32, dict(block_size=1024, encoding="int", layout=sliced)),
    ("quantize_block_scaled", (301, 127), FP16, dict(block_size=8192, layout=misaligned)),
    ("dequantize_block_scaled", (2101, 1001), BF16, dict(block_size=16)),
    ("dequantize_block_scaled", (301, 127), FP32, dict(block_size=8192, encoding="int", layout=misaligned)),
    ("fp8_linear", (7, 643), BF16, dict(outputs=131, **COLUMN)),
    ("fused_linear", (3, 1296), BF16, dict(outputs=(37, 37), layout=misaligned)),
    ("fused_linear", (13, 1280), FP16, dict(outputs=(131, 20, 37), plain=True, activation=None)),
    ("fused_linear", (1, 4352), BF16, dict(outputs=(14340, 14340))),
    ("decode_attention", (3, 6, 5, 96), BF16, dict(slots=301, pairs=10, layout=gapped)),
    ("decode_attention", (1, 7, 1, 256), FP16, dict(k_heads=1, slots=1031, window=1001, layout=misaligned)),
    ("decode_gated_delta", (1, 32, 128, 128), BF16, dict(k_heads=16)),
    ("decode_gated_delta", (3, 6, 128, 128), FP32, dict(layout=gapped)),
    ("decode_gated_delta", (5, 3, 128, 16), FP16, dict(k_heads=3, taps=5, layout=misaligned)),
    ("decode_gated_delta", (2, 8, 16, 128), BF16, dict(taps=1)),
    ("sample_tokens", (3, 20001), FP16, dict(top_k=37, top_p=0.8, layout=misaligned)),
    ("sample_tokens", (301, 127), FP32, dict(greedy=True, layout=odd_stride)),
    ("route_tokens", (7, 33), FP16, dict(top_k=5, renormalize=False, layout=misaligned)),
    ("route_tokens", (5, 162), FP32, dict(bias=BF16, score="sigmoid", groups=6, top_groups=2, layout=odd_stride)),
    ("experts_mlp", (37, 192), BF16, dict(format="mxfp4", experts=5, top_k=3, inner=320, layout=misaligned)),
    ("sweep_fp4", (67, 1040), BF16, dict(layout=misaligned)),
    ("sweep_fp4", (37, 608), FP32, dict(format="mxfp4", layout=odd_stride)),
    ("_swiglu_backward", (301, 127), FP16, dict(layout=misaligned)),
    ("_swiglu_backward", (617, 3420), BF16, dict(layout=sliced)),
    ("_geglu_backward", (301, 127), FP16, dict(layout=sliced)),
    *((name, (7, 20001), FP16, dict(layout=misaligned)) for name in LOSS_OPS),
    *((name, (301, 9000), FP32, dict(layout=sliced)) for name in LOSS_OPS),
    ("_apply_rope_backward", (3, 5, 7, 80), BF16, dict(k_heads=1, rotary_dim=20, interleaved=False)),
    ("_apply_rope_table_backward", (3, 7, 1391, 72), FP16, dict(k_heads=3, layout=gapped)),
    *(("_rms_norm_backward", *path) for path in NORM_BACKWARD_PATHS.values()),
    *((name, *path) for name in ["qk_norm_rope", "_qk_norm_rope_backward"] for path in QK_NORM_ROPE_PATHS.values()),
    *((name, *path) for name in [*NORMALIZERS, "_lp_normalize_backward"] for path in NORMALIZE_PATHS.values()),
    # The products' other paths are the `sanitized` tests in tests/gemm.
    ("nvfp4_linear", (13, 1296), BF16, {"outputs": 37, "bias": FP32}),
    ("fp8_weight_linear", (7, 2880), BF16, {"outputs": 131}),
    ("mxfp4_linear", (37, 2880), BF16, {"outputs": 131}),
    # The pools differ only in their arithmetic, so they take turns.
    *((name, *path) for name, path in zip(itertools.cycle(POOLS), POOL_PATHS.values())),
]


def test_every_op_has_a_ragged_case():
    assert {case[0] for case in CASES} == set(SAMPLES)


@pytest.mark.gpu
@pytest.mark.parametrize("name, shape, dtype, options", CASES)
def test_ragged(name, shape, dtype, options):
    verify(name, *make_inputs(name, "cuda", shape, dtype, **options))


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(8224, 4128), (3, 2080, 5408)])
@pytest.mark.parametrize("name", ["quantize_fp8_dual", "swiglu_fp8_dual"])
def test_dual_row_scales_that_a_second_launch_transposes(name, shape):
    from cute_kernels.quantize.fp8_plan import MANY_VALUES

    assert math.prod(shape) >= MANY_VALUES
    verify(name, *make_inputs(name, "cuda", shape, BF16))
