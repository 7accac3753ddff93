"""Ragged and misaligned shapes through every op, short enough to run under compute-sanitizer.

Set PYTORCH_NO_CUDA_MEMORY_CACHING=1 there, or the allocator's large blocks hide an overrun.
"""

import pytest
import torch
from samples import OPS, make_inputs
from tensors import BF16, FP16, FP32, gapped, misaligned, odd_stride
from verify import verify

SWIZZLED = dict(scale_layout="swizzled")

# A fused op is checked through its producer, so those cases run both kernels.
CASES = [
    ("rms_norm", (301, 127), BF16, dict(layout=misaligned)),
    ("rms_norm", (3, 4099), FP32, dict(weight=BF16)),
    ("rms_norm", (2, 20001), FP16, dict(layout=odd_stride)),
    ("fused_add_rms_norm", (5, 1001), BF16, dict(residual=FP32)),
    ("fused_add_rms_norm_inplace", (3, 87, 2888), BF16, dict(layout=gapped)),
    ("fused_add_rms_norm_inplace", (2, 20001), BF16, dict(layout=misaligned)),
    ("swiglu", (301, 127), FP16, dict(layout=misaligned)),
    ("swiglu", (617, 3420), BF16, {}),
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
]


def test_every_op_has_a_ragged_case():
    assert {case[0] for case in CASES} == set(OPS)


@pytest.mark.gpu
@pytest.mark.parametrize("name, shape, dtype, options", CASES)
def test_ragged(name, shape, dtype, options):
    verify(name, *make_inputs(name, "cuda", shape, dtype, **options))
