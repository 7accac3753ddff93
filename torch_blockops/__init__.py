"""The operators between a transformer's matrix products, registered as `torch.ops.blockops.*`.

`nn` and the names in `__all__` are the public interface. Other submodules and `cute_kernels` are internal.
"""

from torch_blockops import interop as _interop  # noqa: F401  (registers the rules for autocast, vmap and DTensor)
from torch_blockops import nn as nn  # not in `__all__`, where it would replace torch's
from torch_blockops import ops as _ops  # noqa: F401  (registers the operators)
from torch_blockops.checkpoints.load import load
from torch_blockops.explanation import explain
from torch_blockops.functional.activation import geglu, swiglu
from torch_blockops.functional.attention import decode_attention
from torch_blockops.functional.block_scaled import dequantize_block_scaled, quantize_block_scaled
from torch_blockops.functional.cross_entropy import linear_cross_entropy
from torch_blockops.functional.experts import experts_mlp, route_tokens
from torch_blockops.functional.fp8 import (
    dequantize_fp8,
    fp8_linear,
    fp8_weight_linear,
    fused_add_rms_norm_fp8,
    fused_add_rms_norm_fp8_dual,
    quantize_fp8,
    quantize_fp8_dual,
    quantize_fp8_transposed,
    rms_norm_fp8,
    rms_norm_fp8_dual,
    swiglu_fp8,
    swiglu_fp8_dual,
)
from torch_blockops.functional.fused_linear import fused_linear
from torch_blockops.functional.gated_delta import decode_gated_delta
from torch_blockops.functional.lp import l2_normalize_faithful, lp_normalize
from torch_blockops.functional.mx import (
    dequantize_mxfp4,
    dequantize_mxfp8,
    fused_add_rms_norm_mxfp4,
    fused_add_rms_norm_mxfp8,
    mxfp4_linear,
    quantize_mxfp4,
    quantize_mxfp8,
    rms_norm_mxfp4,
    rms_norm_mxfp8,
    swiglu_mxfp4,
    swiglu_mxfp8,
)
from torch_blockops.functional.norm import fused_add_rms_norm, fused_add_rms_norm_inplace, rms_norm, rms_norm_add
from torch_blockops.functional.nvfp4 import (
    dequantize_nvfp4,
    fused_add_rms_norm_nvfp4,
    norm_global_scale,
    nvfp4_global_scale,
    nvfp4_linear,
    quantize_nvfp4,
    rms_norm_nvfp4,
    swiglu_nvfp4,
)
from torch_blockops.functional.pool import global_avg_pool, global_lp_pool, global_max_pool
from torch_blockops.functional.rope import (
    apply_rope,
    apply_rope_inplace,
    apply_rope_table,
    apply_rope_table_inplace,
    qk_norm_rope,
)
from torch_blockops.functional.sampling import sample_tokens
from torch_blockops.functional.sweep import sweep_fp4
from torch_blockops.functional.w4a8 import w4a8_linear
from torch_blockops.models.patch import patch
from torch_blockops.quantization.quantize import quantize
from torch_blockops.training.fp8 import fp8_training

__version__ = "0.1.0"

__all__ = [
    "apply_rope",
    "apply_rope_inplace",
    "apply_rope_table",
    "apply_rope_table_inplace",
    "decode_attention",
    "decode_gated_delta",
    "dequantize_block_scaled",
    "dequantize_fp8",
    "dequantize_mxfp4",
    "dequantize_mxfp8",
    "dequantize_nvfp4",
    "experts_mlp",
    "explain",
    "fp8_linear",
    "fp8_training",
    "fp8_weight_linear",
    "fused_add_rms_norm",
    "fused_add_rms_norm_fp8",
    "fused_add_rms_norm_fp8_dual",
    "fused_add_rms_norm_inplace",
    "fused_add_rms_norm_mxfp4",
    "fused_add_rms_norm_mxfp8",
    "fused_add_rms_norm_nvfp4",
    "fused_linear",
    "geglu",
    "global_avg_pool",
    "global_lp_pool",
    "global_max_pool",
    "l2_normalize_faithful",
    "linear_cross_entropy",
    "load",
    "lp_normalize",
    "mxfp4_linear",
    "norm_global_scale",
    "nvfp4_global_scale",
    "nvfp4_linear",
    "patch",
    "qk_norm_rope",
    "quantize",
    "quantize_block_scaled",
    "quantize_fp8",
    "quantize_fp8_dual",
    "quantize_fp8_transposed",
    "quantize_mxfp4",
    "quantize_mxfp8",
    "quantize_nvfp4",
    "rms_norm",
    "rms_norm_add",
    "rms_norm_fp8",
    "rms_norm_fp8_dual",
    "rms_norm_mxfp4",
    "rms_norm_mxfp8",
    "rms_norm_nvfp4",
    "route_tokens",
    "sample_tokens",
    "sweep_fp4",
    "swiglu",
    "swiglu_fp8",
    "swiglu_fp8_dual",
    "swiglu_mxfp4",
    "swiglu_mxfp8",
    "swiglu_nvfp4",
    "w4a8_linear",
]
